//! The broker's command line, and the layout of memory that follows from it.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use offpath_socket_memory::{BLOCK, Layout};

use crate::BadInput;

const LARGEST: ByteSize = ByteSize::gib(1);
const ARENA: usize = 128 << 20;
/// Every program maps the whole region, though only what is used takes memory.
const ADDRESS_SPACE: usize = 64 << 30;
const LONGEST_ADDRESS: usize = 107;

#[derive(clap::Args)]
pub struct Options {
    /// A path, or @NAME in the abstract namespace.
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    pub listen: String,
    /// The private buffer of each direction of a connection.
    #[arg(long, value_name = "SIZE", default_value = "64KiB", value_parser = record)]
    record: u32,
    /// What all connections share [default: 128MiB, or half of a smaller window].
    #[arg(long, value_name = "SIZE", value_parser = blocks)]
    arena: Option<u32>,
    /// How much of the arena one direction may hold.
    #[arg(long, value_name = "SIZE", default_value = "4MiB", value_parser = blocks)]
    quota: u32,
    /// The most that use shared memory at once. The rest stay with the kernel.
    #[arg(long, value_name = "COUNT", default_value_t = 8192)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    connections: u32,
    /// How long input may lie unread in shared memory before its connection returns to the kernel.
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = humantime::parse_duration)]
    pub stall: Duration,
    /// Only connections to these ports, such as 80,8000-8999.
    #[arg(long, value_name = "PORTS", value_delimiter = ',', value_parser = ports)]
    pub allow: Vec<RangeInclusive<u16>>,
    /// Serve every user who can reach the address, as the containers of one pod need.
    #[arg(long)]
    pub open: bool,
    /// The network namespaces of its programs are one, by hetero-netns.
    #[arg(long)]
    pub joined: bool,
    /// Where to serve /metrics.
    #[arg(long, value_name = "IP:PORT")]
    pub metrics: Option<SocketAddr>,
    #[command(flatten)]
    pub pairing: Option<Pairing>,
    /// Exit when no program is left.
    #[arg(long, hide = true)]
    pub transient: bool,
}

/// For a pod that is split over a host and its DPU, with a broker on each.
#[derive(Clone, clap::Args)]
#[group(requires_all = ["side", "shared", "link", "key_file"])]
pub struct Pairing {
    /// Where this broker runs. The host's sizes and ports hold for both.
    #[arg(long, required = false)]
    pub side: Side,
    /// The devdax device that both sides see. The host's broker wipes it.
    #[arg(long, group = "shared", value_name = "DEVICE")]
    pub window: Option<PathBuf>,
    /// Without such memory: give each side a copy of this size, pinned, and join them by RDMA.
    #[arg(long, group = "shared", value_name = "SIZE", value_parser = pinned)]
    #[arg(num_args = 0..=1, default_missing_value = "256MiB")]
    pub rdma: Option<usize>,
    /// Where the DPU's broker listens, and the host's dials.
    #[arg(long, required = false, value_name = "IP:PORT")]
    pub link: SocketAddr,
    /// The cluster key, which each proves to the other.
    #[arg(long, required = false, value_name = "FILE")]
    pub key_file: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Side {
    Host,
    Dpu,
}

impl Options {
    /// With as many of the connections as fit: in a `window` of that size, if there is one.
    pub fn layout(&self, window: Option<usize>) -> Result<Layout, BadInput> {
        let room = window.unwrap_or(ADDRESS_SPACE);
        let arena = self.arena.unwrap_or((ARENA.min(room / 2) / BLOCK) as u32);
        let sides = if window.is_some() { 2 } else { 1 };
        let is_mirrored = self.pairing.as_ref().is_some_and(|it| it.rdma.is_some());
        let (record, quota) = (self.record, self.quota);
        let with = |slots| Layout { slots, record, arena, quota, sides, is_mirrored };
        // A window has one more, by which the DPU's broker knows it.
        let mut fitting = (sides..self.connections + sides).rev().map(with);
        fitting.find(|layout| layout.size() <= room).ok_or_else(|| {
            let [needed, room] = [with(sides).size(), room].map(|it| ByteSize(it as u64));
            BadInput(format!(
                "one connection needs {needed} and the two sides share {room}; lower --arena or --record"
            ))
        })
    }
}

pub fn address(text: &str) -> Result<String, String> {
    if text.parse::<SocketAddr>().is_ok() || text.trim_start_matches('@').is_empty() {
        return Err("give the path of a Unix socket, or @NAME".into());
    }
    // Programs change their directory.
    let absolute = || std::path::absolute(text).ok()?.into_os_string().into_string().ok();
    let address = if text.starts_with('@') { Some(text.to_owned()) } else { absolute() };
    address.filter(|address| address.len() <= LONGEST_ADDRESS).ok_or_else(|| {
        format!("a Unix socket's whole address is text of at most {LONGEST_ADDRESS} bytes")
    })
}

fn blocks(text: &str) -> Result<u32, String> {
    let size: ByteSize = text.trim().parse().map_err(|_| "give a size such as 64KiB")?;
    if size > LARGEST {
        return Err(format!("the most is {LARGEST}"));
    }
    Ok(size.0.div_ceil(BLOCK as u64) as u32)
}

fn pinned(text: &str) -> Result<usize, String> {
    let size: ByteSize = text.trim().parse().map_err(|_| "give a size such as 256MiB")?;
    let size = Some(size.0 as usize).filter(|it| *it <= ADDRESS_SPACE);
    size.ok_or_else(|| format!("the most is {}", ByteSize(ADDRESS_SPACE as u64)))
}

fn record(text: &str) -> Result<u32, String> {
    let enough = Some(blocks(text)?).filter(|&blocks| blocks >= 2);
    enough.ok_or_else(|| format!("the least is {}", ByteSize(2 * BLOCK as u64)))
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("give ports from 1 to 65535, or rising ranges of them, such as 80,8000-8999"),
    }
}

#[cfg(test)]
impl Options {
    pub fn from_words(words: &str) -> Self {
        use clap::{Args, Command, FromArgMatches};

        let words = ["broker", "--listen=@test"].into_iter().chain(words.split_whitespace());
        let matches = Self::augment_args(Command::new("broker")).try_get_matches_from(words);
        Self::from_arg_matches(&matches.unwrap()).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_round_up_to_blocks_and_a_record_needs_two() {
        assert_eq!(["32KiB", "33KiB", "1GiB"].map(blocks), [Ok(1), Ok(2), Ok(32768)]);
        assert!(blocks("1025MiB").is_err() && blocks("large").is_err());
        assert_eq!((record("32KiB").ok(), record("33KiB").ok()), (None, Some(2)));
    }

    #[test]
    fn ranges_of_ports_rise_from_one() {
        assert_eq!(["80", "1 - 65535"].map(ports), [Ok(80..=80), Ok(1..=65535)]);
        for text in ["", "0", "90-80", "80-", "65536"] {
            assert!(ports(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn an_address_is_a_unix_socket_s_and_holds_in_any_directory() {
        let here = std::env::current_dir().unwrap().join("b");
        assert_eq!(address("b").ok().as_deref(), here.to_str().filter(|it| it.len() <= 107));
        assert_eq!(address("@broker").unwrap(), "@broker");
        for text in ["", "@", "127.0.0.1:80", &format!("/{}", "a".repeat(107))] {
            assert!(address(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_window_is_half_arena_and_holds_as_many_connections_as_fit() {
        let (options, window) = (Options::from_words(""), 16 << 20);
        let alone = options.layout(None).unwrap();
        assert_eq!((alone.slots, alone.arena as usize * BLOCK, alone.sides), (8192, 128 << 20, 1));

        let paired = options.layout(Some(window)).unwrap();
        assert_eq!((paired.arena as usize * BLOCK, paired.sides), (window / 2, 2));
        assert!(paired.size() <= window);
        assert!(Layout { slots: paired.slots + 1, ..paired }.size() > window);
        assert!(options.layout(Some(256 << 10)).unwrap_err().0.contains("lower --arena"));
    }
}
