use crate::VERSION;

/// Bytes that are not the packet they claim to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Malformed {
    #[error("not a packet of the lambda protocol")]
    Foreign,
    #[error("the packet ends inside a header")]
    Short,
    #[error("wire version {0}, where this build speaks {VERSION}")]
    Version(u8),
    #[error("unknown packet kind {0}")]
    Kind(u8),
    #[error("a length does not agree with the packet")]
    Length,
    #[error("a checksum is wrong")]
    Checksum,
}

/// Why a call ended without a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The lambda did not run.
    #[error("no lambda has that ID")]
    UnknownLambda,
    /// The lambda did not run; retry later.
    #[error("the lambda's tenant has too many requests waiting")]
    Overloaded,
    #[error("the request or its reply is over 4 MiB, or does not fit the lambda's `memory`")]
    TooLarge,
    /// The lambda may have run.
    #[error("the deadline passed")]
    Deadline,
    #[error("the lambda trapped")]
    Trapped,
    #[error("the lambda reached its limit of `cycles`")]
    OutOfCycles,
    #[error("the request or the lambda's verdict is not valid")]
    Failed,
    #[error("the lambda dropped the request")]
    Dropped,
    /// The lambda may have run.
    #[error("the runtime no longer knows how the call ended, and will not run it again")]
    Forgotten,
    #[error("the lambda reached outside its memory")]
    OutOfBounds,
    #[error("the lambda asked a service that its `services` do not list")]
    UnknownService,
    /// The service may have acted.
    #[error("a service that the lambda asked did not answer")]
    Service,
    #[error("the lambda passed the request on, but only one packet from a port can go to a `host`")]
    ToHost,
    #[error("the lambda's message to a service does not fit one datagram")]
    AskTooLarge,
    /// Outside 200 to 299, to a request that is not HTTP.
    #[error("the lambda answered with status {0}")]
    Status(u16),
}

impl Failure {
    /// On the wire these count from 1, and a status stands for itself.
    const CODED: [(Self, &str); 14] = [
        (Self::UnknownLambda, "unknown-lambda"),
        (Self::Overloaded, "overloaded"),
        (Self::TooLarge, "too-large"),
        (Self::Deadline, "deadline"),
        (Self::Trapped, "trapped"),
        (Self::OutOfCycles, "out-of-cycles"),
        (Self::Failed, "failed"),
        (Self::Dropped, "dropped"),
        (Self::Forgotten, "forgotten"),
        (Self::OutOfBounds, "out-of-bounds"),
        (Self::UnknownService, "unknown-service"),
        (Self::Service, "service"),
        (Self::ToHost, "to-host"),
        (Self::AskTooLarge, "ask-too-large"),
    ];

    pub fn code(self) -> u32 {
        match self {
            Self::Status(status) => status.into(),
            _ => (1..).zip(Self::CODED).find(|(_, (it, _))| *it == self).map_or(0, |it| it.0),
        }
    }

    /// A code from a newer peer counts as [`Failed`](Self::Failed).
    pub fn from_code(code: u32) -> Self {
        match code {
            100..=999 => Self::Status(code as u16),
            _ => Self::CODED.get((code as usize).wrapping_sub(1)).map_or(Self::Failed, |it| it.0),
        }
    }

    /// For metrics and JSON.
    pub fn name(self) -> &'static str {
        Self::CODED.iter().find(|(it, _)| *it == self).map_or("status", |(_, name)| name)
    }
}
