//! A runtime on each core. The thread that starts them is the first; this is its hold on the others.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::{io, thread};

use anyhow::Result;
use offpath_lambda_runtime::{Counts, Failure, Runtime, Set, Shares};
use offpath_manifest::Lambdas;
use offpath_os::clock::Nanos;
use offpath_os::pace::Wait;
use offpath_os::poll::Alarm;

use crate::ports;
use crate::serving::{Remote, Serving};

/// The token of a request that another core was given, and how that ended.
pub type Completion = (u64, Result<Vec<u8>, Failure>);

pub struct Others {
    pub remotes: Vec<Remote>,
    threads: Vec<thread::JoinHandle<()>>,
    done: mpsc::Sender<Completion>,
    pub completions: mpsc::Receiver<Completion>,
    /// Rings for each completion.
    pub alarm: Arc<Alarm>,
}

/// Opens the ports. Returns the first core's runtime, and the rest at work.
pub fn start(table: &Lambdas, sets: Vec<Set>, wait: Wait) -> Result<(Runtime, Others)> {
    let ((port, host), queues) = ports::open(table)?;
    let mut work = Shares::among(sets.len()).into_iter().zip(sets);
    let (shares, set) = work.next().expect("there is a core");
    let mut first = Runtime::new(port, host, set)?;
    if !queues.is_empty() {
        first.share_with(shares);
    }
    let ((done, completions), alarm) = (mpsc::channel(), Arc::new(Alarm::unwatched()?));
    let mut others = Others { remotes: Vec::new(), threads: Vec::new(), done, completions, alarm };
    for ((port, host), (shares, set)) in queues.into_iter().zip(work) {
        let (serving, remote) = Serving::new()?;
        let (done, alarm) = (others.done.clone(), others.alarm.clone());
        let serve = move || {
            let mut runtime = Runtime::new(port.map(|it| it as _), host.map(|it| it as _), set)?;
            runtime.share_with(shares);
            serving.run(runtime, wait, |token, outcome| {
                let _ = done.send((token, outcome.map(<[u8]>::to_vec)));
                alarm.ring();
            })
        };
        let name = format!("core {}", others.threads.len() + 1);
        others.threads.push(thread::Builder::new().name(name).spawn(move || {
            // Its share of the port would go unanswered.
            let panicked = |_| Err(io::Error::other("it panicked"));
            if let Err(error) = catch_unwind(AssertUnwindSafe(serve)).unwrap_or_else(panicked) {
                tracing::error!("a core has stopped: {error}");
                std::process::exit(1);
            }
        })?);
        remote.with(|_| ())?;
        others.remotes.push(remote);
    }
    Ok((first, others))
}

/// Only the first core can refuse a set, so that must have its own before the others.
pub fn swap(remotes: &[Remote], sets: impl Iterator<Item = Set>) -> Result<()> {
    remotes.iter().zip(sets).try_for_each(|(core, set)| Ok(core.with(|it| it.swap(set))??))
}

pub fn add_counts(remotes: &[Remote], mut counts: Counts) -> Counts {
    remotes
        .iter()
        .filter_map(|core| core.with(|it| it.counts()).ok())
        .for_each(|it| counts.add(it));
    counts
}

impl Others {
    /// Drops `probe` once every core has seen it, so never if one of them hangs.
    pub fn pass_round(&self, probe: Arc<dyn Send + Sync>) {
        for core in &self.remotes {
            let probe = probe.clone();
            core.tell(move |_| drop(probe));
        }
    }

    /// As [`Runtime::submit`], but a refusal comes as a completion too.
    pub fn submit(
        &self,
        core: usize,
        id: u32,
        payload: &[u8],
        is_http: bool,
        deadline: Nanos,
        token: u64,
    ) {
        let (payload, done, alarm) = (payload.to_vec(), self.done.clone(), self.alarm.clone());
        self.remotes[core].tell(move |runtime| {
            if let Err(failure) = runtime.submit(id, &payload, is_http, deadline, token) {
                let _ = done.send((token, Err(failure)));
                alarm.ring();
            }
        });
    }
}

/// So that DPDK gives back what it holds.
impl Drop for Others {
    fn drop(&mut self) {
        self.remotes.iter().for_each(Remote::stop);
        self.threads.drain(..).for_each(|it| _ = it.join());
    }
}
