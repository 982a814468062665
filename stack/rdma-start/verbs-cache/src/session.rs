//! One process's use of the cache.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::{Cache, Content, Folder, Host, Provider, Read};

#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    Cached(Content),
    Fresh(Content),
}

#[derive(Debug)]
pub struct Session {
    folder: Folder,
    cache: Cache,
    /// The paths that this process has read for itself.
    seen: BTreeSet<String>,
    has_news: bool,
}

impl Session {
    /// Begins with nothing if what is in `folder` is not true of `host`.
    pub fn open(folder: Folder, host: Host) -> Self {
        let stored = folder.load().ok().filter(|cache| cache.check(&host).is_ok());
        let has_news = stored.is_none();
        let cache = match stored {
            Some(stored) => Cache { host, ..stored },
            None => Cache::empty(host),
        };
        Self { folder, cache, seen: BTreeSet::new(), has_news }
    }

    /// For a process that looks for devices again, as they may have changed under it.
    pub fn review(&mut self, host: Host) {
        if self.cache.host.compare(&host).is_err() {
            *self = Self::open(self.folder.clone(), host);
        }
    }

    pub fn library(&self) -> &Path {
        &self.cache.host.library
    }

    /// Once these are loaded, libibverbs has a provider for every device and looks for no other.
    pub fn providers(&self) -> Vec<PathBuf> {
        self.cache.providers.iter().map(|it| it.path(self.library())).collect()
    }

    /// `loaded` has the provider of each device that libibverbs found, after reading `settings`.
    ///
    /// It is all or none, since libibverbs would list the devices of a late provider first, and
    /// many programs take the first.
    pub fn learn_providers(&mut self, loaded: &[PathBuf], settings: &[PathBuf]) {
        if !self.cache.providers.is_empty() || loaded.len() != self.cache.host.devices.len() {
            return;
        }
        let distinct = BTreeSet::from_iter(loaded).into_iter();
        let found = distinct.map(|it| Provider::find(self.library(), it, settings));
        self.cache.providers = found.collect::<Option<_>>().unwrap_or_default();
        self.has_news |= !self.cache.providers.is_empty();
    }

    /// `None` leaves the read to the caller.
    pub fn read(&mut self, path: &str) -> Option<Answer> {
        let known = self.cache.reads.get(path);
        if let Some(content) = known.and_then(Read::trusted) {
            return Some(Answer::Cached(content.clone()));
        } else if known == Some(&Read::Varies) {
            return None;
        }
        let content = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            other => Some(other.ok()?),
        };
        let unseen = || Read::Same { content: content.clone(), sightings: 0 };
        let read = self.cache.reads.entry(path.into()).or_insert_with(unseen);
        self.has_news |= read.observe(&content, self.seen.insert(path.into()));
        Some(Answer::Fresh(content))
    }

    /// Stores what has been learnt. A process that may not, as in a container, does without.
    pub fn save(&mut self) {
        if std::mem::take(&mut self.has_news) {
            let _ = self.folder.save(&self.cache);
        }
    }

    /// After an error, which the cache may have caused. The next process begins afresh.
    pub fn abandon(self) {
        let _ = self.folder.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{SIGHTINGS, Unusable};

    const PROVIDER: &str = "lib/libibverbs/librxe-rdmav34.so";
    const SETTING: &str = "etc/rxe.driver";
    const ATTRIBUTE: &str = "sys/class/infiniband/rxe0/fw_ver";

    struct Machine(tempfile::TempDir);

    impl Machine {
        fn new() -> Self {
            let machine = Self(tempfile::tempdir().unwrap());
            let uverbs = "sys/class/infiniband_verbs/uverbs0";
            let boot = "proc/sys/kernel/random/boot_id";
            for file in [PROVIDER, SETTING, ATTRIBUTE, uverbs, boot, "lib/libibverbs.so.1"] {
                machine.replace(file, "old");
            }
            machine
        }

        fn path(&self, name: &str) -> PathBuf {
            self.0.path().join(name)
        }

        /// With a new inode.
        fn replace(&self, name: &str, text: &str) {
            fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
            fs::write(self.path("draft"), text).unwrap();
            fs::rename(self.path("draft"), self.path(name)).unwrap();
        }

        fn host(&self) -> Host {
            Host::under(self.0.path(), &self.path("lib/libibverbs.so.1"))
        }

        fn session(&self) -> Session {
            Session::open(Folder(self.path("cache")), self.host())
        }

        fn read(&self, session: &mut Session) -> Option<Answer> {
            session.read(self.path(ATTRIBUTE).to_str().unwrap())
        }

        /// Does what a process does.
        fn run(&self) -> Option<Answer> {
            let mut session = self.session();
            let loaded = vec![self.path(PROVIDER); self.host().devices.len()];
            session.learn_providers(&loaded, &[self.path(SETTING)]);
            let answer = self.read(&mut session);
            session.save();
            answer
        }

        fn learn(&self, text: &str) {
            for _ in 0..SIGHTINGS {
                assert_eq!(self.run(), Some(Answer::Fresh(Some(text.into()))));
            }
            assert_eq!(self.run(), Some(Answer::Cached(Some(text.into()))));
            assert_eq!(self.session().providers(), [self.path(PROVIDER)]);
        }
    }

    #[test]
    fn each_change_drops_the_cache_and_later_processes_rebuild_it() {
        for (file, what) in [
            ("proc/sys/kernel/random/boot_id", "the running kernel"),
            ("sys/class/infiniband_verbs/uverbs0", "a device or its driver"),
            ("sys/class/infiniband/rxe1/fw_ver", "a device or its driver"),
            ("lib/libibverbs.so.1", "libibverbs"),
            (PROVIDER, "a provider"),
            (SETTING, "a provider"),
        ] {
            let machine = Machine::new();
            machine.learn("old");
            machine.replace(ATTRIBUTE, "new");
            machine.replace(file, "changed");
            let stored = Folder(machine.path("cache")).load().unwrap();
            assert_eq!(stored.check(&machine.host()), Err(Unusable::Stale(what)));
            assert!(machine.session().providers().is_empty());
            machine.learn("new");
        }
    }

    #[test]
    fn a_process_that_outlives_its_device_forgets_it() {
        let machine = Machine::new();
        machine.learn("old");
        let mut session = machine.session();
        machine.replace(ATTRIBUTE, "new");
        machine.replace("sys/class/infiniband_verbs/uverbs0", "new");
        session.review(machine.host());
        assert_eq!(machine.read(&mut session), Some(Answer::Fresh(Some("new".into()))));
    }

    #[test]
    fn a_file_that_varies_is_left_to_its_reader() {
        let machine = Machine::new();
        machine.run();
        machine.replace(ATTRIBUTE, "new");
        assert_eq!(machine.run(), Some(Answer::Fresh(Some("new".into()))));
        assert_eq!(machine.run(), None);
    }

    #[test]
    fn providers_are_learnt_for_all_devices_or_none() {
        let machine = Machine::new();
        machine.replace("sys/class/infiniband/mlx5_0/fw_ver", "old");
        let (ours, settings) = (machine.path(PROVIDER), [machine.path(SETTING)]);
        for loaded in [vec![ours.clone()], vec![ours, "/opt/libmlx5.so.1".into()]] {
            let mut session = machine.session();
            session.learn_providers(&loaded, &settings);
            assert!(session.providers().is_empty());
        }
    }
}
