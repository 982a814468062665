//! The system calls with which a tenant could still harm another, and which Landlock leaves open.

use std::collections::BTreeMap;

use anyhow::Result;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

const IOPRIO_WHO_PROCESS: u64 = 1;
/// On x86-64, marks a second table with the same calls.
const X32: i64 = 0x4000_0000;

/// Which argument, and what it is compared with.
type Condition = (u8, SeccompCmpOp, u64);

/// Each call is refused if all the conditions of any of its rules hold, or if it has no rule.
fn refused() -> Vec<(i64, Vec<Vec<Condition>>)> {
    let of_another = || vec![vec![(0, Ne, 0)]];
    let of_others = |process| vec![vec![(0, Ne, process)], vec![(1, Ne, 0)]];
    let (hole, mark) = (libc::FALLOC_FL_PUNCH_HOLE as u64, u64::from(libc::RLIMIT_RSS));
    vec![
        // These act on any process of the same user. Only 0 is known to be the caller.
        (libc::SYS_sched_setaffinity, of_another()),
        (libc::SYS_sched_setattr, of_another()),
        (libc::SYS_sched_setparam, of_another()),
        (libc::SYS_sched_setscheduler, of_another()),
        (libc::SYS_setpriority, of_others(libc::PRIO_PROCESS.into())),
        (libc::SYS_ioprio_set, of_others(IOPRIO_WHO_PROCESS)),
        // Nor may it shed the mark by which it is found when the app ends.
        (libc::SYS_prlimit64, vec![vec![(0, Ne, 0)], vec![(1, Eq, mark), (2, Ne, 0)]]),
        (libc::SYS_setrlimit, vec![vec![(0, Eq, mark)]]),
        // A hole in a pool of huge pages is a fault in every process that maps it, daemons too.
        (libc::SYS_fallocate, vec![vec![(1, MaskedEq(hole), hole)]]),
        (libc::SYS_madvise, vec![vec![(2, Eq, libc::MADV_REMOVE as u64)]]),
        (libc::SYS_process_madvise, vec![]),
        // Its operations pass no filter.
        (libc::SYS_io_uring_setup, vec![]),
        // The user's keyrings.
        (libc::SYS_add_key, vec![]),
        (libc::SYS_keyctl, vec![]),
        (libc::SYS_request_key, vec![]),
    ]
}

fn rule(call: i64, conditions: Vec<Condition>) -> Result<SeccompRule> {
    let condition = |(argument, comparison, value)| {
        // The kernel ignores the upper half of an `int`, but not of a pointer.
        let is_pointer = (call, argument) == (libc::SYS_prlimit64, 2);
        let width = if is_pointer { SeccompCmpArgLen::Qword } else { SeccompCmpArgLen::Dword };
        SeccompCondition::new(argument, width, comparison, value)
    };
    Ok(SeccompRule::new(conditions.into_iter().map(condition).collect::<Result<_, _>>()?)?)
}

/// They fail with `EPERM` from now on.
pub(super) fn filter() -> Result<()> {
    let mut calls = BTreeMap::new();
    for (call, rules) in refused() {
        let rules = rules.into_iter().map(|it| rule(call, it)).collect::<Result<Vec<_>>>()?;
        calls.extend([(call | X32, Vec::new()), (call, rules)]);
    }
    let (refusal, machine) = (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH);
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, refusal, machine.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
