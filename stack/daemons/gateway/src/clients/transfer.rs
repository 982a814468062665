//! The gateway's side of bodies that pass [in pieces](offpath_http::stream).

use offpath_http::stream::{self, Id, KEEP_INTERVAL, Kind, Piece};
use offpath_http::{Phase, Refusal};
use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos};
use offpath_pool::Buffer;
use offpath_wire::{Error, Status};

use super::front::Front;
use super::{Clients, Entry};
use crate::client::Turn;
use crate::upstream::{Failure, LANES, Upstream};

const PUSH: u64 = 1 << 30;
const NEXT: u64 = 2 << 30;
/// For a call whose answer does not matter.
const ASIDE: u64 = 3 << 30;
/// Each may have two calls open, out of the 8,192 that a tenant's requests have too.
const MOST_TRANSFERS: usize = 2048;
const RETRY: Nanos = 10 * MILLISECOND;

pub(super) struct Transfer {
    id: Id,
    route: usize,
    /// The length of the piece that is on its way, and whether it is the last.
    pushing: Option<(usize, bool)>,
    /// The function has stopped taking the request's body.
    is_deaf: bool,
    is_pulling: bool,
    /// The route's deadline, which runs from the end of the request to the head of the response.
    answer_by: Nanos,
    /// When to speak next, unless something happens before.
    speak_at: Nanos,
}

impl Transfer {
    pub fn due(&self) -> Nanos {
        self.answer_by.min(self.speak_at)
    }
}

/// The function has not seen that call, so it can be made again.
fn is_passing(error: Error) -> bool {
    matches!(error, Error::Overloaded | Error::Exhausted)
}

impl<U: Upstream> Front<U> {
    fn send_piece(&mut self, route: usize, piece: Piece, tag: u64) -> Status {
        let route = self.routes.get(route);
        let mut buffer = self.upstream.alloc(route.tenant)?;
        [piece.bytes, &piece.trailer()].iter().try_for_each(|part| buffer.append(part))?;
        self.upstream.submit_piece(route, piece.id.pin, buffer, tag, self.now)
    }
}

impl<U: Upstream> Clients<U> {
    /// Takes the first answer to a request, which says that pieces will follow.
    #[cold]
    pub(super) fn begin_transfer(&mut self, key: usize, route: usize, first: Piece) {
        const FULL: Refusal = Refusal::new(503, "too many long bodies are passing at once");
        let Entry { client, transfer, .. } = &mut self.table[key];
        let (session, space) = (&mut client.session, &mut self.context.space);
        let (pushing, is_deaf, is_pulling) = Default::default();
        *transfer = Some(Box::new(Transfer {
            id: first.id,
            route,
            pushing,
            is_deaf,
            is_pulling,
            answer_by: NEVER,
            speak_at: 0,
        }));
        self.transfers += 1;
        match first.kind {
            _ if self.transfers > MOST_TRANSFERS => session.refuse(&FULL, space),
            Kind::Accepted if session.has_long_body() => session.accept(space),
            Kind::Head => session.begin_response(first.bytes, space),
            _ => drop(session.respond(&[], space)),
        }
        client.send(&[], &mut self.context);
        self.end_transfer_if_over(key, true);
    }

    /// Tells the function, unless it is the one that has ended it.
    pub(super) fn end_transfer(&mut self, key: usize, must_cancel: bool) {
        let Some(transfer) = self.table[key].transfer.take() else { return };
        self.transfers -= 1;
        // Answers to its open calls must not be taken for those of the client's next request.
        self.serial = self.serial.wrapping_add(1);
        self.table[key].serial = self.serial;
        if must_cancel {
            // If this is lost, the function notices the silence.
            let _ =
                self.front.send_piece(transfer.route, Piece::new(Kind::Cancel, transfer.id), ASIDE);
        }
    }

    fn end_transfer_if_over(&mut self, key: usize, must_cancel: bool) {
        if self.table[key].client.session.phase() != Phase::Streaming {
            self.end_transfer(key, must_cancel);
        }
    }

    fn fail_transfer(&mut self, key: usize, failure: Failure) {
        let Entry { client, transfer: Some(transfer), .. } = &mut self.table[key] else { return };
        let refusal = self.front.refusal(transfer.route, failure, false);
        client.session.refuse(&refusal, &mut self.context.space);
        client.send(&[], &mut self.context);
        self.end_transfer(key, true);
    }

    #[cold]
    pub(super) fn hear_piece(&mut self, key: usize, tag: u64, result: Result<Buffer, Failure>) {
        let Entry { client, transfer: Some(transfer), .. } = &mut self.table[key] else { return };
        let (lane, now) = (tag & LANES, self.context.now);
        let pushed = transfer.pushing.take_if(|_| lane == PUSH);
        transfer.is_pulling &= lane != NEXT;
        match (result, pushed) {
            _ if lane == ASIDE => return,
            (Err(failure), _) if is_passing(failure.error) => {
                transfer.speak_at = now + RETRY;
                return self.sweep_at = self.sweep_at.min(transfer.speak_at);
            }
            (Ok(_) | Err(Failure { error: Error::Failed, .. }), Some((length, is_last)))
                if is_last =>
            {
                client.session.consume(length, true);
                if !client.session.has_begun_response() {
                    transfer.answer_by =
                        now + clock::nanos(self.front.routes.get(transfer.route).deadline);
                }
            }
            (Ok(_), Some((length, _))) => {
                client.session.consume(length, false);
                client.restart_clock(&self.context);
            }
            // Its response is on its way.
            (Err(Failure { error: Error::Failed, .. }), Some(_)) => transfer.is_deaf = true,
            (Err(failure), _) => self.fail_transfer(key, failure),
            // Only a write would tell a client that has gone from one that has stopped sending.
            (Ok(reply), None) if reply.is_empty() => {
                if client.has_hung_up() && client.session.has_begun_response() {
                    return self.settle(key, Turn::Close);
                }
            }
            (Ok(reply), None) => {
                let (session, space) = (&mut client.session, &mut self.context.space);
                let piece = Piece::parse(&reply);
                let body = match piece {
                    Some(Piece { kind: Kind::Head, bytes, .. }) => {
                        session.begin_response(bytes, space);
                        &[][..]
                    }
                    Some(Piece { kind: Kind::Data, bytes, is_last, .. }) => {
                        session.continue_response(bytes, is_last, space);
                        &[]
                    }
                    _ => session.respond(&reply, space),
                };
                transfer.answer_by = NEVER;
                client.send(body, &mut self.context);
                self.end_transfer_if_over(key, piece.is_some_and(|it| !it.is_last));
            }
        }
        self.turn(key);
    }

    /// Makes whichever calls are due. Returns whether the transfer has failed.
    pub(super) fn pump(&mut self, key: usize) -> bool {
        self.end_transfer_if_over(key, true);
        let Entry { client, transfer: Some(transfer), serial, .. } = &mut self.table[key] else {
            return false;
        };
        let (front, now, tag) =
            (&mut self.front, self.context.now, u64::from(*serial) << 32 | key as u64);
        let Transfer { id, route, .. } = **transfer;
        let most = front.plan.tenant(front.routes.get(route).tenant).layout.buffer_size as usize
            - stream::OVERHEAD;
        let mut speak = || {
            (now < transfer.answer_by).then_some(()).ok_or(Error::Deadline)?;
            if transfer.pushing.is_none()
                && !transfer.is_deaf
                && let Some((bytes, is_last)) = client.session.piece(most)
            {
                front.send_piece(
                    route,
                    Piece { kind: Kind::Push, id, is_last, bytes },
                    tag | PUSH,
                )?;
                transfer.pushing = Some((bytes.len(), is_last));
            }
            if !transfer.is_pulling && !client.has_unsent() {
                front.send_piece(route, Piece::new(Kind::Next, id), tag | NEXT)?;
                transfer.is_pulling = true;
            } else if now >= transfer.speak_at {
                front.send_piece(route, Piece::new(Kind::Keep, id), tag | ASIDE)?;
            } else {
                return Ok(());
            }
            transfer.speak_at = now + clock::nanos(KEEP_INTERVAL);
            Ok(())
        };
        match speak() {
            Ok(()) => {}
            Err(error) if is_passing(error) => transfer.speak_at = now + RETRY,
            Err(error) => {
                self.fail_transfer(key, error.into());
                return true;
            }
        }
        self.sweep_at = self.sweep_at.min(transfer.due());
        false
    }
}
