//! A network namespace: working inside it, and running `ip` and `nft` there.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};
use offpath_os::bpf::namespace_cookie;
use rustix::fs::OFlags;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub struct Namespace {
    file: File,
    pub cookie: u64,
}

/// Runs a program to its end. What it says on standard error becomes the error.
pub fn run(words: &[&str], stdin: Stdio, script: &str) -> Result<String> {
    let program = words[0];
    let package = if program == "nft" { "nftables" } else { "iproute2" };
    let mut child = Command::new(program)
        .args(&words[1..])
        .stdin(stdin)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| {
            format!("cannot run `{program}`; install {package}, and put it on PATH")
        })?;
    if let Some(mut stdin) = child.stdin.take() {
        // If it has stopped reading, its own complaint says more than a broken pipe.
        let _ = stdin.write_all(script.as_bytes());
    }
    let output = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{program}` failed: {}", complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn own_cookie() -> Result<u64> {
    Ok(namespace_cookie(UnixDatagram::unbound()?)?)
}

impl Namespace {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            // A FIFO would never open otherwise.
            let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32;
            let file = File::options().read(true).custom_flags(flags).open(path)?;
            let mut namespace = Self { file, cookie: 0 };
            namespace.cookie = namespace.enter(own_cookie)?;
            anyhow::Ok(namespace)
        };
        let namespace = open().with_context(|| {
            format!(
                "the daemon finds no network namespace at {}; give a path such as /run/netns/NAME \
                 or /proc/PID/ns/net",
                path.display()
            )
        })?;
        ensure!(
            namespace.cookie != own_cookie()?,
            "{} is the node's own network namespace; give each half one of its own",
            path.display()
        );
        Ok(namespace)
    }

    pub fn is_at(&self, path: &Path) -> bool {
        let identity = |it: fs::Metadata| (it.dev(), it.ino());
        match fs::metadata(path) {
            Ok(there) => self.file.metadata().is_ok_and(|own| identity(own) == identity(there)),
            Err(_) => false,
        }
    }

    /// Sockets, sysctls and child processes of `work` are those of this namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let visit = || {
            move_into_link_name_space(self.file.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        };
        thread::scope(|scope| {
            let visitor = thread::Builder::new().spawn_scoped(scope, visit)?;
            visitor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    pub fn run(&self, words: &[&str], script: &str) -> Result<String> {
        self.enter(|| run(words, Stdio::piped(), script))
    }

    /// Runs a program outside, for which this namespace is `/proc/self/fd/0`.
    pub fn lend(&self, words: &[&str]) -> Result<()> {
        run(words, self.file.try_clone()?.into(), "").map(drop)
    }

    /// `name` is a path below `/proc/sys/net`. `None` if the kernel has no such setting.
    pub fn sysctl(&self, name: &str) -> Option<String> {
        let text = self.enter(|| Ok(fs::read_to_string(format!("/proc/sys/net/{name}"))?));
        text.ok().map(|text| text.trim().into())
    }

    pub fn set_sysctl(&self, name: &str, value: &str) -> Result<()> {
        let path = format!("/proc/sys/net/{name}");
        self.enter(|| Ok(fs::write(&path, format!("{value}\n"))?))
            .with_context(|| format!("cannot write {path}"))
    }
}
