use std::cell::Cell;

use super::*;
use crate::Layout;

fn region(layout: Layout) -> Arc<Region> {
    let memory = offpath_os::shm::create("test", layout.size()).unwrap();
    Arc::new(Region::map(memory, layout).unwrap())
}

fn connect(region: &Arc<Region>, slot: u32) -> [Endpoint; 2] {
    let lease = region.open(slot);
    let side = |role| role as u32 % region.layout().sides;
    Role::BOTH.map(|role| Endpoint::new(region.clone(), lease, role, side(role)).unwrap())
}

#[allow(unsafe_code)]
fn read(end: &Endpoint, most: usize, ring: impl Fn()) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(most);
    loop {
        let wanted = most - bytes.len();
        let count = end.peek(0, &mut bytes.spare_capacity_mut()[..wanted]);
        if count == 0 {
            return bytes;
        }
        // SAFETY: `peek` filled that many.
        unsafe { bytes.set_len(bytes.len() + count) };
        end.consume(count, &ring);
    }
}

fn fill(end: &Endpoint) -> usize {
    end.write([&[1; 32 * BLOCK][..]], || ()) / BLOCK
}

const SMALL: Layout =
    Layout { slots: 3, record: 2, arena: 6, quota: 4, sides: 1, is_mirrored: false };

#[test]
fn quotas_bound_a_writer_and_a_spent_arena_stops_nobody() {
    let region = region(SMALL);
    let [first, second, third] = [0, 1, 2].map(|slot| connect(&region, slot));
    assert_eq!([&first, &second, &third].map(|ends| fill(&ends[0])), [6, 4, 2]);
    assert!(!third[0].has_room());
    read(&third[1], BLOCK, || ());
    assert!(third[0].has_room());
    assert_eq!(fill(&third[0]), 1);

    region.reclaim(0);
    assert!(!first[0].is_current());
    assert_eq!((region.lent(), fill(&third[0])), (2, 4));
}

#[test]
fn each_side_borrows_only_from_its_share() {
    let region = region(Layout { sides: 2, ..SMALL });
    let [first, second] = [0, 1].map(|slot| connect(&region, slot));
    assert_eq!([&first[0], &second[0], &second[1]].map(fill), [5, 2, 5]);
}

#[test]
fn a_peer_is_rung_once_and_only_if_it_asked() {
    let [client, server] = connect(&region(SMALL), 0);
    let rings = Cell::new(0);
    let ring = || rings.set(rings.get() + 1);
    client.write([&b"a"[..]], ring);
    assert_eq!(rings.take(), 0);
    server.ask_for_data();
    client.write([&[0; 9 * BLOCK][..]], ring);
    assert_eq!(rings.take(), 1);

    client.ask_for_room();
    read(&server, BLOCK, ring);
    assert_eq!((rings.take(), client.has_room()), (0, false));
    read(&server, 3 * BLOCK, ring);
    assert_eq!((rings.take(), client.has_room()), (1, true));
}

#[test]
fn streams_that_compete_for_the_arena_keep_their_bytes() {
    let region = region(SMALL);
    std::thread::scope(|scope| {
        for slot in 0..SMALL.slots {
            let [client, server] = connect(&region, slot);
            let mut random = fastrand::Rng::with_seed(slot.into());
            let mut sent = vec![0; 100 * BLOCK + 17];
            random.fill(&mut sent);
            let (expected, mut sizes) = (sent.clone(), random.fork());
            scope.spawn(move || {
                let mut rest = &sent[..];
                while !rest.is_empty() {
                    let some = &rest[..random.usize(1..5 * BLOCK).min(rest.len())];
                    rest = &rest[client.write(some.chunks(random.usize(500..BLOCK)), || ())..];
                    std::thread::yield_now();
                }
            });
            scope.spawn(move || {
                let mut received = Vec::new();
                while received.len() < expected.len() {
                    received.extend(read(&server, sizes.usize(1..3 * BLOCK), || ()));
                    std::thread::yield_now();
                }
                assert!(received == expected);
            });
        }
    });
    assert!(region.lent() <= SMALL.slots as usize, "only an unfinished block may still be held");
}

#[test]
fn a_scribbled_header_reaches_no_other_record() {
    let region = region(SMALL);
    let ([client, server], bystander) = (connect(&region, 0), connect(&region, 1));
    bystander[0].write([&b"secret"[..]], || ());
    client.write([&[b'p'; 64][..]], || ());
    for block in [SMALL.record_start(1, Role::Client) as u32, u32::MAX] {
        region.block_map(0, Role::Client)[0].store(block, Relaxed);
        server.own().read.bytes.store(0, Relaxed);
        assert_eq!(read(&server, 100, || ()), [b'p'; 64]);
    }
    client.own().written.bytes.store(u64::MAX / 2, Relaxed);
    assert_eq!(read(&server, 100, || ()), b"");
}

#[test]
fn short_writes_arrive_whole_while_their_preview_changes() {
    let [client, server] = connect(&region(SMALL), 0);
    let message = |number: u32| number.to_le_bytes().repeat(1 + number as usize % 13);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..50_000 {
                while !client.has_room() {
                    std::thread::yield_now();
                }
                client.write([&message(number)[..]], || ());
            }
        });
        for expected in (0..50_000).map(message) {
            while server.unread() == 0 {
                std::thread::yield_now();
            }
            assert_eq!(read(&server, expected.len(), || ()), expected);
        }
    });
}
