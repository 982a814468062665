//! Model checks. A lost wake-up leaves a thread asleep for ever, which loom reports as a deadlock.
#![cfg(loom)]

use loom::sync::atomic::AtomicU64;
use loom::sync::{Condvar, Mutex};
use loom::thread;
use offpath_ring::{Duplex, Side, words_needed};
use std::sync::Arc;

/// Like a socket: a ring is remembered until somebody waits for it.
#[derive(Default)]
struct Bell(Mutex<bool>, Condvar);

struct End {
    ring: Duplex<Arc<[AtomicU64]>, 2>,
    ours: Arc<Bell>,
    theirs: Arc<Bell>,
}

impl End {
    fn flush(&mut self) {
        if self.ring.flush() {
            *self.theirs.0.lock().unwrap() = true;
            self.theirs.1.notify_one();
        }
    }

    fn sleep(&mut self, on_progress: bool) {
        if self.ring.arm(on_progress) {
            let mut rung = self.ours.0.lock().unwrap();
            while !*rung {
                rung = self.ours.1.wait(rung).unwrap();
            }
            *rung = false;
        }
        self.ring.disarm();
    }

    fn send(&mut self, value: u64) {
        while !self.ring.push([value, !value]) {
            self.sleep(true);
        }
        self.flush();
    }

    fn recv(&mut self) -> u64 {
        loop {
            if let Some([value, check]) = self.ring.pop() {
                assert_eq!(check, !value, "torn entry");
                self.flush();
                return value;
            }
            self.sleep(false);
        }
    }
}

fn check(capacity: usize, first: fn(&mut End), second: fn(&mut End)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let words: Arc<[AtomicU64]> =
            (0..words_needed(2, capacity)).map(|_| AtomicU64::new(0)).collect();
        let bells = [Arc::new(Bell::default()), Arc::new(Bell::default())];
        let end = |side, ours: usize| End {
            ring: Duplex::new(words.clone(), capacity, side),
            ours: bells[ours].clone(),
            theirs: bells[1 - ours].clone(),
        };
        let mut other = end(Side::Second, 1);
        let peer = thread::spawn(move || second(&mut other));
        first(&mut end(Side::First, 0));
        peer.join().unwrap();
    });
}

#[test]
fn entries_arrive_whole_and_in_order_across_a_wrap() {
    check(
        2,
        |end| (1..=3).for_each(|value| end.send(value)),
        |end| (1..=3).for_each(|value| assert_eq!(end.recv(), value)),
    );
}

#[test]
fn a_producer_that_sleeps_on_a_full_ring_is_woken() {
    check(
        1,
        |end| (1..=2).for_each(|value| end.send(value)),
        |end| (1..=2).for_each(|value| assert_eq!(end.recv(), value)),
    );
}

#[test]
fn a_round_trip_wakes_both_sides() {
    check(
        1,
        |end| {
            end.send(7);
            assert_eq!(end.recv(), 8);
        },
        |end| {
            let value = end.recv();
            end.send(value + 1);
        },
    );
}
