use offpath_wire::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[test]
fn descriptor_bytes_are_fixed() {
    let descriptor = Descriptor {
        len: 2,
        buffer: BufferRef { index: 0x0304, generation: 0x0506 },
        id: 0x0708_090a,
        peer: 0x0b0c,
        ttl: Ttl::from_nanos(13_000_000),
        ..Descriptor::new(Kind::Request)
    };
    assert_eq!(descriptor.to_bytes(), [1, 1, 0, 0, 4, 3, 6, 5, 10, 9, 8, 7, 12, 11, 13, 0]);
}

#[test]
fn header_bytes_are_fixed() {
    let source = Address { tenant: 1, function: 2, instance: 3, epoch: 4 };
    let destination = Address { tenant: 5, function: 6, instance: 7, epoch: 8 };
    let header = Header {
        status: Err(Error::Denied),
        len: 0x0102,
        ttl: Ttl::from_nanos(10_000_000),
        buffer: BufferRef { index: 11, generation: 12 },
        grant: Grant { tenant: 13, requests: 14, replies: 15 },
        ..Header::new(Kind::Done, source, destination, 9)
    };
    let mut bytes = [
        4, 4, 7, 0, 2, 1, 0, 0, 1, 0, 2, 0, 3, 0, 0, 0, 4, 0, 0, 0, 5, 0, 6, 0, 7, 0, 0, 0, 8, 0,
        0, 0, 9, 0, 0, 0, 10, 0, 11, 0, 12, 0, 13, 0, 14, 0, 15, 0,
    ];
    assert_eq!(header.to_bytes(), bytes);
    assert_eq!(Header::from_bytes(&bytes), Ok(header));
    bytes[0] = 1;
    assert_eq!(Header::from_bytes(&bytes), Err(Malformed::Version(1)));
}

#[test]
fn a_late_answer_misses_the_call_that_took_its_slot() {
    let mut calls = Calls::default();
    let first = calls.open("first", 10).unwrap();
    calls.close(first);
    let second = calls.open("second", 20).unwrap();
    assert_eq!(slot_of(first), slot_of(second));
    assert_eq!(calls.close(first), None);
    assert_eq!(calls.expired(19), []);
    assert_eq!(calls.expired(20), [second]);
    assert_eq!(calls.expired(21), []);
    assert_eq!(calls.close(second), Some("second"));
}

#[test]
fn the_call_table_is_bounded() {
    let mut calls = Calls::default();
    assert!((0..MAX_CALLS).all(|_| calls.open((), 0).is_some()));
    assert_eq!(calls.open((), 0), None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4096, ..Default::default() })]

    #[test]
    fn whatever_decodes_encodes_the_same(bytes: [u8; 16]) {
        if let Ok(descriptor) = Descriptor::from_bytes(bytes) {
            prop_assert_eq!(descriptor.to_bytes(), bytes);
        }
    }

    #[test]
    fn a_ttl_is_never_short_and_never_much_too_long(nanos in 0..=MAX_TTL.as_nanos() as u64) {
        let carried = Ttl::from_nanos(nanos).as_nanos();
        prop_assert!(carried >= nanos && carried - nanos < 1_000_000.max(nanos / 250));
    }

    #[test]
    fn buffers_never_overlap(buffers in 2..=MAX_BUFFERS, buffer_size in 1..=MAX_BUFFER_SIZE) {
        let layout = Layout { buffers, buffer_size };
        let size = u64::from(buffer_size);
        prop_assert!(layout.offset(0) >= 8 * (Layout::HEADER_WORDS as u64 + u64::from(buffers)));
        prop_assert!(layout.offset(0) + size <= layout.offset(1));
        prop_assert!(layout.offset((buffers - 1) as u16) + size <= layout.total_bytes());
    }
}
