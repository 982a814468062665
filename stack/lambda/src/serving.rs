//! The loop of the thread that owns a runtime, and the way in for other threads.

use std::io;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use offpath_lambda_runtime::Runtime;
use offpath_os::clock;
use offpath_os::pace::{Pace, Pacer, Wait};
use offpath_os::poll::{Alarm, Events, Interest, Poller, Token};

enum Order {
    Visit(Box<dyn FnOnce(&mut Runtime) + Send>),
    Stop,
}

#[derive(Clone)]
pub struct Remote {
    orders: mpsc::Sender<Order>,
    alarm: Arc<Alarm>,
}

impl Remote {
    fn order(&self, order: Order) {
        let _ = self.orders.send(order);
        self.alarm.ring();
    }

    /// Has `visit` run between two requests, and waits for that.
    pub fn with<T: Send + 'static>(
        &self,
        visit: impl FnOnce(&mut Runtime) -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, result) = mpsc::channel();
        self.order(Order::Visit(Box::new(move |runtime| _ = sender.send(visit(runtime)))));
        result.recv().ok().context("the runtime is stopping")
    }

    pub fn stop(&self) {
        self.order(Order::Stop);
    }
}

pub struct Serving {
    poller: Poller,
    orders: mpsc::Receiver<Order>,
}

impl Serving {
    pub fn new() -> io::Result<(Self, Remote)> {
        let (poller, (sender, orders)) = (Poller::new()?, mpsc::channel());
        let alarm = Arc::new(Alarm::new(&poller, Token::new(0, 0))?);
        Ok((Self { poller, orders }, Remote { orders: sender, alarm }))
    }

    /// Until [`Remote::stop`].
    pub fn run(self, mut runtime: Runtime, wait: Wait) -> io::Result<()> {
        self.poller.add(&runtime, Token::new(0, 1), Interest::Input)?;
        let (mut pacer, mut events) = (Pacer::new(wait, false), Events::default());
        loop {
            let now = clock::now();
            let pace = pacer.next(now, runtime.step(now));
            if pace == Pace::Continue {
                continue;
            }
            for order in self.orders.try_iter() {
                match order {
                    Order::Visit(visit) => visit(&mut runtime),
                    Order::Stop => return Ok(()),
                }
            }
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
