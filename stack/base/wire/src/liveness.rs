//! What a caller knows of one instance: how much that owes it, and whether it has fallen silent.
//!
//! A call that expires proves nothing, since a handler may be waiting for something else. So the
//! caller then sends a [`Kind::Probe`](crate::Kind), which a loop that still turns answers at once.

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;
/// A healthy instance answers a probe well within this.
const DOUBT: u64 = 100 * MILLISECOND;
/// A quick instance that answers nothing for this long has met a slow request.
const STALL: u64 = MILLISECOND / 2;

#[derive(Clone, Copy, Debug, Default)]
pub struct Liveness {
    /// Calls that it has not answered, whether or not anybody still waits for them.
    owed: u32,
    silence: Option<Silence>,
    /// Whether it has said that it takes requests. Until then it may still fail to start.
    pub is_serving: bool,
    /// How many calls it says it can answer in about the time that waking a sibling takes.
    pub batch: u32,
    /// When it last answered, or was called while idle.
    progressed: u64,
}

#[derive(Clone, Copy, Debug)]
struct Silence {
    since: u64,
    report_at: u64,
}

impl Liveness {
    #[inline]
    pub fn called(&mut self, now: u64) {
        if self.owed == 0 {
            self.progressed = now;
        }
        self.owed = self.owed.saturating_add(1);
    }

    #[inline]
    pub fn answered(&mut self, now: u64) {
        (self.owed, self.silence, self.progressed) = (self.owed.saturating_sub(1), None, now);
    }

    pub fn is_idle(&self) -> bool {
        self.owed == 0
    }

    /// Whether a call is better off waiting here than waking another instance.
    #[inline]
    pub(crate) fn takes_more(&self, now: u64) -> bool {
        self.owed < self.batch
            && self.silence.is_none()
            && (self.owed == 0 || now < self.progressed + STALL)
    }

    /// It has answered a probe.
    pub fn heard(&mut self) {
        self.silence = None;
    }

    /// Notes that a call has expired. Returns whether to send a probe.
    pub fn expired(&mut self, now: u64) -> bool {
        let is_first = self.silence.is_none();
        self.silence.get_or_insert(Silence { since: now, report_at: now + SECOND });
        is_first
    }

    /// Of a function's instances, the lowest gets the next call.
    #[inline]
    pub fn rank(&self) -> (bool, bool, u32) {
        (self.silence.is_some(), !self.is_serving, self.owed)
    }

    /// Unread calls hold buffers, so a silent instance gets only an eighth of a pool of `buffers`.
    #[inline]
    pub fn has_room(&self, buffers: u32, now: u64) -> bool {
        self.silence.is_none_or(|it| self.owed < buffers.div_ceil(8) || now < it.since + DOUBT)
    }

    #[inline]
    pub fn report_at(&self) -> u64 {
        self.silence.map_or(u64::MAX, |it| it.report_at)
    }

    /// Once a second while a probe is unanswered: for how many seconds it has been.
    #[inline]
    pub fn report(&mut self, now: u64) -> Option<u16> {
        let silence = self.silence.as_mut().filter(|it| now >= it.report_at)?;
        silence.report_at = now + SECOND;
        Some(((now - silence.since) / SECOND).try_into().unwrap_or(u16::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owing(calls: u32) -> Liveness {
        Liveness { owed: calls, is_serving: true, ..Liveness::default() }
    }

    #[test]
    fn a_silent_instance_comes_after_the_busiest_until_it_answers_its_probe() {
        let (mut silent, busy) = (owing(1), owing(500));
        assert!(silent.expired(0));
        assert!(!silent.expired(5), "one probe is enough");
        assert!(silent.rank() > busy.rank());
        silent.heard();
        assert!(silent.rank() < busy.rank());
    }

    #[test]
    fn only_a_lasting_silence_limits_what_an_instance_holds() {
        let mut instance = owing(128);
        assert!(instance.has_room(1024, 0));
        instance.expired(0);
        assert!(instance.has_room(1024, MILLISECOND));
        assert!(!instance.has_room(1024, SECOND));
        assert!(instance.has_room(2048, SECOND));
    }

    #[test]
    fn a_silence_is_reported_once_a_second() {
        let mut instance = owing(1);
        instance.expired(0);
        let reports = (0..35).filter_map(|tenth| instance.report(tenth * SECOND / 10));
        assert_eq!(Vec::from_iter(reports), [1, 2, 3]);
        instance.answered(0);
        assert_eq!(instance.report(9 * SECOND), None);
    }
}
