//! A thread that reads pipes, and passes whole lines on.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use offpath_os::poll::{Events, Interest, Poller, Token};

use super::History;
use super::sink::Sink;

const READ_SIZE: usize = 64 << 10;
/// A line is passed on unfinished once it has this length or age.
const LONGEST_LINE: usize = 1 << 20;
const OLDEST_LINE: Duration = Duration::from_secs(1);
const STOP: Token = Token::new(1, 0);

pub(super) struct Source {
    pipe: PipeReader,
    /// `None` for Offpath's own lines, which stay as they are and never wait.
    function: Option<String>,
    sink: Arc<Sink>,
    history: History,
    /// The start of a line, and when that came.
    partial: Vec<u8>,
    since: Instant,
}

impl Source {
    pub fn open(
        function: Option<&str>,
        sink: &Arc<Sink>,
        history: &History,
    ) -> io::Result<(Self, PipeWriter)> {
        let (pipe, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&pipe, true)?;
        let (function, sink) = (function.map(Into::into), sink.clone());
        Ok((
            Self {
                pipe,
                function,
                sink,
                history: history.clone(),
                partial: Vec::new(),
                since: Instant::now(),
            },
            writer,
        ))
    }

    /// Returns whether there may be more.
    fn read(&mut self, scratch: &mut [u8]) -> io::Result<bool> {
        let count = self.pipe.read(scratch)?;
        let end = scratch[..count].iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        if end > 0 {
            self.partial.extend(&scratch[..end]);
            self.pass_on();
        }
        if self.partial.is_empty() {
            self.since = Instant::now();
        }
        self.partial.extend(&scratch[end..count]);
        if self.partial.len() >= LONGEST_LINE {
            self.pass_on();
        }
        Ok(count > 0)
    }

    fn due(&self) -> Option<Instant> {
        (!self.partial.is_empty()).then(|| self.since + OLDEST_LINE)
    }

    fn pass_on(&mut self) {
        let text = std::mem::take(&mut self.partial);
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let label = self.function.as_ref().map(|it| format!("{time} {it}: ")).unwrap_or_default();
        let mut lines = Vec::new();
        for line in text.split_inclusive(|byte| *byte == b'\n') {
            lines.extend(
                [label.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat(),
            );
        }
        self.history.add(self.function.as_deref(), &lines);
        self.sink.push(&lines, self.function.is_some());
    }
}

/// Passes on what is left when it is dropped.
pub(super) struct Relay {
    stop: Option<PipeWriter>,
    thread: Option<JoinHandle<()>>,
}

impl Relay {
    pub fn start(mut sources: Vec<Source>) -> io::Result<Self> {
        let (poller, (stopped, stop)) = (Poller::new()?, io::pipe()?);
        poller.add(&stopped, STOP, Interest::Input)?;
        for (index, source) in sources.iter().enumerate() {
            poller.add(&source.pipe, Token::new(0, index), Interest::Input)?;
        }
        let thread = thread::Builder::new().spawn(move || {
            let mut scratch = vec![0; READ_SIZE];
            relay(&mut sources, &poller, &mut scratch);
            for source in &mut sources {
                // Bounded, in case somebody who has the pipe is still writing.
                let _ = (0..16).all(|_| source.read(&mut scratch).unwrap_or(false));
                source.pass_on();
            }
            drop(stopped);
        })?;
        Ok(Self { stop: Some(stop), thread: Some(thread) })
    }
}

fn relay(sources: &mut [Source], poller: &Poller, scratch: &mut [u8]) {
    let (mut events, mut next_due) = (Events::default(), None::<Instant>);
    loop {
        let timeout = next_due.map(|due| due.saturating_duration_since(Instant::now()));
        let _ = poller.wait(&mut events, timeout);
        while let Some(event) = events.pop() {
            if event.token == STOP {
                return;
            }
            let source = &mut sources[event.token.index as usize];
            if let Ok(false) = source.read(scratch) {
                poller.remove(&source.pipe);
            }
            next_due = next_due.into_iter().chain(source.due()).min();
        }
        let is_due = |due: Option<Instant>| due.is_some_and(|due| due <= Instant::now());
        if is_due(next_due) {
            sources.iter_mut().filter(|it| is_due(it.due())).for_each(Source::pass_on);
            next_due = sources.iter().filter_map(Source::due).min();
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
