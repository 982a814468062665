//! Gives each connection to a listener a thread.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use offpath_os::socket::{Connection, Listener};
use rustix::event::{PollFd, PollFlags, poll};

/// Connections at once. More wait in the listener's queue.
const MAX_CONNECTIONS: usize = 128;
const PAUSE: Duration = Duration::from_millis(20);

pub fn start(listener: Listener, serve: impl Fn(Connection) + Send + Sync + 'static) {
    // Each thread holds one reference.
    let serve = Arc::new(serve);
    thread::spawn(move || {
        loop {
            let _ = poll(&mut [PollFd::new(&listener, PollFlags::IN)], None);
            let has_room = Arc::strong_count(&serve) <= MAX_CONNECTIONS;
            match has_room.then(|| listener.accept()) {
                Some(Ok(connection)) => {
                    let serve = serve.clone();
                    let _ = thread::Builder::new().spawn(move || serve(connection));
                }
                _ => thread::sleep(PAUSE),
            }
        }
    });
}
