//! Keeps single files from a function that can otherwise reach their folders.
//!
//! Landlock can only allow, so this allows all that lies beside the files and beside their
//! ancestors. A file that takes the place of one later, as editors and renewals have it, is
//! therefore closed too.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use landlock::{
    ABI, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
};

/// They can be neither read nor changed.
pub(super) fn bar(files: &[PathBuf]) -> Result<()> {
    withhold(files, AccessFs::from_write(ABI::V3) | AccessFs::ReadFile)
}

/// They cannot be written, truncated, replaced, renamed or removed.
pub(super) fn seal(files: &[PathBuf]) -> Result<()> {
    withhold(files, AccessFs::from_write(ABI::V3))
}

fn withhold(files: &[PathBuf], rights: BitFlags<AccessFs>) -> Result<()> {
    // One that has no name is reached through /proc, which is closed already. A link on the way to
    // one must stay as it is, too.
    let files = files.iter().filter(|file| file.canonicalize().is_ok());
    let real = Vec::from_iter(files.flat_map(|file| file.ancestors()).flat_map(Path::canonicalize));
    let closed: BTreeSet<&Path> = real.iter().flat_map(|path| path.ancestors()).collect();
    if closed.is_empty() {
        return Ok(());
    }
    let mut rules = Ruleset::default().handle_access(rights)?.create()?;
    for entry in closed.iter().flat_map(|folder| folder.read_dir()).flatten().flatten() {
        let path = entry.path();
        if !closed.contains(&*path)
            && !path.is_symlink()
            && let Ok(fd) = PathFd::new(&path)
        {
            let access = if path.is_dir() { rights } else { rights & AccessFs::from_file(ABI::V3) };
            rules = rules.add_rule(PathBeneath::new(fd, access))?;
        }
    }
    rules.restrict_self()?;
    Ok(())
}
