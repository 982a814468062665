//! What users write: sides, pairs' names, ports and interception. Once parsed, each is safe to put
//! in a rule or a file's name.

use std::fmt;
use std::str::FromStr;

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

as_text!(Side, Pair, Port, Intercept);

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

/// Where a proxy listens, and the user whose traffic is the proxy's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Intercept {
    pub inbound: u16,
    pub outbound: u16,
    pub uid: u32,
}

impl Intercept {
    fn parse(text: &str) -> Result<Self, String> {
        const PORT: (u32, u32) = (1, u16::MAX as u32);
        let mut fields =
            [("inbound", PORT, None), ("outbound", PORT, None), ("uid", (0, u32::MAX - 1), None)];
        for part in text.split(',') {
            let (key, value) = part.split_once('=').unwrap_or((part, ""));
            let field = fields.iter_mut().find(|it| it.0 == key.trim());
            let (key, (least, most), slot) = field.ok_or(format!("{key:?} is not a key"))?;
            let number = value.trim().parse().ok().filter(|it| (*least..=*most).contains(it));
            let number = number.ok_or(format!("{key} is not a number from {least} to {most}"))?;
            if slot.replace(number).is_some() {
                return Err(format!("{key} is given twice"));
            }
        }
        let [inbound, outbound, uid] = fields.map(|it| it.2.ok_or(format!("{} is missing", it.0)));
        Ok(Self { inbound: inbound? as u16, outbound: outbound? as u16, uid: uid? })
    }
}

impl FromStr for Intercept {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text)
            .map_err(|fault| format!("{fault}; write it as inbound=15006,outbound=15001,uid=1337"))
    }
}

impl fmt::Display for Intercept {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "inbound={},outbound={},uid={}", self.inbound, self.outbound, self.uid)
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

    #[test]
    fn interception_takes_each_key_once_in_any_order() {
        let intercept: Intercept = "uid=0, outbound=2, inbound = 65535".parse().unwrap();
        assert_eq!(intercept.to_string(), "inbound=65535,outbound=2,uid=0");
        for (text, fault) in [
            ("inbound=1,outbound=2", "uid is missing"),
            ("inbound=1,inbound=1", "inbound is given twice"),
            ("inbound=0", "inbound is not a number from 1 to 65535"),
            ("outbound=65536", "outbound is not a number from 1 to 65535"),
            ("uid=4294967295", "uid is not a number from 0 to 4294967294"),
            ("gid=1", "\"gid\" is not a key"),
        ] {
            assert_eq!(Intercept::parse(text), Err(fault.into()));
        }
    }
}
