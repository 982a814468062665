//! The loop of the thread that owns a runtime, and the way in for other threads.

use std::io;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use offpath_lambda_runtime::{Failure, Runtime};
use offpath_os::clock;
use offpath_os::pace::{Pace, Pacer, Wait};
use offpath_os::poll::{Alarm, Events, Interest, Poller, Token};

enum Task {
    Visit(Box<dyn FnOnce(&mut Runtime) + Send>),
    Stop,
}

#[derive(Clone)]
pub struct Remote {
    tasks: mpsc::Sender<Task>,
    alarm: Arc<Alarm>,
}

impl Remote {
    fn task(&self, task: Task) {
        let _ = self.tasks.send(task);
        self.alarm.ring();
    }

    /// Has `visit` run between two requests.
    pub fn tell(&self, visit: impl FnOnce(&mut Runtime) + Send + 'static) {
        self.task(Task::Visit(Box::new(visit)));
    }

    /// Likewise, and waits for that.
    pub fn with<T: Send + 'static>(
        &self,
        visit: impl FnOnce(&mut Runtime) -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, result) = mpsc::channel();
        self.tell(move |runtime| _ = sender.send(visit(runtime)));
        result.recv().ok().context("the runtime is stopping")
    }

    pub fn stop(&self) {
        self.task(Task::Stop);
    }
}

pub struct Serving {
    poller: Poller,
    tasks: mpsc::Receiver<Task>,
}

impl Serving {
    pub fn new() -> io::Result<(Self, Remote)> {
        let (poller, (sender, tasks)) = (Poller::new()?, mpsc::channel());
        let alarm = Arc::new(Alarm::new(&poller, Token::new(0, 0))?);
        Ok((Self { poller, tasks }, Remote { tasks: sender, alarm }))
    }

    /// Until [`Remote::stop`]. `complete` gets what other threads have submitted.
    pub fn run(
        self,
        mut runtime: Runtime,
        wait: Wait,
        mut complete: impl FnMut(u64, Result<&[u8], Failure>),
    ) -> io::Result<()> {
        self.poller.add(&runtime, Token::new(0, 1), Interest::Input)?;
        let (mut pacer, mut events) = (Pacer::new(wait, false), Events::default());
        loop {
            for task in self.tasks.try_iter() {
                match task {
                    Task::Visit(visit) => visit(&mut runtime),
                    Task::Stop => return Ok(()),
                }
            }
            let now = clock::now();
            let pace = pacer.next(now, runtime.step(now));
            runtime.completions(&mut complete);
            if pace == Pace::Sleep {
                match runtime.next_due() {
                    // A port that has to be polled, whose peer may be waiting for this core.
                    0 => std::thread::yield_now(),
                    due => self.poller.wait(&mut events, clock::until(due, clock::now()))?,
                }
            }
        }
    }
}
