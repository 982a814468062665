//! Requests that wait for an outside service, while the core runs others.
//!
//! Datagrams carry the frame of memcached's UDP protocol: four big-endian 16-bit numbers, which are
//! the request's ID, the datagram's place in its message, how many the message has, and zero.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use offpath_lambda_abi::{Ask, MAX_MESSAGE};
use offpath_lambda_rpc::{BURST, Failure, frame, socket};
use offpath_os::clock::{MILLISECOND, NEVER, Nanos};
use offpath_os::poll::{Events, Interest, Poller, Token};
use slab::Slab;

use crate::job::{Heard, Job};

const FRAME: usize = 8;
/// memcached takes no request of several datagrams.
pub(crate) const MAX_ASK: usize = frame::MAX_PAYLOAD - FRAME;
/// How long a service may take, retries included.
const TIME_LIMIT: Nanos = 1500 * MILLISECOND;
/// Doubles each time. Only an idempotent lambda's message is sent again.
const FIRST_RETRY: Nanos = 50 * MILLISECOND;

struct Question {
    job: Job,
    state: u64,
    /// Kept only if it may be sent again.
    message: Vec<u8>,
    /// Until the next retry.
    interval: Nanos,
    due: Nanos,
    deadline: Nanos,
    /// The datagrams of a longer answer, and the sum of their sizes.
    parts: BTreeMap<u16, Vec<u8>>,
    size: usize,
}

impl Question {
    /// Returns the outcome, once there is one.
    fn hear(&mut self, place: u16, count: u16, part: &[u8]) -> Option<Result<(), Failure>> {
        if place >= count || self.parts.contains_key(&place) {
            return None;
        }
        self.size += part.len();
        if self.size > MAX_MESSAGE {
            return Some(Err(Failure::TooLarge));
        }
        if self.parts.len() + 1 < count.into() {
            self.parts.insert(place, part.into());
            return None;
        }
        let mut message = Vec::with_capacity(self.size);
        self.parts.range(..place).for_each(|(_, part)| message.extend(part));
        message.extend(part);
        self.parts.range(place..).for_each(|(_, part)| message.extend(part));
        self.job.heard = Some(Box::new(Heard { state: self.state, message }));
        Some(Ok(()))
    }
}

/// A socket of one tenant to one service. It uses each ID once and is then replaced, so that a late
/// answer cannot be taken for that of another request.
struct Link {
    tenant: usize,
    service: SocketAddr,
    socket: UdpSocket,
    next_id: Option<u16>,
    questions: HashMap<u16, Question>,
}

pub(crate) struct Services {
    links: Slab<Link>,
    poller: Poller,
    events: Events,
    datagram: Vec<u8>,
    /// Requests whose message could not be sent.
    failed: Vec<Job>,
    /// No question is due before this.
    due: Nanos,
}

impl Services {
    pub fn new() -> io::Result<Self> {
        let (links, events, failed) = Default::default();
        let datagram = vec![0; socket::MAX_DATAGRAM];
        Ok(Self { links, poller: Poller::new()?, events, datagram, failed, due: NEVER })
    }

    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.due != NEVER
    }

    pub fn next_due(&self) -> Nanos {
        self.due
    }

    /// Keeps the job until [`poll`](Self::poll) gives it back.
    pub fn ask(&mut self, mut job: Job, to: SocketAddr, ask: &Ask, may_repeat: bool, now: Nanos) {
        job.asks += 1;
        job.heard = None;
        let (message, interval) =
            if may_repeat { (ask.message.into(), FIRST_RETRY) } else { (Vec::new(), TIME_LIMIT) };
        let (state, due, deadline) = (ask.state, now + interval, now + TIME_LIMIT);
        let parts = BTreeMap::new();
        let question = Question { job, state, message, interval, due, deadline, parts, size: 0 };
        let sent = self.send(question.job.tenant, to, ask.message);
        self.wait(question, sent);
    }

    /// Returns the link and the ID that the answer will come by.
    fn send(&mut self, tenant: usize, to: SocketAddr, message: &[u8]) -> io::Result<(usize, u16)> {
        let usable = self.links.iter().find_map(|(index, link)| {
            link.next_id
                .filter(|_| (link.tenant, link.service) == (tenant, to))
                .map(|id| (index, id))
        });
        let (index, id) = usable.map_or_else(|| self.connect(tenant, to), Ok)?;
        let (link, [high, low]) = (&mut self.links[index], id.to_be_bytes());
        link.next_id = id.checked_add(1);
        socket::send(&link.socket, None, [&[high, low, 0, 0, 0, 1, 0, 0], message])?;
        Ok((index, id))
    }

    fn connect(&mut self, tenant: usize, service: SocketAddr) -> io::Result<(usize, u16)> {
        let socket = socket::connect(service)?;
        self.poller.add(&socket, Token::new(0, self.links.vacant_key()), Interest::Input)?;
        let link = Link { tenant, service, socket, next_id: Some(0), questions: HashMap::new() };
        Ok((self.links.insert(link), 0))
    }

    fn wait(&mut self, question: Question, sent: io::Result<(usize, u16)>) {
        if let Ok((index, id)) = sent {
            self.due = self.due.min(question.due);
            self.links[index].questions.insert(id, question);
        } else {
            self.due = 0;
            self.failed.push(question.job);
        }
    }

    /// Gives back the jobs that have their answer or never will. Returns whether there were any.
    pub fn poll(&mut self, now: Nanos, mut each: impl FnMut(Job, Result<(), Failure>)) -> bool {
        if self.links.is_empty() && self.failed.is_empty() {
            return false;
        }
        let mut has_any = false;
        let mut each = |job, outcome| {
            has_any = true;
            each(job, outcome);
        };
        if self.poller.wait(&mut self.events, Some(Duration::ZERO)).is_ok() {
            while let Some(event) = self.events.pop() {
                self.links[event.token.index as usize].read(&mut self.datagram, &mut each);
            }
        }
        if now >= self.due {
            self.retry(now);
        }
        self.failed.drain(..).for_each(|job| each(job, Err(Failure::Service)));
        self.links.retain(|_, link| link.next_id.is_some() || !link.questions.is_empty());
        if self.links.iter().all(|(_, link)| link.questions.is_empty()) {
            self.due = NEVER;
        }
        has_any
    }

    fn retry(&mut self, now: Nanos) {
        let mut overdue = Vec::new();
        self.due = NEVER;
        for (_, link) in &mut self.links {
            let questions = link.questions.extract_if(|_, question| now >= question.due);
            overdue.extend(questions.map(|(_, question)| (link.service, question)));
            self.due = link.questions.values().fold(self.due, |due, it| due.min(it.due));
        }
        for (service, mut question) in overdue {
            if now >= question.deadline {
                self.failed.push(question.job);
                continue;
            }
            // It gets a new ID, since the parts of two answers must not mix.
            (question.parts, question.size) = Default::default();
            question.interval *= 2;
            question.due = question.deadline.min(now + question.interval);
            let sent = self.send(question.job.tenant, service, &question.message);
            self.wait(question, sent);
        }
    }

    /// Closes each socket once its answers are in, since it may lead where no lambda asks any more.
    pub fn retire(&mut self) {
        self.links.iter_mut().for_each(|(_, link)| link.next_id = None);
    }
}

impl Link {
    fn read(&mut self, datagram: &mut [u8], mut each: impl FnMut(Job, Result<(), Failure>)) {
        for _ in 0..BURST {
            let len = match self.socket.recv(datagram) {
                Ok(len) => len,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // The service's machine says that nothing listens there.
                Err(_) => {
                    let questions = self.questions.drain();
                    return questions.for_each(|(_, it)| each(it.job, Err(Failure::Service)));
                }
            };
            let Some((frame, part)) = datagram[..len].split_first_chunk::<FRAME>() else {
                continue;
            };
            let [id, place, count] =
                [0, 2, 4].map(|at| u16::from_be_bytes([frame[at], frame[at + 1]]));
            let outcome = self.questions.get_mut(&id).and_then(|it| it.hear(place, count, part));
            if let Some(outcome) = outcome
                && let Some(question) = self.questions.remove(&id)
            {
                each(question.job, outcome);
            }
        }
    }
}

impl AsFd for Services {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
