//! The gateway as a member of a worker node's pools.

use std::io;
use std::time::Duration;

use offpath_control::control_socket::{Boot, Snapshot};
use offpath_function::{Function, Target};
use offpath_manifest::{Manifest, Plan, RoutePlan};
use offpath_os::clock::{self, NEVER, Nanos};
use offpath_os::poll::{Event, Interest, Poller, Token};
use offpath_pool::Buffer;
use offpath_wire::{Error, GATEWAY, Mark, Pin, Status, TenantId};

use crate::upstream::{Answer, Failure, Hop, Upstream};

pub(crate) struct Colocated {
    /// By tenant; `None` for those that no route leads to.
    attachments: Vec<Option<Function>>,
}

impl Colocated {
    pub fn attach(plan: &Plan, boot: &Boot<Manifest>, poller: &Poller) -> io::Result<Self> {
        let agent = &boot.addresses[usize::from(boot.node)].agent;
        let mut attachments = vec![None; plan.tenants.len()];
        for RoutePlan { tenant, .. } in &plan.routes {
            let index = usize::from(*tenant);
            if attachments[index].is_none() {
                let token = boot.key.token(boot.node, *tenant, GATEWAY);
                let function = Function::attach_to(agent, &token.to_string())?;
                function.hold_doorbells();
                poller.add(&function, Token::new(crate::UPSTREAM, index), Interest::Input)?;
                attachments[index] = Some(function);
            }
        }
        Ok(Self { attachments })
    }

    fn of(&self, tenant: TenantId) -> &Function {
        self.attachments[usize::from(tenant)].as_ref().expect("only routed tenants have traffic")
    }
}

impl Upstream for Colocated {
    fn alloc(&mut self, tenant: TenantId) -> Result<Buffer, Error> {
        self.of(tenant).alloc()
    }

    fn submit(
        &mut self,
        _: usize,
        route: &RoutePlan,
        request: Buffer,
        tag: u64,
        _: Nanos,
    ) -> Status {
        self.of(route.tenant)
            .call_within(Target(route.function), request, route.deadline)
            .detach(tag);
        Ok(())
    }

    fn submit_piece(
        &mut self,
        route: &RoutePlan,
        pin: Pin,
        piece: Buffer,
        tag: u64,
        _: Nanos,
    ) -> Status {
        self.of(route.tenant).call_pinned(Target(route.function), pin, piece).detach(tag);
        Ok(())
    }

    fn follow(&mut self, tenant: TenantId, parent: Option<Mark>) {
        self.of(tenant).follow(parent);
    }

    fn poll(&mut self, _now: Nanos, answers: &mut Vec<Answer>) -> io::Result<()> {
        for function in self.attachments.iter().flatten() {
            loop {
                match function.next_event(Some(Duration::ZERO)) {
                    Ok(offpath_function::Event::Finished { tag, result }) => {
                        let hop = |error| {
                            function.culprit_of(error).map_or(Hop::First, |it| Hop::Function(it.0))
                        };
                        answers.push((
                            tag,
                            result.map_err(|error| Failure { error, hop: hop(error) }),
                        ));
                    }
                    Ok(offpath_function::Event::Request(..)) => {}
                    Err(Error::Deadline) => break,
                    Err(error) => return Err(io::Error::other(error)),
                }
            }
        }
        Ok(())
    }

    fn flush(&mut self, _now: Nanos) {
        self.attachments.iter().flatten().for_each(Function::flush);
    }

    fn arm(&mut self, now: Nanos) -> Option<Nanos> {
        let timeout = self.attachments.iter().flatten().filter_map(Function::arm).min();
        Some(timeout.map_or(NEVER, |timeout| now + clock::nanos(timeout)))
    }

    fn notify(&mut self, event: Event) {
        self.of(event.token.index as TenantId).notify();
    }

    fn is_ready(&self) -> bool {
        true
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot { ready: true, ..Snapshot::default() }
    }
}
