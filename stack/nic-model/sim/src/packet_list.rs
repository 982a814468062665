//! The text traces of OSMOSIS's authors.
//!
//! The first line has the numbers of tenants and packets, and the largest size. Each other has a
//! packet's source, destination and size, and whether it is its flow's last.

use std::net::Ipv4Addr;
use std::path::Path;

use crate::error::Error;
use crate::packet::{HEADERS, LARGEST};

const MOST_BYTES: u64 = 256 << 20;

pub struct Listed {
    /// The authors' traces have a word in its place.
    pub source: Option<Ipv4Addr>,
    pub destination: Ipv4Addr,
    pub size: u32,
}

fn parse(words: &[&str]) -> Result<Listed, String> {
    let &[source, destination, size, "0" | "1"] = words else {
        return Err("a packet is SOURCE DESTINATION SIZE LAST, where LAST is 0 or 1".into());
    };
    let destination =
        destination.parse().map_err(|_| format!("{destination:?} is not an IPv4 address"))?;
    let size = size
        .parse()
        .ok()
        .filter(|it| (HEADERS..=LARGEST).contains(it))
        .ok_or_else(|| format!("a size is from {HEADERS} to {LARGEST} bytes, not {size:?}"))?;
    Ok(Listed { source: source.parse().ok(), destination, size })
}

pub fn read(path: &Path, bytes: impl std::io::Read) -> Result<Vec<Listed>, Error> {
    let neither =
        |cause| Error::in_file(path, format!("is not a pcap file, nor a text trace: {cause}"));
    let text = offpath_os::text::read(bytes, MOST_BYTES).map_err(|it| neither(it.to_string()))?;
    let lines = (1..).zip(text.lines()).map(|(at, it)| (at, Vec::from_iter(it.split_whitespace())));
    let mut lines = lines.filter(|it| !it.1.is_empty());
    let head = lines
        .next()
        .and_then(|it| it.1.iter().map(|it| it.parse().ok()).collect::<Option<Vec<usize>>>());
    let Some(&[_, count, _]) = head.as_deref() else {
        return Err(neither("that starts with TENANTS PACKETS LARGEST".into()));
    };
    let packet = |(at, words): (u64, Vec<&str>)| {
        parse(&words).map_err(|cause| Error::in_file(path, format!("line {at}: {cause}")))
    };
    let packets = lines.map(packet).collect::<Result<Vec<_>, _>>()?;
    if packets.len() != count {
        let cause = format!("its first line says {count} packets, and it has {}", packets.len());
        return Err(Error::in_file(path, cause));
    }
    Ok(packets)
}
