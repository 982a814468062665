//! New code for an elastic function. It gets a set of replicas of its own, and the engine drains an
//! old replica for each new one that has started.

use std::time::Instant;

use anyhow::Result;
use offpath_control::elastic::ReplicaId;
use offpath_wire::FunctionId;

use super::Orchestrator;
use super::replica_set::ReplicaSet;
use crate::GRACE;

pub(super) fn end(mut replica_set: ReplicaSet) {
    replica_set.terminate();
    replica_set.kill_at(Instant::now() + GRACE);
    replica_set.reap();
}

impl Orchestrator {
    pub fn has(&self, function: FunctionId) -> bool {
        self.replica_sets.contains_key(&function)
    }

    pub fn has_predecessors(&self) -> bool {
        !self.predecessors.is_empty()
    }

    pub fn try_successors(&mut self, function: FunctionId) -> Result<()> {
        if let Some(current) = self.replica_sets.get_mut(&function) {
            self.successors.insert(function, current.successor()?);
            current.is_frozen = true;
        }
        Ok(())
    }

    /// Whether the new code starts, once that is known.
    pub fn judge_successors(
        &self,
        function: FunctionId,
        has_asked: impl Fn(ReplicaId) -> bool,
    ) -> Option<bool> {
        let next = self.successors.get(&function)?;
        let started = next.replicas().filter(|it| has_asked(it.id)).count();
        match () {
            () if started > 0 && (started >= next.wanted as usize || next.has_failed()) => {
                Some(true)
            }
            () => next.has_failed().then_some(false),
        }
    }

    pub fn conclude(&mut self, function: FunctionId, has_started: bool) {
        let (Some(mut next), Some(current)) =
            (self.successors.remove(&function), self.replica_sets.get_mut(&function))
        else {
            return;
        };
        if has_started {
            next.take_over_from(current);
            self.predecessors.push((function, std::mem::replace(current, next)));
        } else {
            current.is_frozen = false;
            end(next);
        }
    }

    pub(super) fn all_sets(&mut self) -> impl Iterator<Item = (FunctionId, &mut ReplicaSet)> {
        let keyed =
            self.replica_sets.iter_mut().chain(&mut self.successors).map(|(id, it)| (*id, it));
        keyed.chain(self.predecessors.iter_mut().map(|(id, it)| (*id, it)))
    }
}
