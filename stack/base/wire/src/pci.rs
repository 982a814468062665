//! PCI addresses, by which a manifest names the two sides of a BlueField.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pci {
    domain: u16,
    bus: u16,
    device: u16,
    function: u16,
}

impl Pci {
    fn parse(text: &str) -> Option<Self> {
        let field = |text: &str, digits, most| {
            let is_hex = text.len() == digits && text.bytes().all(|it| it.is_ascii_hexdigit());
            u16::from_str_radix(text, 16).ok().filter(|number| is_hex && *number <= most)
        };
        let (rest, function) = text.split_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0000", rest));
        Some(Self {
            domain: field(domain, 4, u16::MAX)?,
            bus: field(bus, 2, 0xff)?,
            device: field(device, 2, 0x1f)?,
            function: field(function, 1, 7)?,
        })
    }
}

impl FromStr for Pci {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let cure = "write it as `lspci` does, like \"03:00.0\" or \"0000:03:00.0\"";
        Self::parse(text.trim()).ok_or_else(|| format!("`{text}` is not a PCI address; {cure}"))
    }
}

impl TryFrom<String> for Pci {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Pci {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(out, "{domain:04x}:{bus:02x}:{device:02x}.{function}")
    }
}

impl From<Pci> for String {
    fn from(address: Pci) -> Self {
        address.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_domain_and_the_case_are_optional() {
        for text in ["3b:1f.7", "0000:3B:1F.7"] {
            assert_eq!(text.parse::<Pci>().unwrap().to_string(), "0000:3b:1f.7");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "mlx5_0", "3:00.0", "03:20.0", "03:00.8", "+3:00.0", "0:0000:03:00.0"] {
            assert!(text.parse::<Pci>().unwrap_err().contains("not a PCI address"), "{text}");
        }
    }
}
