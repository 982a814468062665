//! Sees every `bind` in chosen network namespaces, and refuses those of chosen ports.
//!
//! The programs of `bpf/binds.c` do that on a cgroup. They go when the [`BindWatch`] does.

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result};
use aya::maps::{HashMap, MapData, MapError, RingBuf};
use aya::programs::{CgroupAttachMode, CgroupSock};
use aya::{Ebpf, EbpfLoader, Pod};
use rustix::event::{PollFd, PollFlags, poll};

pub const MAX_NAMESPACES: u32 = 4096;
pub const MAX_BINDINGS: u32 = 1 << 16;

/// A port in a network namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Binding {
    /// Its cookie.
    pub namespace: u64,
    pub protocol: u32,
    pub port: u32,
}

/// `struct binding`, on a little-endian machine.
type Packed = [u64; 2];

impl Binding {
    fn pack(self) -> Packed {
        [self.namespace, u64::from(self.port) << 32 | u64::from(self.protocol)]
    }

    fn unpack([namespace, rest]: Packed) -> Self {
        Self { namespace, protocol: rest as u32, port: (rest >> 32) as u32 }
    }
}

/// Which of a namespace's binds wait for a verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claims {
    Never,
    Inside([u16; 2]),
    Outside([u16; 2]),
}

/// `struct claim`: a binding, and the verdict on it.
type Claim = [u64; 3];
const GRANTED: u64 = 1;
const DENIED: u64 = 2;
/// `BPF_EXIST`.
const IF_THERE: u64 = 2;

pub struct BindWatch(Mutex<Ebpf>);

/// Tells when a socket has been bound, or a bound one closed.
pub struct Changes(RingBuf<MapData>);

impl Changes {
    /// Returns once there has been one since it last returned.
    pub fn wait(&mut self) -> Result<()> {
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None))?;
        while self.0.next().is_some() {}
        Ok(())
    }
}

impl BindWatch {
    /// Covers the sockets of processes in `cgroup`, a folder of cgroup2, and below it. Needs
    /// `CAP_BPF`, `CAP_NET_ADMIN` and Linux 6.1.
    pub fn attach(cgroup: impl AsFd) -> Result<(Self, Changes)> {
        let mut object = EbpfLoader::new()
            .map_max_entries("namespaces", MAX_NAMESPACES)
            .map_max_entries("barred", MAX_BINDINGS)
            .map_max_entries("bound", MAX_BINDINGS)
            .map_max_entries("claims", MAX_BINDINGS)
            .load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/binds.o")))?;
        // The first is there before a bind is seen, so that no socket stays in the map for ever.
        for name in ["offpath_release", "offpath_bind4", "offpath_bind6"] {
            let program: &mut CgroupSock = object.program_mut(name).context(name)?.try_into()?;
            program.load()?;
            // A link takes no flag, and leaves room for other programs as it is.
            program.attach(&cgroup, CgroupAttachMode::Single)?;
        }
        let changes = Changes(object.take_map("changes").context("changes")?.try_into()?);
        Ok((Self(Mutex::new(object)), changes))
    }

    fn object(&self) -> MutexGuard<'_, Ebpf> {
        self.0.lock().expect("no holder panics")
    }

    /// `None` removes the key, if it is there.
    fn set<K: Pod, V: Pod>(&self, map: &'static str, key: K, value: Option<V>) -> Result<()> {
        let mut object = self.object();
        let mut map = HashMap::<_, K, V>::try_from(object.map_mut(map).context(map)?)?;
        match if let Some(value) = value { map.insert(key, value, 0) } else { map.remove(&key) } {
            Err(MapError::SyscallError(error)) if error.io_error.kind() == ErrorKind::NotFound => {
                Ok(())
            }
            other => Ok(other?),
        }
    }

    /// Starts or stops seeing the binds of a namespace.
    pub fn watch(&self, namespace: u64, claims: Option<Claims>) -> Result<()> {
        let terms = claims.map(|claims| match claims {
            Claims::Never => [0; 3],
            Claims::Inside([first, last]) => [1, first, last],
            Claims::Outside([first, last]) => [2, first, last],
        });
        self.set("namespaces", namespace, terms.map(|it| it.map(u32::from)))
    }

    /// The binds that are waiting, each with its socket's cookie.
    pub fn claims(&self) -> Result<Vec<(u64, Binding)>> {
        let object = self.object();
        let map = HashMap::<_, u64, Claim>::try_from(object.map("claims").context("claims")?)?;
        let unpack = |(socket, it): (u64, Claim)| (socket, Binding::unpack([it[0], it[1]]));
        map.iter().map(|entry| Ok(unpack(entry?))).collect()
    }

    /// Lets a waiting bind go on, or fail. One that has given up stays as it is.
    pub fn settle(&self, socket: u64, is_granted: bool) -> Result<()> {
        let mut object = self.object();
        let map = object.map_mut("claims").context("claims")?;
        let mut map = HashMap::<_, u64, Claim>::try_from(map)?;
        if let Ok([namespace, rest, _]) = map.get(&socket, 0) {
            let verdict = if is_granted { GRANTED } else { DENIED };
            let _ = map.insert(socket, [namespace, rest, verdict], IF_THERE);
        }
        Ok(())
    }

    /// While it is barred in a watched namespace, binding it fails with `EADDRINUSE`.
    pub fn bar(&self, binding: Binding, is_barred: bool) -> Result<()> {
        self.set("barred", binding.pack(), is_barred.then_some(1u8))
    }

    /// Enters a socket that was bound before its namespace was watched, or forgets one.
    pub fn record(&self, socket: u64, binding: Option<Binding>) -> Result<()> {
        self.set("bound", socket, binding.map(Binding::pack))
    }

    /// The open sockets that have been bound, each with its cookie. One may be listed twice.
    pub fn bound(&self) -> Result<Vec<(u64, Binding)>> {
        let object = self.object();
        let map = HashMap::<_, u64, Packed>::try_from(object.map("bound").context("bound")?)?;
        map.iter()
            .map(|entry| Ok(entry.map(|(socket, it)| (socket, Binding::unpack(it)))?))
            .collect()
    }
}
