//! One connection in two copies of a region, for a host and a DPU with no memory in common.
//!
//! Each broker acts for the far end in its own copy. It copies what the near end has written to the
//! same place in the other copy, and then sends a [`Snapshot`]. A program goes on without waiting
//! for that. But the kernel's bytes and FIN can overtake a snapshot, so a program that meets those
//! first [catches up](Endpoint::catch_up).

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::thread::{Timespec, futex};

use crate::endpoint::answer;
use crate::header::Flag;
use crate::{BLOCK, Endpoint, Signs, lock};

const SPAN: u64 = BLOCK as u64;
/// The bit of `flags` after those of the signs.
const IS_WRITING: u64 = 1 << 10;
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// All that an end shows its peer. Counts only grow and signs are only raised, so one snapshot
/// stands for all before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    pub flags: u64,
    pub kernel_sent: u64,
    pub written: u64,
    pub read: u64,
    /// How much of its output has been read, or moved to the kernel.
    pub taken: u64,
    /// The number of its last question.
    pub question: u32,
}

impl Snapshot {
    /// Reading within a block makes no room, so that alone is not worth a message.
    pub fn is_news_since(&self, earlier: &Self) -> bool {
        let gist = |it: &Self| Self {
            read: it.read / SPAN,
            flags: it.flags & !IS_WRITING,
            taken: 0,
            ..*it
        };
        gist(self) != gist(earlier)
    }
}

/// In the order in which they may be seen: one that follows from another comes after it.
fn flags(it: &Signs) -> [&Flag; 10] {
    [
        &it.present,
        &it.attached,
        &it.joined,
        &it.switched,
        &it.has_escaped,
        &it.may_have_escaped,
        &it.has_shut,
        &it.returning,
        &it.sealed,
        &it.has_left,
    ]
}

impl Endpoint {
    /// Whether its peer may be in another copy of the region.
    #[inline]
    pub fn is_mirrored(&self) -> bool {
        self.region.layout().is_mirrored
            && !self.region.header(self.lease.slot).is_together.is_raised()
    }

    /// For the broker, once both ends have come to it.
    pub fn stop_mirroring(&self) {
        self.region.header(self.lease.slot).is_together.raise();
        self.end_waits();
    }

    /// Has the other side take this end's state, and then send its peer's.
    pub fn ask_other_side(&self) -> u32 {
        self.end().questions.fetch_add(1, SeqCst).wrapping_add(1)
    }

    /// Returns once the peer can see all that this end has done, and this end all that the peer had
    /// done by then. If the brokers are given up on, the connection is reset.
    pub fn catch_up(&self, ring: impl Fn(), mut has_hope: impl FnMut() -> bool) {
        let (question, answers) = (self.ask_other_side(), &self.end().answers);
        ring();
        while self.is_current() && self.is_mirrored() {
            let answered = answers.load(SeqCst);
            if answered.wrapping_sub(question) as i32 >= 0 {
                return;
            }
            let waited = futex::wait(answers, futex::Flags::empty(), answered, Some(&NAP));
            if waited.is_err() && !has_hope() && self.is_current() {
                self.region.revoke(self.lease.slot);
            }
        }
    }

    /// The other side has answered that question, in a snapshot that has been applied.
    pub fn note_answer(&self, question: u32) {
        if self.end().answers.swap(question, SeqCst) != question {
            self.end_waits();
        }
    }

    fn end_waits(&self) {
        let _ = futex::wake(&self.end().answers, futex::Flags::empty(), i32::MAX as u32);
    }

    /// Asks this end to ring when it next writes or makes room. Take a snapshot afterwards.
    pub fn watch_for_peer(&self) {
        let peer = self.other();
        peer.ask_for_data();
        peer.ask_for_room();
    }

    /// Signs are read before counts and applied after them, so none is seen ahead of its counts.
    pub fn snapshot(&self) -> Snapshot {
        let question = self.end().questions.load(SeqCst);
        let is_writing = self.end().write_lock.load(SeqCst) != 0;
        let signs = flags(self.signs()).into_iter().enumerate().rev();
        let mut flags = signs.fold(0, |all, (bit, it)| all | u64::from(it.is_raised()) << bit);
        let taken = self.peer().read.bytes.load(SeqCst);
        let written = self.own().written.bytes.load(SeqCst);
        // It may have switched since its signs were read.
        flags |= u64::from(self.signs().switched.is_raised()) << 3;
        Snapshot {
            flags: flags | if is_writing { IS_WRITING } else { 0 },
            kernel_sent: self.signs().kernel_sent.load(SeqCst),
            written,
            read: self.consumed(),
            taken,
            question,
        }
    }

    /// The parts of the region that must be copied for that stretch of this end's output.
    pub fn places_of(&self, output: Range<u64>, mut each: impl FnMut(Range<usize>)) {
        let map = self.region.block_map(self.lease.slot, self.role());
        let mut position = output.start.max(output.end.saturating_sub(map.len() as u64 * SPAN));
        while position < output.end {
            let (number, offset) = (position / SPAN, position % SPAN);
            if offset == 0 {
                let entry = self.region.word_offset(&map[(number % map.len() as u64) as usize]);
                each(entry..entry + size_of::<u32>());
            }
            let start = self.region.block_offset(self.block(self.role(), number)) + offset as usize;
            let len = (output.end - position).min(SPAN - offset);
            each(start..start + len as usize);
            position += len;
        }
    }

    /// Does in this copy what the peer has done in the other. Returns whether the connection has
    /// taken a step on its way back to the kernel. `ring` must wake this end.
    pub fn apply(&self, theirs: &Snapshot, ring: impl Fn()) -> bool {
        let (peer, signs) = (self.other(), self.peer_signs());
        let progress = || {
            (signs.returning.is_raised(), signs.sealed.is_raised(), signs.kernel_sent.load(SeqCst))
        };
        let before = progress();
        let pass = |reader: &Self, to: u64, ring: &dyn Fn()| {
            let count = to.saturating_sub(reader.consumed()).min(reader.unread() as u64);
            if count > 0 {
                reader.consume(count as usize, ring);
            }
        };
        let raise = |wanted: u64| {
            let all = flags(signs).into_iter().enumerate();
            all.filter(|(bit, _)| wanted >> bit & 1 == 1).for_each(|(_, it)| _ = it.raise());
        };
        pass(&peer, theirs.read, &ring);
        signs.kernel_sent.fetch_max(theirs.kernel_sent, SeqCst);
        // Up to `switched`, which a writer raises before its first byte.
        raise(theirs.flags & 0b1111);
        let has_input = peer.own().written.bytes.fetch_max(theirs.written, SeqCst) < theirs.written;
        pass(self, theirs.taken, &|| ());
        let holder = if theirs.flags & IS_WRITING == 0 { 0 } else { lock::OUTSIDER };
        peer.end().write_lock.store(holder, Relaxed);
        raise(theirs.flags);
        if has_input {
            answer(&self.signs().asked_data, &peer.end().answered_data, &ring);
        }
        let has_stepped = self.is_returning() && progress() != before;
        if has_stepped {
            ring();
        }
        has_stepped
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::fs::File;
    use std::mem::MaybeUninit;
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use super::*;
    use crate::{Layout, Lease, Region, Role};

    struct Side {
        memory: File,
        end: Endpoint,
        sent: u64,
        rings: Cell<u32>,
    }

    fn connection() -> [Side; 2] {
        let layout =
            Layout { slots: 1, record: 2, arena: 8, quota: 4, sides: 2, is_mirrored: true };
        let lease = Lease { slot: 0, generation: 1 };
        Role::BOTH.map(|role| {
            let memory = File::from(offpath_os::shm::create("test", layout.size()).unwrap());
            let region = Arc::new(Region::map(&memory, layout).unwrap());
            region.open_as(lease);
            let end = Endpoint::new(region, lease, role, role as u32).unwrap();
            Side { memory, end, sent: 0, rings: Cell::new(0) }
        })
    }

    fn ship(from: &mut Side, to: &Side) -> bool {
        let snapshot = from.end.snapshot();
        from.end.places_of(from.sent..snapshot.written, |place| {
            let mut bytes = vec![0; place.len()];
            from.memory.read_exact_at(&mut bytes, place.start as u64).unwrap();
            to.memory.write_all_at(&bytes, place.start as u64).unwrap();
        });
        from.sent = snapshot.written;
        to.end.apply(&snapshot, || to.rings.set(to.rings.get() + 1))
    }

    #[test]
    fn a_stream_longer_than_its_memory_arrives_whole_and_gives_its_blocks_back() {
        let [mut a, mut b] = connection();
        let text = Vec::from_iter((0..500_000u32).flat_map(u32::to_le_bytes));
        let (mut written, mut arrived, mut piece) = (0, Vec::new(), [MaybeUninit::uninit(); 9999]);
        while arrived.len() < text.len() {
            written += a.end.write([&text[written..text.len().min(written + 150_001)]], || ());
            ship(&mut a, &b);
            while let count @ 1.. = b.end.peek(0, &mut piece) {
                #[allow(unsafe_code)]
                // SAFETY: `peek` has filled that many.
                arrived.extend_from_slice(unsafe { piece[..count].assume_init_ref() });
                b.end.consume(count, || ());
            }
            ship(&mut b, &a);
        }
        assert!(arrived == text && a.end.unread_by_peer() == 0);
        assert!(a.end.region.lent() <= 1 && b.end.region.lent() == 0);
    }

    #[test]
    fn an_end_is_rung_for_input_that_it_has_asked_for_and_for_a_return() {
        let [mut a, b] = connection();
        let mut rings_after = |act: &dyn Fn(&Endpoint)| {
            act(&a.end);
            (ship(&mut a, &b), b.rings.take())
        };
        let write = |it: &Endpoint| _ = it.write([&b"x"[..]], || ());
        assert_eq!(rings_after(&write), (false, 0));
        b.end.ask_for_data();
        assert_eq!(rings_after(&write), (false, 1));
        assert_eq!(rings_after(&|it| _ = it.signs().returning.raise()), (true, 1));
        assert_eq!(rings_after(&|_| ()), (false, 0));
    }

    #[test]
    fn catching_up_ends_with_the_answer_or_in_a_reset() {
        let [a, _] = connection();
        a.end.catch_up(|| a.end.note_answer(a.end.snapshot().question), || unreachable!());
        assert!(a.end.is_current());
        a.end.catch_up(|| (), || false);
        assert!(!a.end.is_current());
    }
}
