//! The generated parser.

use std::sync::LazyLock;

use offpath_lambda_abi::{Header, Http};

use super::*;

static PROGRAM: LazyLock<Box<dyn Program>> = LazyLock::new(|| {
    load(&compile(
        r#"
        static void show(MATCH_DATA_T *data, uint64_t number) {
            reply_number(data, number);
            reply_text(data, " ");
        }

        LAMBDA(every) {
            const struct ethernet_header *ethernet = hdr_get_ethernet(headers);
            const struct ipv4_header *ipv4 = hdr_get_ipv4(headers);
            const struct udp_header *udp = hdr_get_udp(headers);
            if (ethernet) {
                show(data, ethernet->destination[5]), show(data, ethernet->source[0]);
                show(data, ethernet->type), show(data, ethernet->vlan);
            }
            if (ipv4) {
                show(data, ipv4->source), show(data, ipv4->destination), show(data, ipv4->length);
                show(data, ipv4->identification), show(data, ipv4->type_of_service);
                show(data, ipv4->time_to_live), show(data, ipv4->protocol);
            }
            if (udp) {
                show(data, udp->source_port), show(data, udp->destination_port), show(data, udp->length);
            }
            return RETURN_FORWARD;
        }

        __attribute__((noinline)) static int port(EXTRACTED_HEADERS_T *headers) {
            return hdr_get_udp(headers) ? hdr_get_udp(headers)->source_port : 0;
        }
        int (*volatile by_pointer)(EXTRACTED_HEADERS_T *) = port;

        LAMBDA(only_udp) {
            if (0) hdr_get_http(headers);
            reply_number(data, by_pointer(headers));
            return RETURN_FORWARD;
        }

        LAMBDA(only_http) {
            const struct http_header *http = hdr_get_http(headers);
            for (int i = 0; http && i < 3; i++) {
                const struct bytes part = (struct bytes[]){http->method, http->path, http->query}[i];
                reply_append(data, part.data, part.size);
                reply_text(data, "|");
            }
            return RETURN_FORWARD;
        }

        LAMBDA(none) { return RETURN_DROP; }"#,
    ))
});

/// With a VLAN tag, and one word of IPv4 options.
const PACKET: [u8; 50] = [
    1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 0x81, 0, 0x20, 42, 8, 0, //
    0x46, 16, 0, 40, 1, 2, 0x40, 0, 64, 17, 0, 0, 10, 0, 0, 1, 200, 0, 0, 2, 1, 1, 1, 1, //
    0x30, 0x39, 0, 53, 0, 16, 0, 0,
];

fn shown(lambda: &mut dyn Lambda, packet: &[u8]) -> String {
    let (_, body) = reply(lambda, Request { packet, ..Request::new(b"payload") }).unwrap();
    String::from_utf8(body).unwrap().trim_end().into()
}

/// What `every` should show.
fn parse(packet: &[u8], fields: &mut Vec<u64>) -> Option<()> {
    let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
    let is_tagged = packet.get(12..14)? == [0x81, 0];
    let (ethernet, rest) = packet.split_at_checked(if is_tagged { 18 } else { 14 })?;
    let vlan = if is_tagged { number(&ethernet[14..16]) & 0xfff } else { 0 };
    let kind = number(&ethernet[ethernet.len() - 2..]);
    fields.extend([ethernet[5].into(), ethernet[6].into(), kind, vlan]);

    let first = *rest.first().filter(|it| kind == 0x800 && (0x45..=0x4f).contains(*it))?;
    let (ipv4, rest) = rest.split_at_checked(usize::from(first & 15) * 4)?;
    fields.extend([12..16, 16..20, 2..4, 4..6, 1..2, 8..9, 9..10].map(|it| number(&ipv4[it])));

    let udp = rest.get(..8).filter(|_| ipv4[9] == 17 && number(&ipv4[6..8]) & 0x1fff == 0)?;
    fields.extend(udp[..6].chunks(2).map(number));
    Some(())
}

#[test]
fn only_the_headers_that_code_reaches_are_inferred() {
    let inferred = Vec::from_iter(PROGRAM.lambdas().iter().map(|it| &it.headers[..]));
    assert_eq!(inferred, [&Header::ALL[..3], &[Header::Udp], &[Header::Http], &[]]);
}

#[test]
fn headers_are_extracted_and_do_not_outlast_their_request() {
    let (mut every, mut udp) = (start(&**PROGRAM, "every"), start(&**PROGRAM, "only_udp"));
    let fields = "6 7 2048 42 167772161 3355443202 40 258 16 64 17 12345 53 16";
    assert_eq!([shown(&mut *every, &PACKET), shown(&mut *every, &[])], [fields, ""]);
    assert_eq!([shown(&mut *udp, &PACKET), shown(&mut *udp, &[])], ["12345", "0"]);

    let mut lambda = start(&**PROGRAM, "only_http");
    for (target, parts) in [("/a?b=c?d", "PUT|/a|b=c?d|"), ("/a", "PUT|/a||"), ("?", "PUT|||")] {
        let request = Request { http: Some(Http { method: "PUT", target }), ..Request::default() };
        assert_eq!(reply(&mut *lambda, request), Ok((200, parts.into())));
        assert_eq!(text(&mut *lambda, "").unwrap(), "");
    }
}

#[test]
fn malformed_packets_parse_as_far_as_they_are_sound() {
    let mut every = start(&**PROGRAM, "every");
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..20_000 {
        let mut packet = [&PACKET[..], &[9; 60]].concat();
        if random.bool() {
            packet.drain(12..16);
        }
        for _ in 0..random.u8(..4) {
            packet[random.usize(..PACKET.len())] ^= 1 << random.u8(..8);
        }
        packet.truncate(random.usize(..120));
        let mut fields = Vec::new();
        parse(&packet, &mut fields);
        let expected = Vec::from_iter(fields.iter().map(u64::to_string)).join(" ");
        assert_eq!(shown(&mut *every, &packet), expected, "{packet:?}");
    }
}
