//! Admitting functions to a pool, and clearing up after them.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsFd;

use offpath_control::attach::{Answer, FunctionReport, Welcome};
use offpath_control::control_socket::{InheritedFd, Report};
use offpath_control::elastic::{Notice, ReplicaId};
use offpath_control::trace;
use offpath_manifest::MAX_INSTANCES;
use offpath_os::poll::{Interest, Token};
use offpath_os::socket::Connection;
use offpath_pool::{ENGINE, Lease, State};
use offpath_wire::{Descriptor, FunctionId, InstanceId, Kind, TenantId};

use crate::Agent;

/// With more replicas than this, waking each in turn costs more than a quick handler does.
const CROWD: u32 = 8;

/// An attached instance. It is alive for as long as its connection is.
pub(crate) struct Member {
    pub tenant: TenantId,
    pub function: FunctionId,
    pub instance: InstanceId,
    pub connection: Connection,
    pub is_serving: bool,
    pub is_leaving: bool,
    is_drained: bool,
    /// The functions that it calls directly, and the instances to which it has a channel.
    pub callees: BTreeSet<FunctionId>,
    pub acquaintances: BTreeSet<InstanceId>,
}

impl Member {
    pub fn new(
        tenant: TenantId,
        function: FunctionId,
        instance: InstanceId,
        connection: Connection,
    ) -> Self {
        let (is_serving, is_leaving, is_drained, callees, acquaintances) = Default::default();
        Self {
            tenant,
            function,
            instance,
            connection,
            is_serving,
            is_leaving,
            is_drained,
            callees,
            acquaintances,
        }
    }

    fn inherited_fd(&self) -> InheritedFd {
        InheritedFd::Member {
            tenant: self.tenant,
            function: self.function,
            instance: self.instance,
        }
    }
}

impl Agent {
    pub(crate) fn members_of(&self, tenant: TenantId) -> impl Iterator<Item = &Member> {
        self.members.iter().map(|(_, member)| member).filter(move |member| member.tenant == tenant)
    }

    pub(crate) fn watch(&mut self, member: Member) -> io::Result<usize> {
        let token = Token::new(crate::MEMBER, self.members.vacant_key());
        self.poller.add(&member.connection, token, Interest::Input)?;
        Ok(self.members.insert(member))
    }

    pub(crate) fn admit(
        &mut self,
        connection: &Connection,
        token: offpath_control::Token,
    ) -> io::Result<()> {
        let offpath_control::Token { tenant, function, .. } = token;
        if self.members_of(tenant).count() >= MAX_INSTANCES {
            return Err(io::Error::other(format!("the tenant has {MAX_INSTANCES} instances here")));
        }
        let instance = self.new_instance(tenant)?;
        let copy = connection.as_fd().try_clone_to_owned()?.into();
        let key = self.watch(Member::new(tenant, function, instance, copy))?;
        let member = &self.members[key];
        // Before it gets the pool: our successor must know of everybody who might hold a buffer.
        self.control_socket.keep(member.inherited_fd(), connection)?;

        self.introduce_to_callers(key);
        let spec = self.plan.functions.get(usize::from(function)).map(|it| &it.spec);
        let wait = spec.and_then(|it| it.wait).unwrap_or(self.plan.network.wait);
        let is_many = spec.is_some_and(|it| it.replicas > CROWD && !it.is_elastic());
        let welcome = Welcome {
            ticket: self.key.ticket(self.node, &token, instance),
            layout: self.pool(tenant).layout(),
            engine: self.engine_address.clone(),
            wait: wait.resolve(self.has_spare_core),
            direct: self.plan.direct_callees(tenant, function, self.node),
            node: self.node,
            is_in_crowd: is_many && !self.has_spare_core,
            functions: self.plan.functions.iter().map(|it| it.name.clone()).collect(),
        };
        connection.try_send(&Answer::Welcome(welcome), &[self.pool(tenant).as_fd()])
    }

    /// The counter wraps in the end, and the tenant can write to it, so ids are checked.
    fn new_instance(&self, tenant: TenantId) -> io::Result<InstanceId> {
        let mut ids = (0..=MAX_INSTANCES).map(|_| self.pool(tenant).admit());
        let taken = Vec::from_iter(self.members_of(tenant).map(|it| Lease::slot_of(it.instance)));
        ids.find(|id| !taken.contains(&Lease::slot_of(*id)))
            .ok_or_else(|| io::Error::other("the tenant has overwritten its pool's header"))
    }

    /// Any input but a function report means that a member has left.
    pub(crate) fn check_on(&mut self, key: usize) -> io::Result<()> {
        let Some(member) = self.members.get(key) else { return Ok(()) };
        if let Ok(heard) = member.connection.try_recv() {
            match heard.map(|(function_report, _)| function_report) {
                Some(FunctionReport::Usage { callee, calls })
                    if usize::from(callee) < self.plan.functions.len() =>
                {
                    let key = (member.tenant, member.function, callee);
                    self.calls.entry(key).or_default().merge(&calls);
                }
                Some(FunctionReport::Silent { instance, seconds }) => {
                    self.hear_silence(member.tenant, instance, seconds.into());
                }
                Some(FunctionReport::Wants { function, known }) => {
                    self.hear_want(key, function, known)
                }
                Some(FunctionReport::Points(points)) => points.into_iter().for_each(trace::keep),
                Some(FunctionReport::Serving) => {
                    let notice = Notice::Serving(self.replica_of(member));
                    self.control_socket.report(&Report::Notice(member.function, notice))?;
                    self.members[key].is_serving = true;
                }
                Some(FunctionReport::Drained) => {
                    let (function, replica) = (member.function, self.replica_of(member));
                    self.members[key].is_drained = true;
                    self.report_if_drained(function, replica)?;
                }
                _ => {}
            }
            return Ok(());
        }
        let member = self.members.remove(key);
        self.poller.remove(&member.connection);
        for (_, other) in self.members.iter_mut().filter(|it| it.1.tenant == member.tenant) {
            other.acquaintances.remove(&member.instance);
        }
        self.sweep(member.tenant);
        self.control_socket.forget(member.inherited_fd())
    }

    fn replica_of(&self, member: &Member) -> ReplicaId {
        self.pool(member.tenant).lease(member.instance).replica()
    }

    fn instances_of(
        &self,
        function: FunctionId,
        replica: ReplicaId,
    ) -> impl Iterator<Item = &Member> {
        let members = self.members.iter().map(|(_, member)| member);
        members.filter(move |it| it.function == function && self.replica_of(it) == replica)
    }

    pub(crate) fn retire(&mut self, function: FunctionId, replica: ReplicaId) -> io::Result<()> {
        let leaving = Vec::from_iter(self.instances_of(function, replica).map(|it| it.instance));
        for (_, it) in &mut self.members {
            if it.function == function && leaving.contains(&it.instance) {
                it.is_leaving = true;
                // One that does not hear is ended when its time is up.
                let _ = it.connection.try_send(&Answer::Leave, &[]);
            }
        }
        self.report_if_drained(function, replica)
    }

    fn report_if_drained(&self, function: FunctionId, replica: ReplicaId) -> io::Result<()> {
        if self.instances_of(function, replica).all(|it| it.is_drained) {
            self.control_socket.report(&Report::Notice(function, Notice::Drained(replica)))?;
        }
        Ok(())
    }

    /// Frees what only the dead know of, and asks the engine about what they marked for it. A
    /// hand-over with one living party is left to that party, which sees its channel close.
    pub(crate) fn sweep(&mut self, tenant: TenantId) {
        let living: Vec<_> = self.members_of(tenant).map(|member| member.instance).collect();
        let is_dead = |id| id != ENGINE && !living.contains(&id);
        let pool = self.pool(tenant).clone();
        pool.reclaim(|state| match state {
            State::Held(owner) => is_dead(owner),
            State::Handed { from, to } => is_dead(from) && is_dead(to),
            State::Free => false,
        });
        let Some(engine) = &mut self.engine else { return };
        for (buffer, state) in pool.states() {
            if let State::Handed { from: id, to: ENGINE } = state
                && is_dead(id)
            {
                engine.send(Descriptor {
                    peer: tenant,
                    buffer,
                    id,
                    ..Descriptor::new(Kind::Audit)
                });
            }
        }
    }
}
