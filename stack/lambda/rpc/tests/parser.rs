//! The frame parser and the wire header, on sound, damaged and random bytes.

use fastrand::Rng;
use offpath_lambda_rpc::frame::{self, Arp, Frame, HEADERS};
use offpath_lambda_rpc::{FRAGMENT, Failure, Header, Kind, MAX_MESSAGE, Malformed, Station};

const SEED: u64 = 0x1a3b_da00;

fn bytes(random: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    random.fill(&mut bytes);
    bytes
}

fn station(random: &mut Rng) -> Station {
    Station {
        mac: [(); 6].map(|()| random.u8(..)),
        ip: random.u32(..).into(),
        port: random.u16(..),
    }
}

fn udp(from: &Station, to: &Station, payload: &[u8]) -> Vec<u8> {
    [&frame::checked_headers(from, to, [&[], payload]), payload].concat()
}

/// RFC 1071 as it is written. Over sound bytes it gives zero.
fn checksum(bytes: &[u8]) -> u16 {
    let words = bytes.chunks(2).map(|it| u16::from_be_bytes([it[0], *it.get(1).unwrap_or(&0)]));
    !words.fold(0u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

/// Makes the IP checksum right again, so that damage reaches the code behind that check.
fn mend(frame: &mut [u8]) {
    let size = frame.get(14).map_or(0, |byte| usize::from(byte & 0xf) * 4);
    if let Some(ip) = frame.get_mut(14..14 + size.max(20)) {
        ip[10..12].fill(0);
        let sum = checksum(ip);
        ip[10..12].copy_from_slice(&sum.to_be_bytes());
    }
}

#[test]
fn what_is_written_is_read_back_with_right_checksums() {
    let mut random = Rng::with_seed(SEED);
    for length in (0..200).chain([FRAGMENT, frame::MAX_PAYLOAD]) {
        let (from, to) = (station(&mut random), station(&mut random));
        for payload in [bytes(&mut random, length), vec![0xff; length]] {
            let mut frame = udp(&from, &to, &payload);
            assert_eq!(checksum(&frame[14..34]), 0);
            let pseudo = [&frame[26..34], &[0, 17], &frame[38..40], &frame[34..]].concat();
            assert_eq!(checksum(&pseudo), 0);

            // Ethernet pads a short frame.
            frame.resize(frame.len().max(60), 0xaa);
            let Ok(Frame::Udp(udp)) = frame::parse(&frame) else { panic!("{length}") };
            assert_eq!((udp.from, udp.to, udp.payload), (from, to, &payload[..]));
            assert!(udp.is_intact());
        }
    }
}

#[test]
fn ip_options_are_skipped_and_fragments_left_alone() {
    let mut random = Rng::with_seed(SEED);
    let plain = udp(&station(&mut random), &station(&mut random), b"hello");
    let mut with_options = [&plain[..34], &[1; 4], &plain[34..]].concat();
    with_options[14] += 1;
    with_options[17] += 4;
    mend(&mut with_options);
    assert_eq!(frame::parse(&with_options), frame::parse(&plain));

    for flags in [[0x20, 0], [0, 1]] {
        let mut fragment = plain.clone();
        fragment[20..22].copy_from_slice(&flags);
        mend(&mut fragment);
        assert_eq!(frame::parse(&fragment), Ok(Frame::Other));
    }
}

#[test]
fn no_cut_and_no_flipped_bit_passes_as_a_datagram() {
    let mut random = Rng::with_seed(SEED);
    let sound = udp(&station(&mut random), &station(&mut random), &bytes(&mut random, 41));
    for length in 0..sound.len() {
        assert!(frame::parse(&sound[..length]).is_err(), "{length}");
    }
    // Ethernet's own check covers its addresses.
    for bit in 12 * 8..sound.len() * 8 {
        let mut frame = sound.clone();
        frame[bit / 8] ^= 1 << (bit % 8);
        assert!(!matches!(frame::parse(&frame), Ok(Frame::Udp(it)) if it.is_intact()), "{bit}");
    }
}

#[test]
fn malformed_packets_never_panic() {
    let mut random = Rng::with_seed(SEED);
    let mut reached = std::collections::BTreeSet::new();
    for _ in 0..100_000 {
        let (from, to) = (station(&mut random), station(&mut random));
        let length = random.usize(..24);
        let call = [&Header::request(7, 1, length).encode(), &bytes(&mut random, length)[..]];
        let mut frame = match random.u8(..8) {
            0 => bytes(&mut random, 4 * length),
            1 => Arp { is_request: true, from, to }.encode().into(),
            _ => udp(&from, &to, &call.concat()),
        };
        for _ in 0..random.usize(..4).min(frame.len()) {
            let (at, any) = (random.usize(..frame.len()), random.u8(..));
            frame[at] = [0, 0xff, frame[at].wrapping_add(1), any][random.usize(..4)];
        }
        if random.u8(..4) == 0 {
            frame.resize(random.usize(..2 * HEADERS), 0);
        }
        if frame.get(12..14) == Some(&[8, 0]) && random.bool() {
            mend(&mut frame);
        }
        let kind = |error: Malformed| format!("{error:?}").split('(').next().unwrap().to_owned();
        reached.insert(match frame::parse(&frame) {
            Ok(Frame::Udp(udp)) => match Header::decode(udp.payload) {
                Ok((header, body)) => {
                    assert_eq!([&header.encode(), body].concat(), udp.payload);
                    format!("call, intact: {}", udp.is_intact())
                }
                Err(error) => format!("header: {}", kind(error)),
            },
            Ok(Frame::Arp(_)) => "arp".into(),
            Ok(Frame::Other) => "other".into(),
            Err(error) => format!("frame: {}", kind(error)),
        });
    }
    assert_eq!(reached.len(), 12, "the damage must reach every outcome: {reached:?}");
}

#[test]
fn the_header_has_the_documented_layout() {
    let header = Header { stamp: 3, round: 4, flags: Header::HTTP, ..Header::request(1, 2, 5) };
    let wire = b"\xce\xbb\x01\x01\x01\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x05\0\0\0\0\0\x04\x01hello";
    assert_eq!(Header::decode(wire), Ok((header, &b"hello"[..])));
}

#[test]
fn a_packet_must_lie_within_its_message() {
    let decode = |length, index, body| {
        let header = Header { index, ..Header::request(1, 2, length) };
        Header::decode(&[&header.encode()[..], &vec![0; body]].concat()).map(|it| it.0.kind)
    };
    assert_eq!(decode(FRAGMENT + 1, 1, 1), Ok(Kind::Request));
    assert_eq!(decode(FRAGMENT + 1, 0, 1), Err(Malformed::Length));
    assert_eq!(decode(FRAGMENT, 1, 0), Err(Malformed::Length));
    assert_eq!(decode(MAX_MESSAGE + 1, 0, FRAGMENT), Err(Malformed::Length));
}

#[test]
fn failures_keep_their_codes() {
    for code in (1..=14).chain([404]) {
        assert_eq!(Failure::from_code(code).code(), code);
    }
    assert_eq!([0, 99, u32::MAX].map(Failure::from_code), [Failure::Failed; 3]);
}
