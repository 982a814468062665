use offpath_http::envelope::{self, finish_response};
use offpath_http::{Application, Phase, Refusal, Request, Session, Workspace};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Answers with `METHOD TARGET [HEADER NAMES] BODY`.
#[derive(Default)]
struct Mirror(Option<Vec<u8>>);

impl Application for Mirror {
    fn route(&self, _method: &str, path: &str) -> Result<(usize, usize), Refusal> {
        if path == "/missing" { Err(Refusal::new(404, "no")) } else { Ok((0, 256)) }
    }

    fn submit(&mut self, _route: usize, request: Request) -> Result<(), Refusal> {
        let payload = request.concat();
        assert!(payload.len() <= 256);
        let request = envelope::Request::parse(&payload).unwrap();
        let names: Vec<_> =
            request.headers.iter().map(|it| String::from_utf8_lossy(it.0)).collect();
        let summary = format!("{} {} [{}] ", request.method, request.target, names.join(","));
        let mut reply = [summary.as_bytes(), request.body].concat();
        let len = reply.len();
        finish_response(&mut reply, len, 200, &[]).unwrap();
        self.0 = Some(reply);
        Ok(())
    }
}

/// All the output for input that arrives in these pieces, and whether the connection must close.
fn converse<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> (String, bool) {
    let (mut session, mut space, mut app) =
        (Session::default(), Workspace::new(1024), Mirror::default());
    let mut input = Vec::new();
    for piece in pieces {
        input.extend(piece);
        while let used @ 1.. = session.advance(&input, &mut space, &mut app) {
            input.drain(..used);
            if let Some(reply) = app.0.take() {
                let body = session.respond(&reply, &mut space);
                space.output.extend(body);
            }
        }
    }
    (String::from_utf8_lossy(&space.output).into(), session.phase() == Phase::Closing)
}

const POST: &str = "POST / HTTP/1.1\r\nHost: a\r\n";
const CHUNKED: &str = "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n";

#[test]
fn well_formed_requests_reach_the_function() {
    for (request, seen) in [
        ("\r\nGET /a?b HTTP/1.1\r\nHost: a\r\n\r\n".into(), "GET /a?b [Host] "),
        ("GET http://a:1/p?q HTTP/1.1\r\nhost: b\r\n\r\n".into(), "GET /p?q [Host] "),
        ("GET HTTP://a?q HTTP/1.1\r\nHost: a\r\n\r\n".into(), "GET /?q [Host] "),
        ("OPTIONS * HTTP/1.1\r\nHost: a\r\n\r\n".into(), "OPTIONS * [Host] "),
        (format!("{POST}Content-Length: 2, 2\r\ncontent-length: 02\r\n\r\nhi"), "POST / [Host] hi"),
        (
            format!("{POST}Connection: X-Hop\r\nx-hop: 1\r\nTE: a\r\nX: 1\r\n\r\n"),
            "POST / [Host,X] ",
        ),
        (
            format!("{CHUNKED}1;a=b\r\nh\r\n00A\r\n0123456789\r\n0\r\nT: 1\r\n\r\n"),
            "[Host] h0123456789",
        ),
    ] {
        let (output, closes) = converse([request.as_bytes()]);
        assert!(output.starts_with("HTTP/1.1 200 OK") && output.ends_with(seen), "{output}");
        assert!(!closes, "{request}");
    }
}

#[test]
fn what_cannot_be_framed_is_refused_and_nothing_after_it_is_read() {
    let long = "a".repeat(1024);
    for (request, status) in [
        (format!("{POST}Content-Length: 1\r\nContent-Length: 2\r\n\r\n"), 400),
        (format!("{POST}Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n"), 400),
        (format!("{POST}Content-Length: +1\r\n\r\n"), 400),
        (format!("{POST}Content-Length:\r\n\r\n"), 400),
        (format!("{POST}Content-Length : 1\r\n\r\n"), 400),
        (format!("{POST}A: b\r\n folded\r\n\r\n"), 400),
        (format!("{POST}Host: b\r\n\r\n"), 400),
        (format!("{POST}Transfer-Encoding: chunked, gzip\r\n\r\n"), 400),
        (format!("{POST}Transfer-Encoding: chunked, chunked\r\n\r\n"), 400),
        (format!("{POST}Transfer-Encoding: gzip, chunked\r\n\r\n"), 501),
        (format!("{POST}Content-Length: 99999999999999999999999\r\n\r\n"), 413),
        (format!("{POST}Expect: wonders\r\n\r\n"), 417),
        (format!("{POST}A: {long}\r\n\r\n"), 431),
        (format!("{POST}{}\r\n", "a:\r\n".repeat(130)), 431),
        (format!("{CHUNKED}1\nh\r\n0\r\n\r\n"), 400),
        (format!("{CHUNKED}1\r\nhi\r\n0\r\n\r\n"), 400),
        (format!("{CHUNKED}0x1\r\nh\r\n0\r\n\r\n"), 400),
        (format!("{CHUNKED}1;a\rb\r\nh\r\n0\r\n\r\n"), 400),
        (format!("{CHUNKED}10000000000000001\r\nh\r\n0\r\n\r\n"), 413),
        (format!("GET /{long} HTTP/1.1\r\n\r\n"), 414),
        ("POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n".into(), 400),
        ("GET / HTTP/1.1\r\n\r\n".into(), 400),
        ("GET / HTTP/1.1\r\nHost: a b\r\n\r\n".into(), 400),
        ("GET nonsense HTTP/1.1\r\nHost: a\r\n\r\n".into(), 400),
        ("GET / HTTP/2.0\r\nHost: a\r\n\r\n".into(), 505),
        ("CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n".into(), 501),
    ] {
        let (output, closes) = converse([request.as_bytes(), b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"]);
        assert!(output.starts_with(&format!("HTTP/1.1 {status} ")), "{request}\n{output}");
        assert!(closes && output.contains("Connection: close") && !output.contains("200 OK"));
    }
}

#[test]
fn old_clients_keep_the_connection_only_if_they_ask() {
    assert!(converse([&b"GET / HTTP/1.0\r\n\r\n"[..]]).1);
    let (output, closes) = converse([&b"GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n"[..]]);
    assert!(!closes && output.contains("Connection: keep-alive\r\n"));
}

#[test]
fn a_function_cannot_split_or_misframe_a_response() {
    let answer = |headers: &str, status: u16| {
        let (mut session, mut space) = (Session::default(), Workspace::new(1024));
        session.advance(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", &mut space, &mut Mirror::default());
        let mut reply = format!("body{headers}").into_bytes();
        finish_response(&mut reply, 4, status, &[]).unwrap();
        let body = session.respond(&reply, &mut space);
        String::from_utf8([&space.output, body].concat()).unwrap()
    };
    for headers in ["A: b\r\n\r\nHTTP/1.1 200 OK\r\n", "A: b\rC: d\r\n", "A b: c\r\n", "A: \0\r\n"]
    {
        assert!(answer(headers, 200).starts_with("HTTP/1.1 502 "), "{headers:?}");
    }
    assert!(answer("", 101).starts_with("HTTP/1.1 502 "));
    let framing = "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n";
    assert_eq!(answer(framing, 200), "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nbody");
    assert_eq!(answer("", 204), "HTTP/1.1 204 No Content\r\n\r\n");
    assert!(finish_response(&mut Vec::new(), 0, 200, &[("A", "b\r\nC: d")]).is_err());
}

fn pipeline() -> Vec<u8> {
    let get = "GET /missing HTTP/1.1\r\nHost: a\r\n\r\nHEAD /h HTTP/1.1\r\nHost: a\r\n\r\n";
    format!("{POST}Content-Length: 5\r\n\r\nhello{get}{CHUNKED}2\r\nhi\r\n0\r\n\r\n").into()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

    #[test]
    fn how_input_is_cut_makes_no_difference(size in 1..80usize) {
        let whole = converse([&pipeline()[..]]);
        prop_assert_eq!(whole.0.matches("HTTP/1.1 ").count(), 4);
        prop_assert_eq!(converse(pipeline().chunks(size)), whole);
    }

    #[test]
    fn damaged_input_gets_responses_or_silence(damage in vec((0..200usize, any::<u8>()), 1..4), size in 1..300usize) {
        let mut input = pipeline();
        damage.into_iter().for_each(|(at, byte)| input[at % pipeline().len()] = byte);
        let (output, closes) = converse(input.chunks(size));
        prop_assert!(output.is_empty() || output.starts_with("HTTP/1.1 "));
        prop_assert_eq!(output.matches("Connection: close\r\n").count(), usize::from(closes));
    }
}
