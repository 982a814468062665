//! What a forked child would share with its siblings, where a new process would have its own.
#![allow(unsafe_code)]

use std::fs::{self, File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

/// The major number of `/dev/null`, `/dev/zero` and `/dev/urandom`, which keep no state.
const MEMORY_DEVICES: u32 = 1;
const SECOND_LOOKS: u32 = 4;
const BETWEEN_LOOKS: Duration = Duration::from_millis(50);

/// A file that is open for reading. Children would move one another's place in it.
struct Reader {
    fd: RawFd,
    identity: (u64, u64),
    position: u64,
    closes_on_exec: bool,
}

pub struct Inheritance(Vec<Reader>);

fn link(fd: RawFd) -> String {
    format!("/proc/self/fd/{fd}")
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

fn socket_option(fd: RawFd, name: libc::c_int) -> libc::c_int {
    let (mut value, mut len) = (0, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: `value` is as long as `len` says. A descriptor that has been closed only fails.
    unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, name, (&raw mut value).cast(), &mut len) };
    value
}

/// Whether rdma-core or the pool of queue pairs, which set up on threads of their own, opens such.
fn may_be_for_rdma(fd: RawFd, metadata: &Metadata, name: &str) -> bool {
    if metadata.file_type().is_socket() {
        // Zero, if they have closed it meanwhile.
        return [0, libc::AF_NETLINK].contains(&socket_option(fd, libc::SO_DOMAIN))
            || socket_option(fd, libc::SO_TYPE) == libc::SOCK_SEQPACKET;
    }
    ["anon_inode:", "/dev/infiniband/", "/memfd:", "/proc/", "/sys/"]
        .iter()
        .any(|it| name.starts_with(it))
}

/// `None` if sharing it does no harm, or it has been closed meanwhile.
fn examine(fd: RawFd, beside_rdma: bool) -> Option<Result<Reader, String>> {
    let (metadata, name) = (fs::metadata(link(fd)).ok()?, fs::read_link(link(fd)).ok()?);
    let (name, kind) = (name.to_string_lossy(), metadata.file_type());
    let is_output =
        |fd| fs::metadata(link(fd)).is_ok_and(|it| identity(&it) == identity(&metadata));
    if [1, 2].into_iter().any(is_output)
        || (kind.is_char_device() && libc::major(metadata.rdev()) == MEMORY_DEVICES)
        || (beside_rdma && may_be_for_rdma(fd, &metadata, &name))
    {
        return None;
    }
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).ok()?;
    let field = |key| info.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
    let flags = libc::c_int::from_str_radix(field("flags:")?, 8).ok()?;
    let what = match flags & libc::O_ACCMODE {
        _ if kind.is_socket() => "a socket open".into(),
        _ if name.starts_with("anon_inode:") || !(kind.is_file() || kind.is_dir()) => {
            format!("{name} open")
        }
        _ if field("lock:").is_some() => format!("a lock on {name}"),
        libc::O_WRONLY if flags & libc::O_APPEND != 0 => return None,
        libc::O_RDONLY if File::open(link(fd)).is_ok() => {
            let (position, closes_on_exec) =
                (field("pos:")?.parse().ok()?, flags & libc::O_CLOEXEC != 0);
            return Some(Ok(Reader {
                fd,
                identity: identity(&metadata),
                position,
                closes_on_exec,
            }));
        }
        libc::O_RDONLY => format!("{name} open"),
        _ => format!("{name} open for writing"),
    };
    Some(Err(format!("it has {what}, which its children would share")))
}

impl Inheritance {
    /// Of this process as it is. The error names what no child could have its own copy of.
    ///
    /// `beside_rdma` overlooks the kinds of thing that Offpath's own RDMA threads hold.
    pub fn survey(beside_rdma: bool) -> Result<Self, String> {
        // Those threads also open other things for a moment, which the program's own outlast.
        for _ in 0..if beside_rdma { SECOND_LOOKS } else { 0 } {
            match Self::look(beside_rdma) {
                Ok(found) => return Ok(found),
                Err(_) => std::thread::sleep(BETWEEN_LOOKS),
            }
        }
        Self::look(beside_rdma)
    }

    fn look(beside_rdma: bool) -> Result<Self, String> {
        let failed = |error| format!("its descriptors cannot be examined: {error}");
        let maps = fs::read("/proc/self/maps").map_err(failed)?;
        let mut modes =
            maps.split(|it| *it == b'\n').flat_map(|it| it.split(|it| *it == b' ').nth(1));
        if !beside_rdma && modes.any(|mode| matches!(mode, [_, b'w', _, b's'])) {
            return Err("it has writable memory mapped, which its children would share".into());
        }
        let entries = fs::read_dir("/proc/self/fd").map_err(failed)?.flatten();
        // Collected first, so that the listing's own descriptor is closed by then.
        let fds = Vec::from_iter(entries.flat_map(|it| it.file_name().to_str()?.parse().ok()));
        let found = fds.into_iter().filter(|fd| *fd > 2).flat_map(|fd| examine(fd, beside_rdma));
        found.collect::<Result<_, _>>().map(Self)
    }

    /// In a child: gives it a place of its own in each file that is being read.
    pub fn separate(&self) -> io::Result<()> {
        for reader in &self.0 {
            if !fs::metadata(link(reader.fd)).is_ok_and(|it| identity(&it) == reader.identity) {
                continue;
            }
            let mut own = File::open(link(reader.fd))?;
            own.seek(SeekFrom::Start(reader.position))?;
            let flags = if reader.closes_on_exec { libc::O_CLOEXEC } else { 0 };
            // SAFETY: it takes no pointer, and the descriptor stays open on the same file.
            if unsafe { libc::dup3(own.as_raw_fd(), reader.fd, flags) } == -1 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    }
}
