//! Which requests are traced: a share of them all, and those whose `traceparent` asks for it.

use std::time::{SystemTime, UNIX_EPOCH};

use offpath_control::trace::{self, Step};
use offpath_os::clock::{self, Nanos, SECOND};
use offpath_wire::Mark;

/// Any client can ask, so there is a limit to what that costs.
const MOST_EACH_SECOND: u32 = 1000;
const MOST_OPEN: usize = 128;

#[derive(Default)]
pub(crate) struct Traces {
    share: f64,
    /// Whether `begin` has anything to do.
    pub is_watchful: bool,
    /// What the next request's header says, if it has a valid one.
    asked: Option<(String, bool)>,
    /// The current second, and the traces that have begun in it.
    budget: (Nanos, u32),
    /// By their requests' tags.
    open: Vec<(u64, Mark)>,
}

/// Whether its caller has sampled it (W3C Trace Context, §3.2).
fn is_sampled(traceparent: &str) -> Option<bool> {
    let parts = Vec::from_iter(traceparent.splitn(5, '-').take(4));
    let is_hex = |part: &str| part.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
    let is_valid = parts.iter().map(|it| it.len()).eq([2, 32, 16, 2])
        && parts.iter().all(|it| is_hex(it))
        && parts[0] != "ff"
        && parts[1..3].iter().all(|id| id.bytes().any(|it| it != b'0'));
    is_valid.then(|| u8::from_str_radix(parts[3], 16).is_ok_and(|flags| flags & 1 == 1))
}

impl Traces {
    pub fn sample(&mut self, share: f64) {
        (self.share, self.is_watchful) = (share, share > 0.0);
    }

    pub fn hear(&mut self, traceparent: &str) {
        self.asked = is_sampled(traceparent).map(|it| (traceparent[..55].into(), it));
        self.is_watchful = true;
    }

    /// `route` is the manifest's path, as the request's own may hold secrets.
    #[cold]
    pub fn begin(&mut self, tag: u64, route: &str) -> Option<Mark> {
        self.is_watchful = self.share > 0.0;
        let (traceparent, is_wanted) =
            self.asked.take().unwrap_or_else(|| (String::new(), fastrand::f64() < self.share));
        is_wanted.then_some(())?;
        let now = clock::now();
        let begun = if self.budget.0 == now / SECOND { self.budget.1 } else { 0 };
        (begun < MOST_EACH_SECOND).then_some(())?;
        self.budget = (now / SECOND, begun + 1);
        if self.open.len() == MOST_OPEN {
            self.open.remove(0);
        }
        let mark = Mark::new(u32::from_ne_bytes(offpath_os::random()), 0);
        let unix_ns = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, clock::nanos);
        trace::record_at(mark, Step::Read { traceparent, route: route.into(), unix_ns }, now);
        self.open.push((tag, mark));
        Some(mark)
    }

    #[inline]
    pub fn end(&mut self, tag: u64, status: impl FnOnce() -> u16) {
        if let Some(place) = self.open.iter().position(|it| it.0 == tag) {
            trace::record(self.open.remove(place).1, Step::Done { status: status() });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_header_decides() {
        let header = |version, id: &str, flags| {
            format!("{version}-{}-00f067aa0ba902b7-{flags}", id.repeat(32))
        };
        assert_eq!(is_sampled(&header("00", "a", "01")), Some(true));
        assert_eq!(is_sampled(&header("01", "a", "02-more")), Some(false));
        for bad in
            [header("ff", "a", "01"), header("00", "0", "01"), header("00", "é", "01"), "00".into()]
        {
            assert_eq!(is_sampled(&bad), None, "{bad}");
        }
    }
}
