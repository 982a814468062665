//! What users write: sides, pairs' names, ports and interception. Once parsed, each is safe to put
//! in a rule or a file's name.

use std::fmt;
use std::str::FromStr;

pub use offpath_intercept::Intercept;
use serde::{Deserialize, Serialize};

/// Has serde read and write a type as users do, so that every way in is checked.
macro_rules! as_text {
    ($($name:ident),*) => {$(
        impl Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

as_text!(Side, Pair, Port);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Host,
    Dpu,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Host { Self::Dpu } else { Self::Host }
    }
}

impl FromStr for Side {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "host" => Ok(Self::Host),
            "dpu" => Ok(Self::Dpu),
            _ => Err(format!("{text:?} is not a side; use `host` or `dpu`")),
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(if *self == Self::Host { "host" } else { "dpu" })
    }
}

/// The name that two halves share.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pair(String);

impl FromStr for Pair {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const LONGEST: usize = 128;
        let is_plain = text.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it));
        if is_plain && (1..=LONGEST).contains(&text.len()) {
            return Ok(Self(text.into()));
        }
        Err(format!(
            "{text:?} cannot name a pair; use 1 to {LONGEST} letters, digits, dots, dashes and \
             underscores"
        ))
    }
}

impl fmt::Display for Pair {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
}

impl Protocol {
    pub const ALL: [Self; 2] = [Self::Tcp, Self::Udp];

    pub fn name(self) -> &'static str {
        if self == Self::Tcp { "tcp" } else { "udp" }
    }
}

/// Written as `tcp/80`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub protocol: Protocol,
    pub number: u16,
}

impl FromStr for Port {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (name, number) = text.split_once('/')?;
            let protocol = Protocol::ALL.into_iter().find(|it| it.name() == name)?;
            Some(Self { protocol, number: number.parse().ok()? })
        };
        parse().ok_or_else(|| format!("{text:?} is not a port, such as tcp/80"))
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.protocol.name(), self.number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_s_name_is_safe_in_a_rule_and_in_a_file_s_name() {
        for name in ["shop.web-1_a", &"a".repeat(128)] {
            assert_eq!(name.parse::<Pair>().unwrap().to_string(), name);
        }
        for name in ["", "a/b", "a b", "a;b", "a\n", "é", &"a".repeat(129)] {
            assert!(name.parse::<Pair>().is_err(), "{name:?}");
            assert!(serde_json::from_value::<Pair>(name.into()).is_err(), "{name:?}");
        }
    }

    #[test]
    fn a_port_has_a_protocol_and_sixteen_bits() {
        assert_eq!("udp/53".parse(), Ok(Port { protocol: Protocol::Udp, number: 53 }));
        for text in ["80", "sctp/80", "tcp/", "tcp/65536"] {
            assert!(text.parse::<Port>().is_err(), "{text}");
        }
    }
}
