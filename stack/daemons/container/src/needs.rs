//! The files that a program needs in order to run: its interpreter's environment, and its script.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Variables that list what a program loads.
const SEARCH_PATHS: [&str; 7] = [
    "CLASSPATH",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "NODE_PATH",
    "PYTHONHOME",
    "PYTHONPATH",
    "OFFPATH_BIN_DIR",
];
/// What the programs in a `bin` load from beside it.
const BESIDE_BIN: [&str; 3] = ["lib", "lib64", "libexec"];
/// The same in a virtual or conda environment, all of which is software.
const IN_ENVIRONMENT: [&str; 5] = ["conda-meta", "etc", "pyvenv.cfg", "share", "ssl"];
const MAX_LINKS: usize = 40;

fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The sources of the Python packages that are installed under `prefix` as editable. A `.pth` file
/// has one a line, and setuptools' finder has them as quoted strings.
fn editable_packages(prefix: &Path) -> Vec<PathBuf> {
    let is_named = |path: &PathBuf, start| {
        path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(start))
    };
    let pythons = entries(prefix.join("lib")).filter(|it| is_named(it, b"python".as_slice()));
    let files = pythons.flat_map(|it| entries(it.join("site-packages")));
    let lists = files.filter(|it| {
        is_named(it, b"__editable__".as_slice()) || it.extension().is_some_and(|it| it == "pth")
    });
    let paths = |text: String| {
        let words = text.split(['\n', '\'']).filter(|it| it.len() > 1 && it.starts_with('/'));
        Vec::from_iter(words.map(PathBuf::from))
    };
    lists.flat_map(fs::read_to_string).flat_map(paths).collect()
}

/// A folder of programs, and what they load.
fn installation(folder: &Path) -> Vec<PathBuf> {
    let mut paths = vec![folder.to_owned()];
    let Some(prefix) = folder.parent() else { return paths };
    if folder.ends_with("shims") {
        paths.push(prefix.into());
    } else if folder.ends_with("bin") {
        paths.extend(BESIDE_BIN.map(|name| prefix.join(name)));
        if ["conda-meta", "pyvenv.cfg"].iter().any(|name| prefix.join(name).exists()) {
            paths.extend(IN_ENVIRONMENT.map(|name| prefix.join(name)));
        }
        paths.extend(editable_packages(prefix));
    }
    paths
}

/// `program`, and each file that it is a link to in turn.
fn links(program: PathBuf) -> impl Iterator<Item = PathBuf> {
    let next = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(program), next).take(MAX_LINKS)
}

/// For `words`, run in `directory`. `variable` looks into their environment.
pub fn of(
    words: &[impl AsRef<Path>],
    directory: &Path,
    variable: impl Fn(&str) -> Option<OsString>,
) -> Vec<PathBuf> {
    let list = |name| {
        let list = variable(name).unwrap_or_default();
        Vec::from_iter(env::split_paths(&list).map(|path| directory.join(path)))
    };
    let mut needed = vec![directory.to_owned()];
    needed.extend(SEARCH_PATHS.into_iter().flat_map(list));
    needed.extend(words.iter().map(|word| directory.join(word)).filter(|it| it.is_file()));

    // A script may name its interpreter only in its first line.
    let names = words.iter().take(1).map(AsRef::as_ref).chain(["python3".as_ref()]);
    let mut folders = list("PATH");
    let find = |name| {
        [directory.to_owned()]
            .iter()
            .chain(&folders)
            .map(|it| it.join(name))
            .find(|it| it.is_file())
    };
    let programs = Vec::from_iter(names.filter_map(find).flat_map(links));
    folders.extend(
        programs
            .iter()
            .filter_map(|it| it.parent())
            .filter(|it| it.ends_with("bin"))
            .map(Into::into),
    );
    // Where `pip install --user` puts packages, whether or not it is on PATH.
    let user_base = variable("PYTHONUSERBASE").map(PathBuf::from);
    let user_base = user_base.or_else(|| Some(Path::new(&variable("HOME")?).join(".local")));
    folders.extend(user_base.map(|it| it.join("bin")));
    needed.extend(folders.iter().flat_map(|it| installation(it)).chain(programs));
    needed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_virtual_environment_brings_its_interpreter_and_editable_packages_but_not_its_project() {
        let top = tempfile::tempdir().unwrap();
        let at = |name: &str| top.path().join(name);
        for folder in ["project/bin", "project/lib/python3.11/site-packages", "python/bin"] {
            fs::create_dir_all(at(folder)).unwrap();
        }
        let editable = format!("import site\n{}\n", at("source").display());
        fs::write(at("project/lib/python3.11/site-packages/own.pth"), editable).unwrap();
        fs::write(at("project/pyvenv.cfg"), "").unwrap();
        fs::write(at("python/bin/python3.11"), "").unwrap();
        std::os::unix::fs::symlink(at("python/bin/python3.11"), at("project/bin/python3")).unwrap();

        let variable = |name: &str| (name == "PATH").then(|| at("project/bin").into());
        let needed = of(&["python3", top.path().to_str().unwrap()], &at("app"), variable);
        for name in ["app", "project/lib", "project/pyvenv.cfg", "python/lib", "source"] {
            assert!(needed.contains(&at(name)), "{name}");
        }
        assert!(!needed.contains(&at("project")) && !needed.contains(&at("")));
    }
}
