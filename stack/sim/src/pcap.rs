//! Reads a capture one record at a time.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use crate::Cycle;
use crate::error::Error;
use crate::packet::{self, Packet, Tuple};
use crate::scenario::MAX_CYCLE;

const MICROSECONDS: u32 = 0xa1b2_c3d4;
const NANOSECONDS: u32 = 0xa1b2_3c4d;
const PCAPNG: u32 = 0x0a0d_0d0a;
const FILE_HEADER: usize = 24;
const RECORD_HEADER: usize = 16;
/// tcpdump's own limit.
const MAX_RECORD: u32 = 262_144;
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
    reader: BufReader<File>,
    is_swapped: bool,
    nanoseconds_per_tick: u64,
    /// The link header's length, and where in it the EtherType is.
    link: (usize, Option<usize>),
    records: u64,
    offset: u64,
    first_time: Option<u64>,
    bytes: Vec<u8>,
}

impl Capture {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path);
        let file = file.map_err(|it| Error::in_file(path, format!("cannot be read: {it}")))?;
        let mut capture = Self {
            path: path.into(),
            reader: BufReader::new(file),
            is_swapped: false,
            nanoseconds_per_tick: 1,
            link: (0, None),
            records: 0,
            offset: FILE_HEADER as u64,
            first_time: None,
            bytes: Vec::new(),
        };
        let refuse = |cause: &str| Err(Error::in_file(path, format!("byte 0: {cause}")));
        let is_whole = capture.read(FILE_HEADER)?;
        if capture.bytes.starts_with(&PCAPNG.to_le_bytes()) {
            return refuse("this is pcapng; convert it with `editcap -F nsecpcap IN OUT`");
        } else if capture.bytes.starts_with(&[0x1f, 0x8b]) {
            return refuse("this is compressed; unpack it with gunzip");
        } else if !is_capture(&capture.bytes) {
            return refuse("this is not a pcap file");
        } else if !is_whole {
            return refuse("the file ends inside its header");
        }
        capture.is_swapped = ![MICROSECONDS, NANOSECONDS].contains(&capture.word(0));
        capture.nanoseconds_per_tick = if capture.word(0) == MICROSECONDS { 1000 } else { 1 };
        // The upper bits tell of a frame check sequence.
        capture.link = match capture.word(20) & 0xffff {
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
        Ok(capture)
    }

    pub fn next(&mut self) -> Result<Option<Frame>, Error> {
        const CUT: &str = "the file ends inside it; `editcap -F pcap IN OUT` keeps the whole ones";
        self.records += 1;
        if !self.read(RECORD_HEADER)? {
            return if self.bytes.is_empty() { Ok(None) } else { Err(self.blame(CUT)) };
        }
        let [seconds, ticks, captured, original] = [0, 4, 8, 12].map(|at| self.word(at));
        let size = captured.max(original);
        if size > MAX_RECORD {
            return Err(self.blame(format!("it claims {size} bytes, so the file is damaged")));
        }
        if !self.read(captured as usize)? {
            return Err(self.blame(CUT));
        }
        let time = u64::from(seconds) * 1_000_000_000;
        let time = time + u64::from(ticks) * self.nanoseconds_per_tick;
        let time = time.saturating_sub(*self.first_time.get_or_insert(time));
        let parse = |at: usize| packet::parse(self.bytes.get(at..)?, size - at as u32);
        let ip = self.ip_offset().and_then(parse);
        let size = ip.as_ref().map_or(size, |(_, packet)| packet.size);
        if size > packet::LARGEST {
            let cure = "capture with segmentation offload off";
            return Err(self.blame(format!("{size} bytes is more than an IP packet holds; {cure}")));
        }
        self.offset += RECORD_HEADER as u64 + u64::from(captured);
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

    fn ip_offset(&self) -> Option<usize> {
        let (mut offset, Some(mut type_at)) = self.link else { return Some(self.link.0) };
        loop {
            let kind = self.bytes.get(type_at..)?.first_chunk()?;
            if !VLAN_TAGS.contains(kind) {
                return IP_TYPES.contains(kind).then_some(offset);
            }
            (type_at, offset) = (offset + 2, offset + 4);
        }
    }

    /// Whether there were that many bytes left.
    fn read(&mut self, len: usize) -> Result<bool, Error> {
        self.bytes.clear();
        let read = (&mut self.reader).take(len as u64).read_to_end(&mut self.bytes);
        Ok(read.map_err(|it| Error::in_file(&self.path, format!("cannot be read: {it}")))? == len)
    }

    fn word(&self, at: usize) -> u32 {
        let word = u32::from_le_bytes(std::array::from_fn(|byte| self.bytes[at + byte]));
        if self.is_swapped { word.swap_bytes() } else { word }
    }

    fn blame(&self, cause: impl Display) -> Error {
        let place = format!("packet {} at byte {}", self.records, self.offset);
        Error::in_file(&self.path, format!("{place}: {cause}"))
    }
}
