//! Reads a capture one record at a time.

use std::fmt::Display;
use std::fs::File;
use std::io::{Chain, Cursor, Read};
use std::path::{Path, PathBuf};

use pcap_file::pcap::{PcapReader, PcapTsResolution, RawPcapPacket};

use crate::Cycle;
use crate::error::Error;
use crate::packet::{self, Packet, Tuple};
use crate::packet_list::{self, Listed};
use crate::scenario::MAX_CYCLE;

const MICROSECONDS: u32 = 0xa1b2_c3d4;
const NANOSECONDS: u32 = 0xa1b2_3c4d;
const PCAPNG: u32 = 0x0a0d_0d0a;
const FILE_HEADER: u64 = 24;
const RECORD_HEADER: usize = 16;
/// tcpdump's own limit.
pub const MAX_RECORD: u32 = 262_144;
const VLAN_TAGS: [[u8; 2]; 3] = [[0x81, 0x00], [0x88, 0xa8], [0x91, 0x00]];
const IP_TYPES: [[u8; 2]; 2] = [[0x08, 0x00], [0x86, 0xdd]];

pub fn is_capture(bytes: &[u8]) -> bool {
    let Some(magic) = bytes.first_chunk().copied().map(u32::from_le_bytes) else { return false };
    [MICROSECONDS, NANOSECONDS, PCAPNG].iter().any(|it| [*it, it.swap_bytes()].contains(&magic))
}

pub struct Frame {
    /// Since the first frame.
    pub time: Cycle,
    pub size: u32,
    pub ip: Option<(Tuple, Packet)>,
}

pub struct Capture {
    path: PathBuf,
    reader: PcapReader<Chain<Cursor<Vec<u8>>, File>>,
    /// The link header's length, and where in it the EtherType is.
    link: (usize, Option<usize>),
    records: u64,
    offset: u64,
    first_time: Option<u64>,
}

fn ip_offset(link: (usize, Option<usize>), bytes: &[u8]) -> Option<usize> {
    let (mut offset, Some(mut type_at)) = link else { return Some(link.0) };
    loop {
        let kind = bytes.get(type_at..)?.first_chunk()?;
        if !VLAN_TAGS.contains(kind) {
            return IP_TYPES.contains(kind).then_some(offset);
        }
        (type_at, offset) = (offset + 2, offset + 4);
    }
}

pub enum Replay {
    Capture(Capture),
    List(Vec<Listed>),
}

impl Capture {
    pub fn open(path: &Path) -> Result<Replay, Error> {
        let mut magic = Vec::new();
        let file =
            File::open(path).and_then(|it| (&it).take(4).read_to_end(&mut magic).map(|_| it));
        let file = file.map_err(|it| Error::in_file(path, format!("cannot be read: {it}")))?;
        let cause = match magic[..] {
            [0x0a, 0x0d, 0x0d, 0x0a] => {
                "this is pcapng; convert it with `editcap -F nsecpcap IN OUT`"
            }
            [0x1f, 0x8b, ..] => "this is compressed; unpack it with gunzip",
            _ if is_capture(&magic) => "the file ends inside its header",
            _ => return packet_list::read(path, Cursor::new(magic).chain(file)).map(Replay::List),
        };
        let reader = PcapReader::with_capacity(
            Cursor::new(magic).chain(file),
            RECORD_HEADER + MAX_RECORD as usize,
        );
        let reader = reader.map_err(|_| Error::in_file(path, format!("byte 0: {cause}")))?;
        // The upper bits tell of a frame check sequence.
        let link = match u32::from(reader.header().datalink) & 0xffff {
            0 | 108 => (4, None),
            1 => (14, Some(12)),
            12 | 101 | 228 | 229 => (0, None),
            113 => (16, Some(14)),
            276 => (20, Some(0)),
            other => {
                let known = "Ethernet, raw IP, loopback or Linux cooked";
                let cause = format!("byte 20: link type {other} is not {known}");
                return Err(Error::in_file(path, cause));
            }
        };
        Ok(Replay::Capture(Self {
            path: path.into(),
            reader,
            link,
            records: 0,
            offset: FILE_HEADER,
            first_time: None,
        }))
    }

    pub fn next(&mut self) -> Result<Option<Frame>, Error> {
        const CUT: &str =
            "the file ends inside it, or is damaged; `editcap -F pcap IN OUT` keeps the whole ones";
        self.records += 1;
        let is_coarse = self.reader.header().ts_resolution == PcapTsResolution::MicroSecond;
        let Some(record) = self.reader.next_raw_packet() else { return Ok(None) };
        let Ok(RawPcapPacket { ts_sec, ts_frac, incl_len, orig_len, data }) = record else {
            return Err(self.blame(CUT));
        };
        let size = incl_len.max(orig_len);
        if size > MAX_RECORD {
            return Err(self.blame(format!("it claims {size} bytes, so the file is damaged")));
        }
        let time = u64::from(ts_sec) * 1_000_000_000
            + u64::from(ts_frac) * if is_coarse { 1000 } else { 1 };
        let time = time.saturating_sub(*self.first_time.get_or_insert(time));
        let parse = |at: usize| packet::parse(data.get(at..)?, size - at as u32);
        let ip = ip_offset(self.link, &data).and_then(parse);
        let size = ip.as_ref().map_or(size, |(_, packet)| packet.size);
        self.offset += RECORD_HEADER as u64 + u64::from(incl_len);
        Ok(Some(Frame { time, size, ip }))
    }

    /// Fails for a frame that is too late to be replayed at its own time.
    pub fn check_time(&self, frame: &Frame) -> Result<(), Error> {
        if frame.time <= MAX_CYCLE {
            return Ok(());
        }
        let cure = "set pcap_timing = \"line-rate\"";
        let cause = format!("packet {}: it is over a day after the first; {cure}", self.records);
        Err(Error::in_file(&self.path, cause))
    }

    fn blame(&self, cause: impl Display) -> Error {
        let place = format!("packet {} at byte {}", self.records, self.offset);
        Error::in_file(&self.path, format!("{place}: {cause}"))
    }
}
