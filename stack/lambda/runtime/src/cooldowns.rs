//! Keeps the core free for other tenants after one has held it for long.
//!
//! A scheduler shares the core only among tenants that have a request waiting. One whose client
//! sends the next on hearing of the last has none at that instant, and would get one short turn
//! for each long one of a lambda that loops. So, as an anticipatory disk scheduler does (Iyer and
//! Druschel, SOSP 2001), the core waits a moment for that next request, until the others have had
//! their share.

use offpath_os::clock::{MILLISECOND, Nanos, SECOND};

/// Shorter turns are left to the scheduler.
const LONG_TURN: Nanos = MILLISECOND;
/// How long the core waits for a tenant's next request.
const ANTICIPATION: Nanos = MILLISECOND;
/// A tenant that has had no turn for this long is owed nothing.
const MEMORY: Nanos = SECOND;

#[derive(Clone, Default)]
struct Tenant {
    /// When its last turn ended.
    served: Option<Nanos>,
    ready_at: Nanos,
}

#[derive(Default)]
pub(crate) struct Cooldowns {
    tenants: Vec<Tenant>,
}

impl Cooldowns {
    pub fn resize(&mut self, tenants: usize) {
        self.tenants.resize(tenants, Tenant::default());
    }

    #[inline]
    pub fn end_turn(
        &mut self,
        tenant: usize,
        length: Nanos,
        now: Nanos,
        weight: impl Fn(usize) -> u32,
    ) {
        self.tenants[tenant].served = Some(now);
        if length >= LONG_TURN {
            let is_active =
                |it: &Tenant| it.served.is_some_and(|then| then + length + MEMORY > now);
            let others =
                self.tenants.iter().enumerate().filter(|(at, it)| *at != tenant && is_active(it));
            let others: u64 = others.map(|(at, _)| u64::from(weight(at))).sum();
            // Another's turn cannot be cut short, so it may have begun late. That counts towards
            // this cooldown, or a heavy tenant would get no more than every other turn.
            let began = now.saturating_sub(length);
            let late = began.saturating_sub(self.tenants[tenant].ready_at).min(length);
            let cooldown = length.saturating_mul(others) / u64::from(weight(tenant));
            self.tenants[tenant].ready_at = now - late + cooldown;
        }
    }

    /// Whether `tenant` must stand back for one that has a request waiting or is about to.
    #[inline]
    pub fn holds(&self, tenant: usize, now: Nanos, is_waiting: impl Fn(usize) -> bool) -> bool {
        let has_claim = |(at, it): (usize, &Tenant)| {
            let is_expected = it.served.is_some_and(|then| now < then + ANTICIPATION);
            now >= it.ready_at && (is_expected || is_waiting(at))
        };
        now < self.tenants[tenant].ready_at && self.tenants.iter().enumerate().any(has_claim)
    }
}
