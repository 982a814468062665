//! What a container is made from, and the commands that start and enter one.
//!
//! The root is a [`View`] of this machine or an unpacked image, with a `/proc`, `/dev` and `/tmp`
//! of the container's own. The network is this machine's: agents listen in its abstract namespace,
//! and RDMA devices belong to it.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{getegid, geteuid};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Runtime;
use crate::runtime::{delete, share};
use crate::view::{Mount, PRIVATE_FOLDER, SCRATCH, View};

/// What a container has of its own, in place of an image's.
const PRIVATE: [&str; 3] = ["dev", "proc", "tmp"];
/// The subcommand with which the caller's executable becomes the entrypoint.
const ENTRYPOINT: &str = "entrypoint";
/// Where it is in a container whose root is an image.
const ENTRYPOINTS_FOLDER: &str = "/dev/entrypoint";

/// Any number of containers can run from one bundle.
#[derive(Serialize, Deserialize)]
pub struct Bundle {
    name: String,
    folder: PathBuf,
    runtime: PathBuf,
    state: PathBuf,
    /// The entrypoint's command line.
    entrypoint: Vec<String>,
    must_chroot: bool,
    control_group: Option<PathBuf>,
}

/// The id of one.
#[derive(Serialize, Deserialize)]
pub struct Container(String);

fn bind(source: &Path, destination: &Path, options: &[&str]) -> Value {
    let options = [&["rbind"], options].concat();
    let [source, destination] = [source, destination].map(Path::to_string_lossy);
    json!({ "destination": destination, "type": "bind", "source": source, "options": options })
}

fn fresh(destination: &str, kind: &str, options: &[&str]) -> Value {
    let options = [&["nosuid"], options].concat();
    json!({ "destination": destination, "type": kind, "source": kind, "options": options })
}

/// Gives `root` its top-level links, and returns the mounts that complete it.
fn mounts(root: &Path, view: &View, entrypoint: &Path) -> Result<Vec<Value>> {
    let mut mounts = vec![
        fresh("/proc", "proc", &["nodev", "noexec"]),
        fresh("/dev", "tmpfs", &["mode=755"]),
        fresh("/dev/pts", "devpts", &["noexec", "newinstance", "ptmxmode=0666"]),
    ];
    let is_replaced = |at: &&str| view.image.is_none() || *at != PRIVATE_FOLDER;
    let scratch = SCRATCH.into_iter().filter(is_replaced);
    mounts.extend(scratch.map(|at| fresh(at, "tmpfs", &["nodev", "mode=1777"])));
    let mut view = view.clone();
    match &view.image {
        None => view.needed.push(entrypoint.into()),
        Some(image) => {
            for entry in fs::read_dir(image)? {
                let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
                if PRIVATE.iter().any(|private| name == *private) {
                    continue;
                } else if path.is_symlink() {
                    symlink(path.read_link()?, root.join(name))?;
                } else {
                    mounts.push(bind(&path, &Path::new("/").join(name), &["rro"]));
                }
            }
        }
    }
    for (at, mount) in view.mounts().0 {
        match mount {
            Mount::Link(target) => symlink(target, root.join(at.strip_prefix("/")?))?,
            Mount::ReadOnly(source) => mounts.push(bind(&source, &at, &["rro"])),
            Mount::Writable(source) => mounts.push(bind(&source, &at, &[])),
            Mount::Empty => mounts.push(fresh(&at.to_string_lossy(), "tmpfs", &["nodev", "ro"])),
        }
    }
    Ok(mounts)
}

/// An image may have another C library or none, so the entrypoint brings its loader and all that
/// this process has loaded. Returns its command line.
fn bring_entrypoint(entrypoint: &Path, mounts: &mut Vec<Value>) -> Result<Vec<String>> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let mut words = vec![format!("{ENTRYPOINTS_FOLDER}/entrypoint")];
    mounts.push(bind(entrypoint, words[0].as_ref(), &["rro"]));
    for file in BTreeSet::from_iter(files) {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let Some((stem, version)) = name.split_once(".so.") else { continue };
        let major = version.split('.').next().unwrap_or_default();
        let inside = format!("{ENTRYPOINTS_FOLDER}/{stem}.so.{major}");
        mounts.push(bind(file, inside.as_ref(), &["rro"]));
        if stem.starts_with("ld-") {
            words.splice(..0, [inside, "--library-path".into(), ENTRYPOINTS_FOLDER.into()]);
        }
    }
    Ok(words)
}

fn allow_device(path: &Path) -> Option<Value> {
    let device = path.metadata().ok().filter(|it| it.file_type().is_char_device())?.rdev();
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    Some(json!({ "allow": true, "type": "c", "major": major, "minor": minor, "access": "rw" }))
}

fn linux(view: &View) -> Value {
    let mut namespaces = vec!["ipc", "mount", "pid", "uts"];
    let mut linux = json!({
        "maskedPaths": ["/proc/kcore", "/proc/keys", "/sys/firmware"],
        "readonlyPaths": ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"],
    });
    if geteuid().is_root() {
        let mut devices = vec![json!({ "allow": false, "access": "rwm" })];
        devices.extend(view.devices.iter().filter_map(|it| allow_device(it)));
        linux["resources"] = json!({ "devices": devices });
    } else {
        namespaces.push("user");
        let map = |id: u32| json!([{ "containerID": 0, "hostID": id, "size": 1 }]);
        (linux["uidMappings"], linux["gidMappings"]) =
            (map(geteuid().as_raw()), map(getegid().as_raw()));
    }
    linux["namespaces"] = namespaces.iter().map(|kind| json!({ "type": kind })).collect();
    linux
}

/// An initramfs cannot be pivoted away from.
fn is_root_an_initramfs() -> bool {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let mut kinds = mounts.lines().filter_map(|line| line.split_once(' ')?.1.strip_prefix("/ "));
    kinds.next_back().is_some_and(|kind| kind.starts_with("rootfs "))
}

impl Bundle {
    /// `name` is the containers' host name, and must be fit for a file's.
    pub fn write(runtime: &Runtime, name: &str, view: &View) -> Result<Self> {
        let folder = runtime.folder.join("bundles").join(name);
        let executable = std::env::current_exe()?;
        // It keeps a checkout in somebody's home readable, as it does for a plain function.
        let powers = Vec::from_iter(geteuid().is_root().then_some("CAP_DAC_OVERRIDE"));
        let write = || {
            let root = folder.join("root");
            fs::create_dir_all(&root)?;
            let mut mounts = mounts(&root, view, &executable)?;
            let mut entrypoint = match view.image {
                Some(_) => bring_entrypoint(&executable, &mut mounts)?,
                None => vec![executable.to_string_lossy().into()],
            };
            entrypoint.push(ENTRYPOINT.into());
            let config = json!({
                "ociVersion": "1.0.2",
                "hostname": name,
                "root": { "path": "root", "readonly": true },
                "mounts": mounts,
                "linux": linux(view),
                "process": {
                    "args": entrypoint,
                    "cwd": "/",
                    "env": ["HOME=/"],
                    "user": { "uid": 0, "gid": 0 },
                    "noNewPrivileges": true,
                    "capabilities": { "bounding": powers, "effective": powers, "permitted": powers },
                },
            });
            fs::write(folder.join("config.json"), config.to_string())?;
            anyhow::Ok(entrypoint)
        };
        let entrypoint =
            write().with_context(|| format!("cannot write a bundle in {}", folder.display()))?;
        Ok(Self {
            name: name.into(),
            runtime: runtime.program.clone(),
            state: runtime.state(),
            must_chroot: is_root_an_initramfs(),
            control_group: None,
            folder,
            entrypoint,
        })
    }

    /// Its containers are to be in the control group whose list of processes is `members`.
    pub fn within(self, members: Option<PathBuf>) -> Self {
        Self { control_group: members, ..self }
    }

    /// The runtime relays its standard input through a pipe, so the shell moves the task socket
    /// from there to descriptor 3, which is passed on as it is.
    fn command(&self, verb: &str) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", r#"echo 0 >"$0" && exec "$@" 3<&0 </dev/null"#]);
        command
            .arg(self.control_group.as_deref().unwrap_or("/dev/null".as_ref()))
            .arg(&self.runtime);
        command.arg("--root").arg(&self.state).args([verb, "--preserve-fds", "1"]);
        // Either would have the runtime take part in systemd's protocols.
        command.env_remove("NOTIFY_SOCKET").env_remove("LISTEN_FDS");
        // A signal that is meant for the caller must not end it before it has cleared up.
        command.process_group(0);
        // It prints nothing there, so that descriptor can hold the lock for as long as it runs.
        command.stdout(share(&self.state).map_or_else(|_| Stdio::null(), Stdio::from));
        command
    }

    /// The command that makes a new container, for [`TaskSocket::tie`](crate::Task socket::tie).
    pub fn run(&self) -> (Command, Container) {
        let id = format!("offpath-{}-{}", self.name, hex::encode(offpath_os::random::<6>()));
        let mut command = self.command("run");
        command.args(self.must_chroot.then_some("--no-pivot"));
        command.arg("--bundle").arg(&self.folder).arg(&id);
        (command, Container(id))
    }

    /// Removes what is left of a container whose runtime was killed.
    pub fn delete(&self, container: &Container) {
        let _ = delete(&self.runtime, &self.state, container.0.as_ref());
    }

    /// The command that adds a process to a container whose entrypoint has started.
    pub fn exec(&self, container: &Container) -> Command {
        let mut command = self.command("exec");
        command.arg(&container.0).args(&self.entrypoint);
        command
    }
}
