//! Passes live connections between workers. A socket travels with the bytes that were read from it
//! and not yet parsed; the rest wait in the kernel, so its client notices nothing.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;

use offpath_control::assignment::{Assignment, WorkerId};
use offpath_control::blob;
use offpath_control::control_socket::{ControlSocket, InheritedFd};
use offpath_os::clock::{MILLISECOND, NEVER, Nanos};
use offpath_os::poll::{Interest, Poller, Token};
use offpath_os::socket::Connection;

use crate::clients::{Clients, Handover};
use crate::upstream::Upstream;

/// Connections taken in during one pass, so that a flood of them holds up no request.
const BATCH: usize = 64;
/// After an inbox was full, or this process had no descriptor to spare.
const RETRY: Nanos = 2 * MILLISECOND;

pub(crate) struct Exchange {
    id: WorkerId,
    inbox: Connection,
    /// The inboxes of all workers, by id.
    others: Vec<Connection>,
    assignment: Assignment,
    /// Connections that have left the table, and found no room in an inbox yet.
    leaving: VecDeque<Handover>,
    has_mail: bool,
    retry_at: Nanos,
    /// Whose turn it is to take from a retiring worker.
    turn: WorkerId,
    pub given: u64,
}

impl Exchange {
    pub fn new(
        id: WorkerId,
        assignment: Assignment,
        workers: WorkerId,
        control_socket: &mut ControlSocket,
        poller: &Poller,
    ) -> io::Result<Self> {
        let inbox = Connection::from(control_socket.take(InheritedFd::Inbox)?);
        poller.add(&inbox, Token::new(crate::INBOX, 0), Interest::InputEdge)?;
        let other = |id| control_socket.take(InheritedFd::InboxOf(id)).map(Connection::from);
        let others = (0..workers).map(other).collect::<io::Result<_>>()?;
        let (leaving, retry_at, turn, given) = Default::default();
        Ok(Self { id, inbox, others, assignment, leaving, has_mail: true, retry_at, turn, given })
    }

    pub fn is_retiring(&self) -> bool {
        self.id >= self.assignment.serving
    }

    pub fn assign(&mut self, assignment: Assignment, clients: &mut Clients<impl Upstream>) {
        clients.shed(assignment.give.iter().map(|(_, count)| *count as usize).sum());
        self.assignment = assignment;
    }

    pub fn notify(&mut self) {
        self.has_mail = true;
    }

    /// At least one if any connection is on its way to this worker or from it.
    pub fn in_transit(&self) -> usize {
        let unread = rustix::io::ioctl_fionread(&self.inbox);
        self.leaving.len() + usize::from(unread != Ok(0))
    }

    /// When [`maintain`](Self::maintain) next has something to do.
    pub fn next_chore(&self) -> Nanos {
        if self.has_mail || !self.leaving.is_empty() { self.retry_at } else { NEVER }
    }

    #[inline]
    pub fn maintain(&mut self, now: Nanos, clients: &mut Clients<impl Upstream>) {
        if !clients.departures().is_empty() {
            self.leaving.extend(clients.departures().drain(..));
        }
        if now >= self.next_chore() {
            if self.has_mail && self.take_in(clients).is_err() {
                self.retry_at = now + RETRY;
            }
            self.leaving.extend(clients.departures().drain(..));
            if self.give_out(clients).is_err() {
                self.retry_at = now + RETRY;
            }
        }
    }

    fn take_in(&mut self, clients: &mut Clients<impl Upstream>) -> io::Result<()> {
        for _ in 0..BATCH {
            // The kernel would close a socket for which this process has no descriptor.
            let spare = || self.inbox.as_fd().try_clone_to_owned();
            drop((spare()?, spare()?));
            let Some(((), mut fds)) = self.inbox.try_recv()? else {
                self.has_mail = false;
                break;
            };
            let input = if fds.len() > 1 { blob::open(fds.split_off(1))? } else { Vec::new() };
            if let Some(socket) = fds.pop() {
                clients.adopt(Handover { socket, input });
            }
        }
        Ok(())
    }

    fn give_out(&mut self, clients: &mut Clients<impl Upstream>) -> io::Result<()> {
        while let Some(connection) = self.leaving.pop_front() {
            let Some(taker) = self.next_taker() else {
                clients.adopt(connection);
                continue;
            };
            if let Err(error) = self.send(&connection, taker) {
                self.leaving.push_front(connection);
                // A worker that is staying can serve them itself meanwhile.
                self.assignment.give.clear();
                clients.shed(0);
                return Err(error);
            }
            self.given += 1;
        }
        Ok(())
    }

    fn next_taker(&mut self) -> Option<WorkerId> {
        if self.is_retiring() {
            self.turn = (self.turn + 1) % self.assignment.serving;
            return Some(self.turn);
        }
        let (taker, count) = self.assignment.give.iter_mut().find(|(_, count)| *count > 0)?;
        *count -= 1;
        Some(*taker)
    }

    fn send(&self, Handover { socket, input }: &Handover, taker: WorkerId) -> io::Result<()> {
        let input = (!input.is_empty()).then(|| blob::pack(input)).transpose()?;
        let fds = Vec::from_iter([socket].into_iter().chain(&input).map(AsFd::as_fd));
        self.others[usize::from(taker)].try_send(&(), &fds)
    }
}
