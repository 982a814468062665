//! How a channel gets from the daemon that makes it to the process that asked for it.

use std::io;
use std::os::fd::AsFd;

use offpath_control::attach::{Answer, Credential, Introduction, unless_refused};
use offpath_os::poll::{self, Event, Interest, Poller, Watched};
use offpath_os::socket::{Connection, Received};

use crate::{Channel, ChannelKind, End, comch};

/// A request for a channel, from a loop that must not block.
pub struct Dial {
    connection: Watched<Connection>,
    introduction: Introduction,
}

impl Dial {
    /// Events for `token` must then be passed to [`notify`](Self::notify).
    pub fn start(
        address: &str,
        credential: Credential,
        poller: &Poller,
        token: poll::Token,
    ) -> io::Result<Self> {
        let connection = poller.watch(Connection::connect(address)?, token, Interest::BothEdges)?;
        Ok(Self { introduction: Introduction::new(&connection, credential), connection })
    }

    /// The channel, once it has come. After any error but `PermissionDenied`, dial again.
    pub fn notify(&mut self, event: Event) -> io::Result<Option<End>> {
        let is_introduced = self.introduction.advance(&self.connection, false)?;
        match if is_introduced { self.connection.try_recv()? } else { None } {
            Some(answer) => expect_channel(&self.connection, answer).map(Some),
            None if event.hung_up => Err(io::ErrorKind::UnexpectedEof.into()),
            None => Ok(None),
        }
    }
}

/// Answers a caller with a new channel, and opens our end of it.
pub fn offer_channel(
    connection: &Connection,
    kind: ChannelKind,
    poller: &Poller,
    token: poll::Token,
) -> io::Result<Box<dyn Channel>> {
    if connection.is_remote() {
        let end = End::over_tcp(connection.as_fd().try_clone_to_owned()?);
        connection.try_send(&Answer::Channel(end.handle), &[])?;
        return end.open(poller, token);
    }
    let [ours, theirs] = crate::pair(kind)?;
    let channel = ours.open(poller, token)?;
    connection.try_send(&Answer::Channel(theirs.handle), &theirs.borrow_fds())?;
    Ok(channel)
}

/// Like [`offer_channel`], for an engine whose functions reach it through `server`.
pub fn offer_comch(
    connection: &Connection,
    server: &comch::Server,
    token: poll::Token,
) -> io::Result<Box<dyn Channel>> {
    let (channel, handle) = server.offer(connection.as_fd().try_clone_to_owned()?, token)?;
    connection.try_send(&Answer::Channel(handle), &[])?;
    Ok(channel)
}

/// The channel in an answer that should hold one.
pub fn expect_channel(connection: &Connection, answer: Received<Answer>) -> io::Result<End> {
    match unless_refused(answer)? {
        (Answer::Channel(handle), _) if connection.is_remote() => {
            Ok(End { handle, fds: vec![connection.as_fd().try_clone_to_owned()?] })
        }
        (Answer::Channel(handle), fds) => Ok(End { handle, fds }),
        _ => Err(io::Error::other("expected a channel")),
    }
}
