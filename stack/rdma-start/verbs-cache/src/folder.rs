//! The cache's file: a magic line, a digest of the rest, and the [`Cache`] in postcard's format.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use rustix::fs::OFlags;
use rustix::process::geteuid;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::{Cache, digest};

pub const FOLDER_VARIABLE: &str = "OFFPATH_VERBS_CACHE";
const MAGIC: &[u8] = b"offpath verbs cache 1\n";
/// Room for the `/proc/cpuinfo` of 4,096 CPUs.
const MOST_BYTES: u64 = 8 << 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unusable {
    #[error("there is none yet")]
    Missing,
    #[error("it cannot be read: {0}")]
    Unreadable(String),
    #[error("it belongs to another user, or others may write to it")]
    Foreign,
    #[error("it is damaged, or another version wrote it")]
    Corrupt,
    #[error("{0} has changed")]
    Stale(&'static str),
}

/// Where a cache is kept. It is a folder, so that a container that mounts it sees every new file.
#[derive(Clone, Debug)]
pub struct Folder(pub PathBuf);

impl Folder {
    /// `None` if the environment turns the cache off.
    pub fn from_environment() -> Option<Self> {
        match std::env::var_os(FOLDER_VARIABLE).filter(|it| !it.is_empty()) {
            Some(word) if word.eq_ignore_ascii_case("off") => None,
            // A program may change its working directory between verbs.
            Some(path) => std::path::absolute(path).ok().map(Self),
            None => Some(Self(match geteuid().as_raw() {
                0 => "/run/offpath-verbs".into(),
                user => format!("/dev/shm/offpath-verbs-{user}").into(),
            })),
        }
    }

    pub fn file(&self) -> PathBuf {
        self.0.join("verbs.cache")
    }

    pub fn load(&self) -> Result<Cache, Unusable> {
        let failed = |error: io::Error| match error.kind() {
            ErrorKind::NotFound => Unusable::Missing,
            _ => Unusable::Unreadable(error.to_string()),
        };
        let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32;
        let mut file =
            File::options().read(true).custom_flags(flags).open(self.file()).map_err(failed)?;
        let about = file.metadata().map_err(failed)?;
        if about.uid() != 0 && about.uid() != geteuid().as_raw() || about.mode() & 0o022 != 0 {
            return Err(Unusable::Foreign);
        }
        if !about.is_file() || about.len() > MOST_BYTES {
            return Err(Unusable::Corrupt);
        }
        let mut bytes = vec![0; about.len() as usize];
        file.read_exact(&mut bytes).map_err(failed)?;
        decode(&bytes).ok_or(Unusable::Corrupt)
    }

    /// Readers see the old file or the new one, whole.
    pub fn save(&self, cache: &Cache) -> io::Result<()> {
        let body = postcard::to_stdvec(cache).map_err(io::Error::other)?;
        DirBuilder::new().recursive(true).mode(0o755).create(&self.0)?;
        let mut name = [0; 8];
        getrandom(&mut name, GetRandomFlags::empty())?;
        let draft = self.0.join(format!(".verbs.cache.{:x}", u64::from_le_bytes(name)));
        let mut file = File::options().write(true).create_new(true).mode(0o644).open(&draft)?;
        file.write_all(&[MAGIC, &digest(&body).to_le_bytes(), &body].concat())
            .and_then(|()| fs::rename(&draft, self.file()))
            .inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    pub fn clear(&self) -> io::Result<()> {
        match fs::remove_file(self.file()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }
}

fn decode(bytes: &[u8]) -> Option<Cache> {
    let (sum, body) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    (u64::from_le_bytes(*sum) == digest(body)).then(|| postcard::from_bytes(body).ok())?
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::Host;

    fn saved() -> (tempfile::TempDir, Folder) {
        let scratch = tempfile::tempdir().unwrap();
        let folder = Folder(scratch.path().join("new/folder"));
        assert_eq!(folder.load(), Err(Unusable::Missing));
        let cache = Cache::empty(Host::now("/bin/sh".as_ref()));
        folder.save(&cache).unwrap();
        assert_eq!(folder.load(), Ok(cache));
        (scratch, folder)
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let (_scratch, folder) = saved();
        let whole = fs::read(folder.file()).unwrap();
        for bit in 0..whole.len() * 8 {
            let mut bytes = whole.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode(&bytes), None);
            assert_eq!(decode(&whole[..bit / 8]), None);
        }
    }

    #[test]
    fn a_file_that_is_huge_open_to_others_or_a_pipe_is_refused_unread() {
        let (_scratch, folder) = saved();
        File::options().write(true).open(folder.file()).unwrap().set_len(1 << 40).unwrap();
        assert_eq!(folder.load(), Err(Unusable::Corrupt));
        fs::set_permissions(folder.file(), fs::Permissions::from_mode(0o666)).unwrap();
        assert_eq!(folder.load(), Err(Unusable::Foreign));
        folder.clear().unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, folder.file(), 0o600.into()).unwrap();
        assert_eq!(folder.load(), Err(Unusable::Corrupt));
    }
}
