use offpath_pool::{Dma, ENGINE, Holder, Pool, State};
use offpath_wire::{BufferRef, Error, Layout};

fn pool() -> (Pool, Holder, Holder) {
    let pool = Pool::create("test", Layout { buffers: 4, buffer_size: 100 }, true).unwrap();
    (pool.clone(), Holder::new(pool.clone(), pool.admit()), Holder::new(pool.clone(), pool.admit()))
}

#[test]
fn a_pool_runs_out_and_recovers() {
    let (pool, alice, bob) = pool();
    let held: Vec<_> = (0..4).map(|_| alice.alloc().unwrap()).collect();
    assert_eq!(bob.alloc().unwrap_err(), Error::Exhausted);
    drop(held);
    assert_eq!(pool.taken(), 0);
    assert!(bob.alloc().is_ok());
}

#[test]
fn an_append_that_does_not_fit_changes_nothing() {
    let mut buffer = pool().1.alloc().unwrap();
    buffer.append(&[1; 99]).unwrap();
    assert_eq!(buffer.append(&[2; 2]), Err(Error::TooLarge));
    assert_eq!(&buffer[..], [1; 99]);
}

#[test]
fn only_the_named_receiver_can_claim_and_only_once() {
    let (_, alice, bob) = pool();
    let handed = alice.alloc().unwrap().hand_to(bob.id());
    assert!(alice.claim(alice.id(), handed, 0).is_none());
    assert!(bob.claim(ENGINE, handed, 0).is_none());
    assert!(bob.claim(alice.id(), handed, 101).is_none());
    assert!(bob.claim(alice.id(), BufferRef { index: 4, ..handed }, 0).is_none());
    let claimed = bob.claim(alice.id(), handed, 100);
    assert!(claimed.is_some() && bob.claim(alice.id(), handed, 100).is_none());
}

#[test]
fn reclaiming_voids_old_descriptors_and_copies_under_way() {
    let (pool, alice, bob) = pool();
    let dma = Dma::new(pool.clone());
    let old = alice.alloc().unwrap().hand_to(ENGINE);
    assert!(dma.is_still_sent(old));
    pool.reclaim(|state| matches!(state, State::Handed { to: ENGINE, .. }));
    let new = alice.alloc().unwrap().hand_to(ENGINE);
    assert_eq!(new.index, old.index);
    assert!(!dma.is_still_sent(old) && bob.claim(ENGINE, old, 0).is_none());
    pool.release_from_engine(old);
    assert!(bob.claim(ENGINE, new, 0).is_some());
}

#[test]
fn a_release_loses_to_a_claim() {
    let (pool, alice, bob) = pool();
    let handed = alice.alloc().unwrap().hand_to(ENGINE);
    let _claimed = bob.claim(ENGINE, handed, 0).unwrap();
    pool.release_from_engine(handed);
    assert_eq!(pool.taken(), 1);
}

#[test]
fn threads_never_share_a_buffer() {
    let (pool, ..) = pool();
    std::thread::scope(|scope| {
        for mark in 1..=3u8 {
            let pool = &pool;
            scope.spawn(move || {
                let holder = Holder::new(pool.clone(), pool.admit());
                for mut buffer in (0..20_000).filter_map(|_| holder.alloc().ok()) {
                    buffer.append(&[mark; 100]).unwrap();
                    assert_eq!(std::hint::black_box(&buffer[..]), [mark; 100]);
                }
            });
        }
    });
    assert_eq!(pool.taken(), 0);
}
