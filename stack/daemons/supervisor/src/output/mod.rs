//! All that an app prints passes through here, so that an output which blocks holds nobody up.
//!
//! Each function has pipes of its own, and its lines get their time and its name. The supervisor's
//! own standard streams become pipes too, which the daemons inherit.

mod history;
mod relay;
mod sink;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

pub(crate) use history::History;
use relay::{Relay, Source};
use rustix::fs::fstat;
use rustix::stdio::{dup2_stderr, dup2_stdout};
use signal_hook::consts::SIGXFSZ;
use sink::Sink;

/// Standard output, and standard error.
pub(crate) type Streams = [OwnedFd; 2];

/// When it is dropped it writes what is left, unless that is blocked, and gives the streams back.
pub(crate) struct Output {
    real: Streams,
    sinks: [Arc<Sink>; 2],
    /// Those that are not read yet.
    sources: Vec<Source>,
    relays: Vec<Relay>,
    pub history: History,
}

fn become_standard(streams: &Streams) -> io::Result<()> {
    dup2_stdout(&streams[0])?;
    Ok(dup2_stderr(&streams[1])?)
}

impl Output {
    pub fn capture() -> io::Result<Self> {
        // A file that reaches `ulimit -f` then fails the write, as a full disk does.
        signal_hook::flag::register(SIGXFSZ, Arc::default())?;
        let real = [
            io::stdout().as_fd().try_clone_to_owned()?,
            io::stderr().as_fd().try_clone_to_owned()?,
        ];
        let identity = |fd| fstat(fd).map(|it| (it.st_dev, it.st_ino));
        let first = Sink::start(real[0].try_clone()?)?;
        let is_one = identity(&real[0])? == identity(&real[1])?;
        let second = if is_one { first.clone() } else { Sink::start(real[1].try_clone()?)? };
        let mut output = Self {
            real,
            sinks: [first, second],
            sources: Vec::new(),
            relays: Vec::new(),
            history: History::default(),
        };
        let own = output.open(None)?;
        output.relay()?;
        become_standard(&own).map(|()| output)
    }

    /// Streams whose lines are marked as those of `function`.
    pub fn open(&mut self, function: Option<&str>) -> io::Result<Streams> {
        let (source, output) = Source::open(function, &self.sinks[0], &self.history)?;
        self.sources.push(source);
        // One pipe keeps the order between the two.
        if Arc::ptr_eq(&self.sinks[0], &self.sinks[1]) {
            return Ok([output.try_clone()?.into(), output.into()]);
        }
        let (source, errors) = Source::open(function, &self.sinks[1], &self.history)?;
        self.sources.push(source);
        Ok([output.into(), errors.into()])
    }

    /// Starts to read the streams that have been opened since the last time.
    pub fn relay(&mut self) -> io::Result<()> {
        self.relays.push(Relay::start(std::mem::take(&mut self.sources))?);
        Ok(())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        let _ = become_standard(&self.real);
        self.relays.clear();
        self.sinks.iter().for_each(|sink| sink.flush());
    }
}
