//! Sharing several units among up to 128 flows.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use offpath_sched::{Scheduler, Time, UnitPolicy, Wlbvt};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Clone, Copy, Debug, Default)]
struct Served {
    jobs: u64,
    time: Time,
    /// The most jobs of others that started between two of its own, or after its last.
    passed_over: u64,
}

/// Starts `jobs` jobs of flows that always have more, keeping every unit busy.
fn saturate(it: &mut dyn Scheduler, costs: &[Time], units: u32, jobs: u64) -> Vec<Served> {
    (0..2 * costs.len()).for_each(|job| it.arrive(job / 2, 0));
    let (mut served, mut last) = (vec![Served::default(); costs.len()], vec![0; costs.len()]);
    let (mut running, mut now) = (BinaryHeap::new(), 0);
    for job in 0..jobs {
        if running.len() == units as usize {
            let Reverse((end, flow)) = running.pop().unwrap();
            now = end;
            it.charge(flow, costs[flow], now);
            it.finish(flow, now);
        }
        let flow = it.pick(now).expect("a unit is idle with jobs waiting");
        it.arrive(flow, now);
        running.push(Reverse((now + costs[flow], flow)));
        served[flow].jobs += 1;
        served[flow].time += costs[flow];
        served[flow].passed_over = served[flow].passed_over.max(job - last[flow]);
        last[flow] = job;
    }
    for (served, last) in served.iter_mut().zip(last) {
        served.passed_over = served.passed_over.max(jobs - last);
    }
    served
}

/// How far the flow that is furthest from its weighted share is from it, as a fraction of it.
fn worst_error(amounts: impl Iterator<Item = u64> + Clone, weights: &[u32]) -> f64 {
    let each = amounts.clone().sum::<u64>() as f64 / f64::from(weights.iter().sum::<u32>());
    let errors = amounts.zip(weights).map(|(got, weight)| got as f64 / each / f64::from(*weight));
    errors.map(|ratio| (ratio - 1.0).abs()).fold(0.0, f64::max)
}

/// Weights and costs, as often of exactly 128 flows as of few or of any number.
fn flows() -> impl Strategy<Value = (Vec<u32>, Vec<Time>)> {
    let count = prop_oneof![1..8usize, 1..128usize, Just(128)];
    let flows = count.prop_flat_map(|count| vec((1..5u32, 200..800u64), count));
    flows.prop_map(|flows| flows.into_iter().unzip())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 12, ..Default::default() })]

    #[test]
    fn rr_and_wrr_share_jobs_and_serve_all_in_every_round((weights, costs) in flows(), units in 1..=32u32) {
        for (policy, shares) in [(UnitPolicy::Rr, &vec![1; costs.len()]), (UnitPolicy::Wrr, &weights)] {
            let round = u64::from(shares.iter().sum::<u32>());
            let served = saturate(&mut *policy.build(&weights, units), &costs, units, 20 * round);
            prop_assert!(worst_error(served.iter().map(|it| it.jobs), shares) < 1e-9);
            prop_assert!(served.iter().all(|it| it.passed_over <= round));
        }
    }

    #[test]
    fn wlbvt_shares_time_by_weight_and_starves_nobody((weights, costs) in flows(), units in 1..=32u32) {
        let round = u64::from(weights.iter().sum::<u32>());
        for build in [Wlbvt::new, Wlbvt::with_shared_divider] {
            let served = saturate(&mut build(&weights, units), &costs, units, 3000 + 60 * round);
            let error = worst_error(served.iter().map(|it| it.time), &weights);
            prop_assert!(error < 0.05, "{error}");
            // The dearest job costs four of the cheapest.
            let longest = served.iter().map(|it| it.passed_over).max().unwrap();
            prop_assert!(longest <= 8 * (round + u64::from(units)), "{longest}");
        }
    }

    #[test]
    fn dwrr_shares_time_by_weight_and_starves_nobody((weights, costs) in flows(), units in 1..=32u32) {
        let jobs = 20_000 + 1000 * u64::from(weights.iter().sum::<u32>());
        let served = saturate(&mut *UnitPolicy::Dwrr.build(&weights, units), &costs, units, jobs);
        let error = worst_error(served.iter().map(|it| it.time), &weights);
        prop_assert!(error < 0.1, "{error}");
        prop_assert!(served.iter().all(|it| it.passed_over < jobs / 10));
    }

    #[test]
    fn wlbvt_picks_only_below_the_cap_and_declines_only_at_it(
        (weights, _) in flows(),
        units in 1..=32u32,
        steps in vec((0..4u8, any::<usize>()), 3000),
    ) {
        let mut scheduler = Wlbvt::new(&weights, units);
        let (mut waiting, mut running) = (vec![0; weights.len()], Vec::new());
        for (now, (step, choice)) in (0..).zip(steps) {
            if step == 0 {
                waiting[choice % weights.len()] += 1;
                scheduler.arrive(choice % weights.len(), now);
            } else if step == 1 && !running.is_empty() && choice % 4 > 0 {
                scheduler.finish(running.swap_remove(choice / 4 % running.len()), now);
            } else {
                let backlogged = (0..weights.len()).filter(|flow| waiting[*flow] > 0);
                let sum: u32 = backlogged.clone().map(|flow| weights[flow]).sum();
                let held = |flow| running.iter().filter(|it| **it == flow).count() as u32;
                let below: Vec<_> = backlogged
                    .filter(|flow| held(*flow) < (units * weights[*flow]).div_ceil(sum))
                    .collect();
                let Some(flow) = scheduler.pick(now) else {
                    prop_assert!(below.is_empty());
                    // Caps are rounded up, so between them they cover every unit.
                    prop_assert!(sum == 0 || running.len() >= units as usize);
                    continue;
                };
                prop_assert!(below.contains(&flow));
                waiting[flow] -= 1;
                running.push(flow);
            }
        }
    }
}

#[test]
fn wlbvt_serves_the_lightest_weight_beside_the_heaviest() {
    let served = saturate(&mut Wlbvt::new(&[65535, 1], 1), &[10, 10], 1, 300_000);
    assert!((4..=6).contains(&served[1].jobs), "{served:?}");
}

/// A rank is a mean over the flow's whole past, so one that has had the NIC to itself must wait
/// when more flows come than there are units. Its mean falls meanwhile, which ends the wait.
#[test]
fn wlbvt_returns_to_a_flow_that_once_had_everything() {
    const ALONE: Time = 100;
    let mut scheduler = Wlbvt::new(&[1; 8], 2);
    (0..3).for_each(|_| scheduler.arrive(0, 0));
    (0..2).for_each(|_| assert_eq!(scheduler.pick(0), Some(0)));
    (0..2).for_each(|_| scheduler.finish(0, ALONE));
    (2..16).for_each(|job| scheduler.arrive(job / 2, ALONE));
    let served_again = (ALONE..100 * ALONE).find(|now| {
        let picks = [(); 2].map(|()| scheduler.pick(*now).unwrap());
        for flow in picks {
            scheduler.finish(flow, now + 1);
            scheduler.arrive(flow, now + 1);
        }
        picks.contains(&0)
    });
    // By then its mean is that of the seven others.
    assert!(served_again.is_some_and(|at| at.abs_diff(7 * ALONE) < ALONE / 2), "{served_again:?}");
}
