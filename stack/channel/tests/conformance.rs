use std::time::Duration;

use offpath_channel::{Broken, Channel, ChannelKind, End};
use offpath_os::poll::{Events, Poller, Token};
use offpath_wire::Descriptor;

const KINDS: [ChannelKind; 2] = [ChannelKind::Ring, ChannelKind::Socket];

struct Sleeper {
    channel: Box<dyn Channel>,
    poller: Poller,
}

impl Sleeper {
    fn new(end: End) -> Self {
        let poller = Poller::new().unwrap();
        Self { channel: end.open(&poller, Token::new(0, 0)).unwrap(), poller }
    }

    fn sleep(&mut self) {
        if self.channel.arm() {
            let mut events = Events::default();
            self.poller.wait(&mut events, Some(Duration::from_secs(20))).unwrap();
            self.channel.notify(events.pop().expect("a wake-up was lost"));
        }
        self.channel.disarm();
    }

    fn recv(&mut self) -> Result<u32, Broken> {
        loop {
            let next = self.channel.recv()?;
            self.channel.flush();
            match next {
                Some(descriptor) => return Ok(descriptor.id),
                None => self.sleep(),
            }
        }
    }

    fn send(&mut self, ids: impl IntoIterator<Item = u32>) {
        ids.into_iter().for_each(|id| self.channel.send(Descriptor::done(id, Ok(()))));
        self.channel.flush();
        while self.channel.backlog() > 0 {
            self.sleep();
            self.channel.flush();
        }
    }
}

#[test]
fn a_burst_arrives_in_order_and_before_the_close() {
    for kind in KINDS {
        let [left, right] = kind.pair().unwrap();
        let sender = std::thread::spawn(|| Sleeper::new(left).send(0..50_000));
        let mut receiver = Sleeper::new(right);
        for id in 0..50_000 {
            assert_eq!(receiver.recv(), Ok(id));
        }
        assert_eq!(receiver.recv(), Err(Broken::Closed));
        sender.join().unwrap();
    }
}

#[test]
fn the_doorbell_outlasts_its_socket_buffer() {
    for kind in KINDS {
        let [left, right] = kind.pair().unwrap();
        let echo = std::thread::spawn(|| {
            let mut echo = Sleeper::new(right);
            while let Ok(id) = echo.recv() {
                echo.send([id]);
            }
        });
        let mut caller = Sleeper::new(left);
        for id in 0..5000 {
            caller.send([id]);
            assert_eq!(caller.recv(), Ok(id));
        }
        drop(caller);
        echo.join().unwrap();
    }
}
