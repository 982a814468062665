use offpath_sched::{Dwrr, Policy, Scheduler};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Serves `jobs` jobs, replacing each, and returns the bytes that each flow got.
fn serve(scheduler: &mut dyn Scheduler, sizes: &[u64], jobs: u64) -> Vec<u64> {
    let mut bytes = vec![0; sizes.len()];
    for now in 0..jobs {
        let flow = scheduler.pick(now).expect("idle with jobs waiting");
        scheduler.charge(flow, sizes[flow], now);
        scheduler.arrive(flow, now);
        bytes[flow] += sizes[flow];
    }
    bytes
}

#[test]
fn idling_earns_nothing_and_weights_change_live() {
    let mut scheduler = Policy::Dwrr.build(&[1, 1]);
    (0..2).for_each(|_| scheduler.arrive(0, 0));
    assert_eq!(serve(&mut *scheduler, &[1024; 2], 1000), [1024 * 1000, 0]);
    (0..2).for_each(|_| scheduler.arrive(1, 0));
    let shared = serve(&mut *scheduler, &[1024; 2], 1000);
    assert!(shared[0].abs_diff(shared[1]) <= 2048, "{shared:?}");
    scheduler.set_weight(1, 4);
    let weighted = serve(&mut *scheduler, &[1024; 2], 1000);
    assert!(weighted[1].abs_diff(800 * 1024) <= 4096, "{weighted:?}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn dwrr_shares_bytes_by_weight(flows in vec((1..10u32, 48..100_000u64), 1..64)) {
        let (weights, sizes): (Vec<_>, Vec<_>) = flows.into_iter().unzip();
        let mut scheduler = Policy::Dwrr.build(&weights);
        (0..2 * weights.len()).for_each(|job| scheduler.arrive(job / 2, 0));
        let bytes = serve(&mut *scheduler, &sizes, 20_000);
        let shares = bytes.iter().zip(&weights).map(|(bytes, weight)| bytes / u64::from(*weight));
        let spread = shares.clone().max().unwrap() - shares.min().unwrap();
        prop_assert!(spread <= sizes.iter().max().unwrap() + 2 * u64::from(Dwrr::BYTE_QUANTUM));
    }

    #[test]
    fn every_job_is_picked_once_and_fcfs_keeps_order(arrivals in vec(0..8usize, 0..200)) {
        for policy in [Policy::Dwrr, Policy::Fcfs] {
            let mut scheduler = policy.build(&[1, 2, 3, 4, 5, 6, 7, 8]);
            arrivals.iter().for_each(|flow| scheduler.arrive(*flow, 0));
            let (mut picked, mut expected) = (Vec::new(), arrivals.clone());
            while let Some(flow) = scheduler.pick(0) {
                scheduler.charge(flow, 16 << 20, 0);
                picked.push(flow);
            }
            if policy == Policy::Dwrr {
                picked.sort();
                expected.sort();
            }
            prop_assert_eq!(picked, expected);
        }
    }
}
