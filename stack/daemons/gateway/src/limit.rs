//! Rate limits that all the gateway's workers keep together, in memory that they share.
//!
//! Each is a token bucket held in one word (GCRA): the time at which the bucket will be full again.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use offpath_manifest::{RateLimit, RoutePlan};
use offpath_os::clock::{self, Nanos};
use offpath_os::shm::Mapping;

pub(crate) struct Limit {
    shared: Rc<Mapping>,
    word: usize,
    /// How long the bucket takes to regain one request, and all of them.
    interval: Nanos,
    depth: Nanos,
}

impl Limit {
    /// `shared` is a hash table of pairs: a bucket's name, then the bucket. Workers number their
    /// routes differently, so the name is made of what the manifest says. A changed limit gets a
    /// new bucket.
    pub fn new(route: &RoutePlan, limit: RateLimit, shared: Rc<Mapping>) -> Self {
        let interval = (clock::nanos(limit.per.0) / u64::from(limit.requests)).max(1);
        let depth = interval.saturating_mul(limit.most_at_once().into());
        let mut hasher = DefaultHasher::new();
        (&route.path, &route.methods, interval, depth).hash(&mut hasher);
        let (name, pairs) = (hasher.finish().max(1), shared.len() / 2);
        let home = name as usize % pairs;
        let is_ours = |pair: &usize| {
            let claimed = shared[2 * pair].compare_exchange(0, name, Relaxed, Relaxed);
            claimed.is_ok() || claimed == Err(name)
        };
        // Only thousands of changes fill the table. Two limits then share a bucket, which errs on
        // the strict side.
        let pair = (home..pairs).chain(0..home).find(is_ours).unwrap_or(home);
        Self { word: 2 * pair + 1, shared, interval, depth }
    }

    /// Takes one request out of the bucket, or says how long it is until there will be one.
    pub fn take(&self, now: Nanos) -> Result<(), Nanos> {
        let after = |full_at: Nanos| full_at.max(now).saturating_add(self.interval);
        let fits = |full_at| Some(after(full_at)).filter(|it| it - now <= self.depth);
        let taken = self.shared[self.word].fetch_update(Relaxed, Relaxed, fits);
        taken.map(drop).map_err(|full_at| after(full_at) - now - self.depth)
    }
}
