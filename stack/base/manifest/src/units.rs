//! Sizes and durations as people write them.

use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// `32768` or `"32 KiB"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        ByteSize(self.0).display().iec().to_string().replace(".0 ", " ").fmt(f)
    }
}

impl Visitor<'_> for Bytes {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a size such as 4096 or \"32 KiB\"")
    }

    fn visit_u64<E: Error>(self, bytes: u64) -> Result<Self, E> {
        Ok(Self(bytes))
    }

    fn visit_i64<E: Error>(self, bytes: i64) -> Result<Self, E> {
        bytes.try_into().map(Self).map_err(|_| E::custom("a size cannot be negative"))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        let size = text.trim().parse::<ByteSize>().map(|size| Self(size.0));
        size.map_err(|_| E::custom(format!("{text:?} is not a size such as \"32 KiB\"")))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(0))
    }
}

/// `"250ms"` or `"5s"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl Visitor<'_> for Span {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a time with its unit, such as \"250ms\" or \"5s\"")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        // Lower case also keeps "5M" from meaning five months.
        let span = humantime::parse_duration(&text.trim().to_lowercase()).map(Self);
        span.map_err(|_| E::custom(format!("{text:?} is not a time such as \"250ms\" or \"5s\"")))
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(Duration::ZERO))
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
