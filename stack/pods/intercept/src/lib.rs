//! Which of a pod's connections go through its proxy, as hetero-netns and HeteroK8s both read it.
//!
//! ```
//! let text = "inbound=15006,outbound=15001,uid=1337,exclude_inbound=15020,15021";
//! let intercept: offpath_intercept::Intercept = text.parse()?;
//! assert_eq!(intercept.exclude_inbound, [15020, 15021]);
//! # Ok::<(), String>(())
//! ```
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const NUMBERS: [&str; 3] = ["inbound", "outbound", "uid"];
const LISTS: [&str; 3] = ["exclude_inbound", "exclude_outbound", "exclude_networks"];
const LONGEST_LIST: usize = 256;

/// Once parsed, every part is safe to put in a rule.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Intercept {
    /// Where the proxy listens.
    pub inbound: u16,
    pub outbound: u16,
    /// The user whose traffic is the proxy's own.
    pub uid: u32,
    /// The pod's ports that are reached directly.
    pub exclude_inbound: Vec<u16>,
    /// The ports and networks that the pod reaches directly.
    pub exclude_outbound: Vec<u16>,
    pub exclude_networks: Vec<Network>,
}

/// Written as `10.0.0.0/8`, or as one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network {
    pub address: IpAddr,
    prefix: u8,
}

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (address, prefix) = text.split_once('/').unzip();
            let address: IpAddr = address.unwrap_or(text).parse().ok()?;
            let bits = if address.is_ipv4() { 32 } else { 128 };
            let prefix = prefix.map_or(Some(bits), |it| it.parse().ok())?;
            (prefix <= bits).then_some(Self { address, prefix })
        };
        parse().ok_or_else(|| format!("{text:?} is not a network, such as 10.0.0.0/8"))
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.prefix)
    }
}

fn number<T>(key: &str, text: &str, range: RangeInclusive<T>) -> Result<T, String>
where
    T: FromStr + PartialOrd + fmt::Display,
{
    let number = text.parse().ok().filter(|it| range.contains(it));
    number.ok_or_else(|| format!("{key} is not a number from {} to {}", range.start(), range.end()))
}

/// By key. A part without `=` goes on with the list before it.
fn fields(text: &str) -> Result<BTreeMap<&str, Vec<&str>>, String> {
    let (mut fields, mut list) = (BTreeMap::<_, Vec<_>>::new(), None);
    for part in text.split(',').map(str::trim) {
        let (key, value) = match (part.split_once('='), list) {
            (None, Some(key)) => (key, part),
            (pair, _) => {
                let (key, value) = pair.map_or((part, ""), |it| (it.0.trim(), it.1.trim()));
                if !NUMBERS.contains(&key) && !LISTS.contains(&key) {
                    return Err(format!("{key:?} is not a key"));
                }
                if fields.contains_key(key) {
                    return Err(format!("{key} is given twice"));
                }
                list = LISTS.contains(&key).then_some(key);
                (key, value)
            }
        };
        let values = fields.entry(key).or_default();
        values.extend((list.is_none() || !value.is_empty()).then_some(value));
        if values.len() > LONGEST_LIST {
            return Err(format!("{key} lists more than {LONGEST_LIST}"));
        }
    }
    Ok(fields)
}

impl Intercept {
    fn parse(text: &str) -> Result<Self, String> {
        let fields = fields(text)?;
        let all = |key| fields.get(key).into_iter().flatten();
        let one = |key| all(key).next().ok_or(format!("{key} is missing"));
        let port = |key, text| number(key, text, 1..=u16::MAX);
        let ports = |key| all(key).map(|it| port(key, it)).collect::<Result<_, _>>();
        Ok(Self {
            inbound: port("inbound", one("inbound")?)?,
            outbound: port("outbound", one("outbound")?)?,
            uid: number("uid", one("uid")?, 0..=u32::MAX - 1)?,
            exclude_inbound: ports("exclude_inbound")?,
            exclude_outbound: ports("exclude_outbound")?,
            exclude_networks: all("exclude_networks")
                .map(|it| it.parse())
                .collect::<Result<_, _>>()?,
        })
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
        fn texts(items: &[impl ToString]) -> Vec<String> {
            items.iter().map(ToString::to_string).collect()
        }
        write!(f, "inbound={},outbound={},uid={}", self.inbound, self.outbound, self.uid)?;
        let ports = [&self.exclude_inbound, &self.exclude_outbound].map(|it| texts(it));
        let lists = LISTS.iter().zip(ports.into_iter().chain([texts(&self.exclude_networks)]));
        lists
            .filter(|(_, items)| !items.is_empty())
            .try_for_each(|(key, items)| write!(f, ",{key}={}", items.join(",")))
    }
}

impl TryFrom<String> for Intercept {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Intercept> for String {
    fn from(intercept: Intercept) -> Self {
        intercept.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_each_key_once_in_any_order() {
        let intercept: Intercept = "uid=0, outbound=2, inbound = 65535".parse().unwrap();
        assert_eq!(intercept.to_string(), "inbound=65535,outbound=2,uid=0");
        for (text, fault) in [
            ("inbound=1,outbound=2", "uid is missing"),
            ("inbound=1,inbound=1", "inbound is given twice"),
            ("inbound=0", "inbound is not a number from 1 to 65535"),
            ("inbound=1,outbound=65536", "outbound is not a number from 1 to 65535"),
            ("inbound=1,outbound=2,uid=4294967295", "uid is not a number from 0 to 4294967294"),
            ("gid=1", "\"gid\" is not a key"),
            ("inbound=1,2", "\"2\" is not a key"),
        ] {
            assert_eq!(Intercept::parse(text), Err(fault.into()));
        }
    }

    #[test]
    fn a_list_goes_on_until_the_next_key() {
        let text = "exclude_inbound=7, 8,inbound=1,outbound=2,exclude_outbound=,uid=3,\
            exclude_networks=10.0.0.0/8,::1";
        assert_eq!(
            text.parse::<Intercept>().unwrap().to_string(),
            "inbound=1,outbound=2,uid=3,exclude_inbound=7,8,exclude_networks=10.0.0.0/8,::1/128"
        );
        for bad in ["exclude_inbound=http", "exclude_networks=10.0.0.0/33", "exclude_networks=;"] {
            assert!(format!("inbound=1,outbound=2,uid=3,{bad}").parse::<Intercept>().is_err());
        }
    }
}
