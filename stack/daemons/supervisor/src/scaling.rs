//! The master's two decisions: how many workers should serve, and who gives connections to whom.

use offpath_control::assignment::{Load, WorkerId};
use offpath_manifest::Workers;

/// A worker that is less busy than this has nothing to gain from giving connections away.
const IDLE: f64 = 0.05;

/// NADINO's hysteresis (§3.6). `utilisation` is the mean over a period, as a share of a core.
pub(crate) fn wanted(settings: &Workers, serving: WorkerId, utilisation: f64) -> WorkerId {
    let percent = 100.0 * utilisation;
    let more = WorkerId::from(percent > settings.add_above.into());
    let fewer = WorkerId::from(percent < settings.retire_below.into());
    (serving + more - fewer).clamp(settings.min, settings.most())
}

/// For each worker, to whom it should give how many connections, so that each ends with an equal
/// share of the lively ones. Idle connections cost nothing, and stay where they are.
pub(crate) fn level(loads: &[Load]) -> Vec<Vec<(WorkerId, u32)>> {
    let total: u32 = loads.iter().map(|load| load.lively).sum();
    let share = total.div_ceil(loads.len() as u32);
    let mut room: Vec<_> = loads.iter().map(|load| share.saturating_sub(load.lively)).collect();
    let gifts = |giver: &Load| {
        let mut surplus = giver.lively.saturating_sub(share);
        // The counts waver, and connections would be passed to and fro for nothing.
        if surplus <= share / 8 || giver.utilisation() < IDLE {
            return Vec::new();
        }
        let gift = |(taker, room): (WorkerId, &mut u32)| {
            let count = surplus.min(*room);
            (surplus, *room) = (surplus - count, *room - count);
            (count > 0).then_some((taker, count))
        };
        (0..).zip(&mut room).filter_map(gift).collect()
    };
    loads.iter().map(gifts).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_worker_comes_above_60_percent_and_one_goes_below_30() {
        let mut settings = Workers::default();
        (settings.min, settings.max) = (2, Some(4));
        let after = |serving, utilisation| wanted(&settings, serving, utilisation);
        assert_eq!([0.29, 0.31, 0.59, 0.61, 1.0].map(|it| after(3, it)), [2, 3, 3, 4, 4]);
        assert_eq!((after(2, 0.0), after(4, 1.0)), (2, 4));
    }

    #[test]
    fn lively_connections_are_levelled_unless_that_would_gain_little() {
        let gifts = |counts: &[u32], useful| {
            let load = |&lively| Load { lively, useful, elapsed: 100, ..Load::default() };
            level(&Vec::from_iter(counts.iter().map(load)))
        };
        assert_eq!(gifts(&[60, 0, 0], 50), [vec![(1, 20), (2, 20)], vec![], vec![]]);
        assert_eq!(gifts(&[30, 0, 30], 50), [vec![(1, 10)], vec![], vec![(1, 10)]]);
        assert_eq!(gifts(&[0, 2], 50), [vec![], vec![(0, 1)]]);
        for (counts, useful) in [([1, 0], 50), ([2, 1], 50), ([53, 47], 50), ([60, 0], 1)] {
            assert!(gifts(&counts, useful).iter().all(Vec::is_empty), "{counts:?}");
        }
    }
}
