//! A request, from its admission to its end.

use std::ops::Range;

use offpath_http::envelope;
use offpath_lambda_abi::{Answer, Http, Request};
use offpath_lambda_rpc::{Failure, Station, Ticket, frame};
use offpath_os::clock::Nanos;

/// The two ends of a datagram that came in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub peer: Station,
    pub local: Station,
}

impl Route {
    /// What goes before a payload on its way back.
    #[inline]
    pub fn headers(&self, payload: [&[u8]; 2], is_trusted: bool) -> [u8; frame::HEADERS] {
        if is_trusted {
            frame::headers(&self.local, &self.peer, payload[0].len() + payload[1].len())
        } else {
            frame::checked_headers(&self.local, &self.peer, payload)
        }
    }
}

#[derive(Debug)]
pub(crate) enum Origin {
    Call(Route, Ticket),
    Datagram(Route),
    Outside { token: u64, deadline: Nanos },
    Answered,
}

/// A service's answer, which a request is run again with.
#[derive(Debug, Default)]
pub(crate) struct Heard {
    pub state: u64,
    pub message: Vec<u8>,
}

#[derive(Debug)]
pub(crate) struct Job {
    pub slot: usize,
    pub tenant: usize,
    pub origin: Origin,
    pub is_http: bool,
    /// The request's frame if it had only one, and otherwise the payload alone.
    pub bytes: Vec<u8>,
    pub payload: Range<usize>,
    /// The headers of a request that came in several frames.
    pub headers: Option<Box<[u8; frame::HEADERS]>>,
    pub asks: u8,
    pub heard: Option<Box<Heard>>,
}

impl Job {
    #[inline]
    pub fn new(slot: usize, tenant: usize, origin: Origin, is_http: bool, bytes: Vec<u8>) -> Self {
        let payload = 0..bytes.len();
        Self { slot, tenant, origin, is_http, bytes, payload, headers: None, asks: 0, heard: None }
    }

    #[inline]
    pub fn frame(&self) -> Option<&[u8]> {
        (self.payload.start > 0).then_some(&self.bytes)
    }

    /// What the lambda is to see.
    #[inline]
    pub fn request(&self, now: Nanos) -> Result<Request<'_>, Failure> {
        if matches!(self.origin, Origin::Outside { deadline, .. } if now >= deadline) {
            return Err(Failure::Deadline);
        }
        let mut request = Request::new(&self.bytes[self.payload.clone()]);
        request.packet = self.frame().or(self.headers.as_deref().map(|it| &it[..])).unwrap_or(&[]);
        request.answer =
            self.heard.as_ref().map(|it| Answer { state: it.state, message: &it.message });
        if self.is_http {
            let http = envelope::Request::parse(request.payload).ok_or(Failure::Failed)?;
            request.payload = http.body;
            request.http = Some(Http { method: http.method, target: http.target });
        }
        Ok(request)
    }
}
