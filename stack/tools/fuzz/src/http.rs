//! A client's bytes go through a [`Session`] to a function that replies with whatever the client
//! put in the body, so one input exercises the parsers of both directions.

use offpath_http::bearer::Authorization;
use offpath_http::envelope::{self, finish_response};
use offpath_http::{Application, Phase, Refusal, Request, Session, Workspace};

const MAX_HEAD: u16 = 512;
const BUFFER_SIZE: usize = 400;
/// The route that needs a token.
const GUARDED: usize = 1;
/// The longest line of a chunked body, which is the most that a session may leave unread.
const MAX_UNREAD: usize = 4096;

#[derive(Default)]
struct Function {
    requests: Vec<Vec<u8>>,
    reply: Option<Vec<u8>>,
}

impl Application for Function {
    fn route(&self, _method: &str, path: &str) -> Result<(usize, usize), Refusal> {
        match path {
            "/missing" => Err(Refusal::new(404, "no")),
            "/guarded" => Ok((GUARDED, BUFFER_SIZE)),
            _ => Ok((0, BUFFER_SIZE)),
        }
    }

    fn admit(&mut self, route: usize, authorization: Authorization) -> Result<(), Refusal> {
        if route == GUARDED {
            authorization.demand(|token| token == b"t")?;
        }
        Ok(())
    }

    fn submit(&mut self, route: usize, request: Request) -> Result<(), Refusal> {
        let payload = request.concat();
        assert!(payload.len() <= BUFFER_SIZE);
        let request = envelope::Request::parse(&payload).expect("an envelope");
        assert!(request.target.starts_with('/') || request.target == "*");
        assert!(!request.target.bytes().any(|byte| byte <= b' '));
        for (name, value) in request.headers.iter() {
            assert!(!name.is_empty() && !value.iter().any(|byte| b"\0\r\n".contains(byte)));
            let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
            assert!(!is("content-length") && !is("transfer-encoding"));
            assert!(route != GUARDED || !is("authorization"));
        }
        // Under `/headers` the body comes back where header lines belong, and under `/raw` it is
        // the whole envelope.
        let mut reply = request.body.to_vec();
        let body_len = if request.path() == "/headers" { 0 } else { reply.len() };
        if request.path() != "/raw" {
            finish_response(&mut reply, body_len, 200, &[]).expect("no header to refuse");
        }
        self.reply = Some(reply);
        self.requests.push(payload);
        Ok(())
    }
}

/// What the function was given, and whether the connection had to close.
fn converse<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> (Vec<Vec<u8>>, bool) {
    let (mut session, mut space) = (Session::default(), Workspace::new(MAX_HEAD));
    let (mut function, mut unread) = (Function::default(), Vec::new());
    for piece in pieces {
        unread.extend(piece);
        while let used @ 1.. = session.advance(&unread, &mut space, &mut function) {
            unread.drain(..used);
            if let Some(reply) = function.reply.take() {
                let body = session.respond(&reply, &mut space);
                space.output.extend(body);
            }
            check_output(&mut space, session.phase());
        }
        if session.phase() == Phase::Closing {
            break;
        }
        assert!(unread.len() < MAX_UNREAD && session.buffered() <= 4 * BUFFER_SIZE);
    }
    (function.requests, session.phase() == Phase::Closing)
}

/// One step writes at most one response, whose head says truly where it ends.
fn check_output(space: &mut Workspace, phase: Phase) {
    let output = std::mem::take(&mut space.output);
    let Some((_, status)) = space.answered.pop() else {
        assert!(matches!(&output[..], b"" | b"HTTP/1.1 100 Continue\r\n\r\n"));
        return;
    };
    assert!(space.answered.is_empty());
    let mut headers = [httparse::EMPTY_HEADER; BUFFER_SIZE];
    let mut response = httparse::Response::new(&mut headers);
    let body = &output[response.parse(&output).expect("a response").unwrap()..];
    let values = |name: &str| -> Vec<_> {
        let named = response.headers.iter().filter(|it| it.name.eq_ignore_ascii_case(name));
        named.map(|it| it.value).collect()
    };
    assert_eq!(response.code, Some(status));
    assert!(values("transfer-encoding").is_empty());
    assert_eq!(values("connection") == [b"close"], phase == Phase::Closing);
    match values("content-length")[..] {
        [] => assert!(matches!(status, 204 | 304) && body.is_empty()),
        // A response to HEAD has a length and no body.
        [length] => assert!(body.is_empty() || length == body.len().to_string().as_bytes()),
        _ => panic!("two lengths"),
    }
}

/// Returns how many requests reached the function.
pub fn check(input: &[u8]) -> usize {
    let (whole, closed) = converse(std::iter::once(input));
    let (cut, cut_closed) = converse(input.chunks(1 + input.len() % 23));
    // A request that is refused before its body has come ends the connection. Up to there, how the
    // bytes arrive must make no difference, or a request could be smuggled.
    assert!(
        whole == cut
            || (cut_closed && whole.starts_with(&cut))
            || (closed && cut.starts_with(&whole))
    );
    whole.len()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_seed_passes_and_reaches_the_function() {
        let seeds = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/seeds/http")).unwrap();
        let reached = seeds.map(|seed| super::check(&std::fs::read(seed.unwrap().path()).unwrap()));
        assert_eq!(reached.min(), Some(1));
    }
}
