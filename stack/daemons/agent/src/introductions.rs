//! Direct channels between a pool's instances. Each is made when one of the two first needs it.

use std::io;

use offpath_channel::{ChannelKind, End};
use offpath_control::attach::Answer;
use offpath_wire::{FunctionId, InstanceId};

use crate::Agent;
use crate::members::Member;

impl Member {
    fn meet(&mut self, sibling: &Self, end: End) -> io::Result<()> {
        let Self { function, instance, is_serving, .. } = *sibling;
        let answer = Answer::Sibling { function, instance, is_serving, channel: end.handle };
        self.connection.try_send(&answer, &end.borrow_fds())?;
        self.acquaintances.insert(instance);
        Ok(())
    }
}

impl Agent {
    /// Does nothing unless the first calls the second, and has no channel to it.
    fn introduce(&mut self, caller: usize, callee: usize) {
        let pair = (caller != callee).then(|| self.members.get2_mut(caller, callee));
        let Some((caller, callee)) = pair.flatten() else { return };
        if caller.callees.contains(&callee.function)
            && !caller.acquaintances.contains(&callee.instance)
            && !callee.is_leaving
        {
            // Two that cannot be introduced still reach each other through the engine.
            let _ = offpath_channel::pair(ChannelKind::Ring).and_then(|[first, second]| {
                callee.meet(caller, first)?;
                caller.meet(callee, second)
            });
        }
    }

    fn keys(&self) -> Vec<usize> {
        self.members.iter().map(|(key, _)| key).collect()
    }

    pub(crate) fn introduce_to_callers(&mut self, newcomer: usize) {
        self.keys().into_iter().for_each(|caller| self.introduce(caller, newcomer));
    }

    pub(crate) fn hear_want(&mut self, key: usize, callee: FunctionId, known: Vec<InstanceId>) {
        let member = &mut self.members[key];
        if self.plan.direct_callees(member.tenant, member.function, self.node).contains(&callee) {
            member.callees.insert(callee);
            let tenant = member.tenant;
            let living = Vec::from_iter(self.members_of(tenant).map(|it| it.instance));
            self.members[key].acquaintances.extend(living.iter().filter(|it| known.contains(it)));
            self.keys().into_iter().for_each(|other| self.introduce(key, other));
        }
        let _ = self.members[key].connection.try_send(&Answer::Introduced(callee), &[]);
    }
}
