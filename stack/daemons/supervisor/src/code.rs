//! Whether a function's code has changed since it was started.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use offpath_manifest::{Function, find_program};
use rustix::time::{ClockId, clock_gettime};

/// Other files in a function's directory may be data that it writes itself.
const SOURCES: [&str; 16] = [
    "cjs", "class", "html", "j2", "jar", "jinja", "js", "lua", "mjs", "php", "pl", "py", "rb",
    "sh", "so", "ts",
];
const PASSED_OVER: [&str; 4] = ["__pycache__", "node_modules", "runs", "target"];
const MOST_ENTRIES: usize = 100_000;

/// On the clock by which the kernel dates files.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileTime(i64, i64);

impl FileTime {
    pub fn now() -> Self {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self(now.tv_sec, now.tv_nsec)
    }

    /// Unlike the time of modification, this one cannot be set back, as `tar` and `cp -p` do.
    fn of(file: &Path) -> Option<Self> {
        let times = [file.symlink_metadata(), file.metadata()].into_iter().flatten();
        times.map(|it| Self(it.ctime(), it.ctime_nsec())).max()
    }
}

fn is_source(file: &Path) -> bool {
    file.extension().and_then(OsStr::to_str).is_some_and(|it| SOURCES.contains(&it))
}

fn sources_in(spec: &Function) -> Vec<PathBuf> {
    let (mut folders, mut found, mut seen) =
        (std::collections::VecDeque::from([spec.directory.clone()]), Vec::new(), 0);
    while let Some(folder) = folders.pop_front().filter(|_| seen < MOST_ENTRIES) {
        let is_other = folder != spec.directory
            && (spec.volumes.contains(&folder)
                || ["pyvenv.cfg", "conda-meta", "manifest.json"]
                    .iter()
                    .any(|it| folder.join(it).exists()));
        for entry in folder.read_dir().into_iter().filter(|_| !is_other).flatten().flatten() {
            let (name, path) = (entry.file_name(), entry.path());
            seen += 1;
            if name.as_encoded_bytes().starts_with(b".") || PASSED_OVER.iter().any(|it| name == *it)
            {
                continue;
            }
            match entry.file_type().is_ok_and(|it| it.is_dir()) {
                true => folders.push_back(path),
                false => found.extend(is_source(&path).then_some(path)),
            }
        }
    }
    found
}

/// Its program, and unless that is a compiled one of its own, the source files in its directory.
pub(crate) fn changed_since(spec: &Function, then: FileTime) -> Vec<PathBuf> {
    let (first, scripts) =
        (&spec.command[0], spec.command.iter().map(|it| spec.directory.join(it)));
    let mut files = Vec::from_iter(scripts.filter(|it| is_source(it)));
    let is_own = first.starts_with("offpath-") || (first.contains('/') && !first.starts_with('/'));
    if !is_own || !files.is_empty() || spec.command.iter().any(|it| it == "-m") {
        files.extend(sources_in(spec));
    }
    files.extend(find_program(spec));
    files.retain(|file| FileTime::of(file) > Some(then));
    files
}

/// Python trusts its bytecode if the source has the same size and was written in the same second.
pub(crate) fn forget_bytecode(source: &Path) {
    let (Some(stem), true) = (source.file_stem(), source.extension().is_some_and(|it| it == "py"))
    else {
        return;
    };
    let start = [stem.as_encoded_bytes(), b"."].concat();
    for entry in source.with_file_name("__pycache__").read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name();
        if name.as_encoded_bytes().starts_with(&start) && name.as_encoded_bytes().ends_with(b".pyc")
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}
