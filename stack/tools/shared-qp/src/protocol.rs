//! What a client and the broker say on their packet socket.
//!
//! The broker begins with a [`Hello`] and the client's region. Then the client sends one batch of
//! [`Request`]s at a time. The answer is [`DONE`] once all have completed, or why they were
//! refused.

use offpath_qp_pool::REGION_BYTES;
use serde::{Deserialize, Serialize};

pub const MOST_IN_BATCH: usize = 16;
pub const REQUEST_BYTES: usize = 20;
/// What the peer's receives hold.
pub const LONGEST_SEND: u32 = 4096;
pub const DONE: &[u8] = b"ok";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hello {
    Welcome { region_bytes: usize, remote_bytes: u64 },
    Refused(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Read,
    Write,
    /// And receive the peer's echo.
    Send,
}

/// On the socket, its fields in little-endian order, with 32 bits for the kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub kind: Kind,
    pub length: u32,
    /// In the client's region.
    pub offset: u32,
    /// In the peer's memory. For a send, where in the client's region its echo goes.
    pub other: u64,
}

impl Request {
    pub fn encode(self, to: &mut Vec<u8>) {
        to.extend(
            [self.kind as u32, self.length, self.offset].map(u32::to_le_bytes).as_flattened(),
        );
        to.extend(self.other.to_le_bytes());
    }

    /// A request that the NIC refused would break the queue pair for everyone.
    fn decode(bytes: &[u8; REQUEST_BYTES], remote_bytes: u64) -> Result<Self, String> {
        let word = |at: usize| u32::from_le_bytes(bytes.as_chunks().0[at]);
        let (length, offset, other) =
            (word(1), word(2), u64::from(word(4)) << 32 | u64::from(word(3)));
        let (kind, room, longest) = match word(0) {
            0 => (Kind::Read, remote_bytes, REGION_BYTES as u32),
            1 => (Kind::Write, remote_bytes, REGION_BYTES as u32),
            2 => (Kind::Send, REGION_BYTES as u64, LONGEST_SEND),
            other => return Err(format!("there is no operation {other}")),
        };
        if !(1..=longest).contains(&length) {
            return Err(format!("this operation moves 1 to {longest} bytes, not {length}"));
        }
        for (start, room) in [(offset.into(), REGION_BYTES as u64), (other, room)] {
            if start.saturating_add(length.into()) > room {
                return Err(format!("{length} bytes at {start} do not fit in {room}"));
            }
        }
        Ok(Self { kind, length, offset, other })
    }
}

pub fn decode(bytes: &[u8], remote_bytes: u64, batch: &mut Vec<Request>) -> Result<(), String> {
    let (requests, rest) = bytes.as_chunks();
    if !rest.is_empty() || !(1..=MOST_IN_BATCH).contains(&requests.len()) {
        return Err(format!("a batch is 1 to {MOST_IN_BATCH} requests of {REQUEST_BYTES} bytes"));
    }
    batch.clear();
    for request in requests {
        batch.push(Request::decode(request, remote_bytes)?);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const REMOTE: u64 = 1 << 33;

    fn round_trip(batch: &[Request]) -> Result<Vec<Request>, String> {
        let (mut bytes, mut decoded) = (Vec::new(), Vec::new());
        batch.iter().for_each(|it| it.encode(&mut bytes));
        decode(&bytes, REMOTE, &mut decoded).map(|()| decoded)
    }

    #[test]
    fn a_request_may_reach_the_last_byte_and_no_further() {
        let end = REGION_BYTES as u32;
        let read = Request { kind: Kind::Read, length: 8, offset: end - 8, other: REMOTE - 8 };
        let send = Request { kind: Kind::Send, length: LONGEST_SEND, offset: 0, other: 0 };
        assert_eq!(round_trip(&[read, send]), Ok(vec![read, send]));
        for bad in [
            Request { offset: end - 7, ..read },
            Request { other: REMOTE - 7, ..read },
            Request { other: u64::MAX, ..read },
            Request { length: 0, ..read },
            Request { length: LONGEST_SEND + 1, ..send },
            Request { other: end.into(), ..send },
        ] {
            assert!(round_trip(&[read, bad]).is_err(), "{bad:?}");
        }
        assert!(round_trip(&[]).is_err() && round_trip(&[read; MOST_IN_BATCH + 1]).is_err());
    }
}
