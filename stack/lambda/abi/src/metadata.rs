//! What a program says about itself, as JSON in a custom section.

use serde::{Deserialize, Serialize};

use crate::{LoadError, MAX_PROGRAM};

/// A header that the generated parser can extract.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Header {
    Ethernet,
    Ipv4,
    Udp,
    Http,
}

impl Header {
    pub const ALL: [Self; 4] = [Self::Ethernet, Self::Ipv4, Self::Udp, Self::Http];

    /// The header that must be parsed before this one.
    pub fn outer(self) -> Option<Self> {
        match self {
            Self::Ethernet | Self::Http => None,
            Self::Ipv4 => Some(Self::Ethernet),
            Self::Udp => Some(Self::Ipv4),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ethernet => "ethernet",
            Self::Ipv4 => "ipv4",
            Self::Udp => "udp",
            Self::Http => "http",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LambdaInfo {
    pub name: String,
    /// Those that the lambda's code can reach.
    pub headers: Vec<Header>,
    /// The source says that a request may run twice.
    pub idempotent: bool,
    /// From here on, its memory is for the [`crate::frame`] and messages.
    pub globals_end: u32,
}

impl LambdaInfo {
    /// Whether [`crate::Request::packet`] is of any use to it.
    pub fn reads_packet(&self) -> bool {
        self.headers.iter().any(|header| *header != Header::Http)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metadata {
    /// [`Self::VERSION`] when the program was built.
    pub version: u32,
    /// The match stage knows a lambda by its place in this list.
    pub lambdas: Vec<LambdaInfo>,
}

impl Metadata {
    pub const SECTION: &str = "offpath.lambda";
    /// Goes up with every change to the frame or the exports.
    pub const VERSION: u32 = 1;

    /// Does not validate the program's code.
    pub fn read(wasm: &[u8]) -> Result<Self, LoadError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let json = find_section(wasm).map_err(|why| LoadError::Invalid(why.into()))?;
        let damaged = |error| LoadError::Invalid(format!("its metadata is damaged: {error}"));
        let Versioned { version } = serde_json::from_slice(json).map_err(damaged)?;
        if version != Self::VERSION {
            return Err(LoadError::Invalid(format!(
                "it was built for version {version} of the lambda ABI, not {}; build it again",
                Self::VERSION
            )));
        }
        serde_json::from_slice(json).map_err(damaged)
    }

    /// The contents of [`Self::SECTION`].
    pub fn to_section(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("metadata has only strings and numbers")
    }
}

fn find_section(wasm: &[u8]) -> Result<&[u8], &'static str> {
    const CUSTOM: u8 = 0;
    if wasm.len() > MAX_PROGRAM {
        return Err("it is over 16 MiB");
    }
    let mut rest = wasm
        .strip_prefix(b"\0asm\x01\0\0\0")
        .ok_or("it is not WebAssembly; build it with `offpath lambda build`")?;
    while let Some((&id, tail)) = rest.split_first() {
        let section;
        (section, rest) = split_sized(tail).ok_or("it is cut short")?;
        if id == CUSTOM
            && let Some((name, json)) = split_sized(section)
            && name == Metadata::SECTION.as_bytes()
        {
            return Ok(json);
        }
    }
    Err("it has no `offpath.lambda` section; build it with `offpath lambda build`")
}

/// Splits off as many bytes as the LEB128 number in front says.
fn split_sized(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let digits = bytes.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1;
    let (number, rest) = bytes.split_at(digits);
    let size = number.iter().rev().fold(0, |size, byte| size << 7 | u64::from(byte & 0x7f));
    rest.split_at_checked(size.try_into().ok()?)
}
