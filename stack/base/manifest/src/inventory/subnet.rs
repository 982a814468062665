//! An address with its prefix length, as `ip address` shows it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SubnetAddress {
    pub ip: IpAddr,
    pub prefix: u8,
}

impl SubnetAddress {
    pub fn at(self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip, port)
    }

    fn parse(text: &str) -> Option<Self> {
        let (ip, prefix) = text.trim().split_once('/')?;
        let (ip, prefix): (IpAddr, u8) = (ip.parse().ok()?, prefix.parse().ok()?);
        let longest = if ip.is_ipv4() { 32 } else { 128 };
        let is_one_machine = !ip.is_unspecified() && !ip.is_multicast();
        (is_one_machine && (1..=longest).contains(&prefix)).then_some(Self { ip, prefix })
    }
}

impl TryFrom<String> for SubnetAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text).ok_or_else(|| {
            format!("{text:?} is not an address with its prefix length, such as \"10.10.0.11/24\"")
        })
    }
}

impl fmt::Display for SubnetAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.ip, self.prefix)
    }
}

impl From<SubnetAddress> for String {
    fn from(address: SubnetAddress) -> Self {
        address.to_string()
    }
}
