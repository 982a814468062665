//! The ports, and the way of an outcome back to where its request came from.

use std::io;
use std::ops::Range;

use offpath_http::envelope::finish_response;
use offpath_lambda_abi::Reply;
use offpath_lambda_rpc::{FRAGMENT, Failure, Header, Port, Receiver};

use crate::job::{Job, Origin, Route};

/// The most that fits one frame, for a reply with no header of ours.
const MAX_DATAGRAM: usize = Header::SIZE + FRAGMENT;
/// What a burst of large replies has taken beyond this is given back.
const KEPT_BYTES: usize = 8 << 20;

pub(crate) struct Egress {
    pub port: Option<Box<dyn Port>>,
    pub host: Option<Box<dyn Port>>,
    pub is_trusted: bool,
    pub receiver: Receiver,
    /// Frames that the port had no room for.
    pub unsent: u64,
    envelope: Vec<u8>,
    completions: Vec<(u64, Result<Range<usize>, Failure>)>,
    replies: Vec<u8>,
}

impl Egress {
    pub fn new(port: Option<Box<dyn Port>>, host: Option<Box<dyn Port>>) -> Self {
        let is_trusted = port.as_ref().is_some_and(|port| port.trusts_checksums());
        let (receiver, unsent, envelope, completions, replies) = Default::default();
        Self { port, host, is_trusted, receiver, unsent, envelope, completions, replies }
    }

    pub fn listen(&mut self, udp_ports: &[u16]) -> io::Result<()> {
        let Some(port) = &mut self.port else { return Ok(()) };
        let own = port.station().port;
        if udp_ports.contains(&own) {
            let why = format!("no lambda can match UDP port {own}, since calls come in by it");
            return Err(io::Error::other(why));
        }
        port.listen(udp_ports)
    }

    /// Returns how the request counts.
    #[inline]
    pub fn answer(&mut self, job: &mut Job, reply: Result<Reply, Failure>) -> Result<(), Failure> {
        let origin = std::mem::replace(&mut job.origin, Origin::Answered);
        let outcome = reply.and_then(|reply| match origin {
            Origin::Datagram(_) if reply.body.len() > MAX_DATAGRAM => Err(Failure::TooLarge),
            Origin::Datagram(_) => Ok(reply.body),
            _ if job.is_http => wrap(&mut self.envelope, &reply),
            _ if reply.status >= 300 => Err(Failure::Status(reply.status)),
            _ => Ok(reply.body),
        });
        let mut send = |route: &Route, head: &[u8], body: &[u8]| {
            let parts = [&route.headers([head, body], self.is_trusted), head, body];
            self.unsent += u64::from(!self.port.as_mut().is_some_and(|port| port.send(&parts)));
        };
        match origin {
            Origin::Call(route, ticket) => {
                self.receiver.answer(ticket, outcome, |header, body| send(&route, header, body));
            }
            Origin::Datagram(route) => outcome.into_iter().for_each(|body| send(&route, &[], body)),
            Origin::Outside { token, .. } => {
                let start = self.replies.len();
                self.replies.extend_from_slice(outcome.unwrap_or_default());
                self.completions.push((token, outcome.map(|_| start..self.replies.len())));
            }
            Origin::Answered => unreachable!("a request ends once"),
        }
        outcome.map(drop)
    }

    pub fn completions(&mut self, mut each: impl FnMut(u64, Result<&[u8], Failure>)) {
        for (token, outcome) in self.completions.drain(..) {
            each(token, outcome.map(|range| &self.replies[range]));
        }
        self.replies.clear();
        self.replies.shrink_to(KEPT_BYTES);
    }

    /// Returns whether there is a frame, and a host has taken it.
    pub fn pass_to_host(&mut self, frame: Option<&[u8]>) -> bool {
        self.host.as_mut().zip(frame).is_some_and(|(host, frame)| host.send(&[frame]))
    }

    /// Returns whether the host had sent anything.
    #[inline]
    pub fn pass_from_host(&mut self) -> bool {
        let (Some(port), Some(host)) = (&mut self.port, &mut self.host) else { return false };
        host.receive(&mut |frame| self.unsent += u64::from(!port.send(&[frame]))) > 0
    }

    #[inline]
    pub fn flush(&mut self) {
        self.port.iter_mut().chain(&mut self.host).for_each(|port| port.flush());
    }
}

fn wrap<'a>(envelope: &'a mut Vec<u8>, reply: &Reply) -> Result<&'a [u8], Failure> {
    reply.body.clone_into(envelope);
    let headers = [("Content-Type", reply.content_type)];
    let headers = if reply.content_type.is_empty() { &[] } else { &headers[..] };
    finish_response(envelope, reply.body.len(), reply.status, headers).or(Err(Failure::Failed))?;
    Ok(envelope)
}
