//! The HTTP gateway: ends TCP at the edge and sends only the request onward (NADINO §3.6).
//!
//! On a node of its own it is a fabric endpoint with pools of its own. Placed on a worker node, it
//! attaches there like a function, as the per-node gateways of earlier systems do.
#![forbid(unsafe_code)]

mod client;
mod clients;
mod colocated;
mod edge;
mod routes;
mod traffic;
mod upstream;

use std::io;
use std::time::{Duration, SystemTime};

use clients::Clients;
use offpath_control::lifeline::{Boot, Keepsake, Lifeline};
use offpath_manifest::{Manifest, Plan};
use offpath_metrics::{Metric, Page, seconds};
use offpath_os::clock::{self, SECOND};
use offpath_os::pace::{Pace, Pacer};
use offpath_os::poll::{Events, Interest, Poller, Token};
use routes::Routes;
use upstream::Upstream;

/// Classes of poller tokens.
const LIFELINE: u32 = 0;
const LISTENER: u32 = 1;
const CLIENT: u32 = 2;
const UPSTREAM: u32 = 3;

/// Runs until the supervisor goes away.
pub fn run(lifeline: Lifeline, boot: Boot<Manifest>) -> io::Result<()> {
    let plan = boot.manifest.plan().map_err(io::Error::other)?;
    let poller = Poller::new()?;
    let pacer = Pacer::new(plan.wait(plan.network.wait, boot.cores), true);
    if boot.node < plan.workers {
        let upstream = colocated::Colocated::attach(&plan, &boot, &poller)?;
        serve(&plan, upstream, lifeline, poller, pacer)
    } else {
        let upstream = edge::Edge::connect(&plan, &boot, poller.clone())?;
        serve(&plan, upstream, lifeline, poller, pacer)
    }
}

fn measure(plan: &Plan, gateway: &Clients<impl Upstream>, pacer: &Pacer) -> Page {
    let node = plan.gateway_node.expect("there is a gateway");
    let mut page = Page::on(plan.node_name(node));
    page.add(Metric::Busy, &[("role", "gateway"), ("side", "host")], seconds(pacer.busy()));
    gateway.measure(plan, node, &mut page);
    page
}

fn serve(
    plan: &Plan,
    upstream: impl Upstream,
    mut lifeline: Lifeline,
    poller: Poller,
    mut pacer: Pacer,
) -> io::Result<()> {
    poller.add(&lifeline, Token::new(LIFELINE, 0), Interest::Input)?;
    let mut listener = Some(lifeline.take(Keepsake::Listener)?);
    let mut gateway = Clients::new(&plan.gateway, Routes::new(plan), upstream, poller.clone());
    let (mut events, mut answers) = (Events::default(), Vec::new());
    // Clients are better off waiting in the kernel's queue than being told 503 while links come up.
    let open_by = clock::now() + SECOND;
    loop {
        let now = clock::now();
        gateway.set_time(now, SystemTime::now());
        let mut worked = false;
        while let Some(event) = events.pop() {
            match event.token.class {
                CLIENT => gateway.notify(event),
                LISTENER => gateway.accept(),
                UPSTREAM => gateway.upstream().notify(event),
                _ => {
                    if let Some((offpath_control::lifeline::Order::Weigh(weight), _)) =
                        lifeline.serve(|| gateway.census(), || measure(plan, &gateway, &pacer))?
                    {
                        gateway.upstream().weigh(weight);
                    }
                }
            }
            worked |= event.token.class == CLIENT;
        }
        gateway.upstream().flush(now);
        gateway.upstream().poll(now, &mut answers)?;
        worked |= !answers.is_empty();
        for (tag, result) in answers.drain(..) {
            gateway.answer(tag, result);
        }
        worked |= gateway.tend();
        gateway.upstream().flush(now);
        if let Some(listener) =
            listener.take_if(|_| now >= open_by || gateway.upstream().is_ready())
        {
            gateway.listen(listener)?;
        }

        let wake_at = match pacer.next(now, worked) {
            Pace::Sleep => gateway.upstream().arm(now).unwrap_or(now),
            _ => now,
        };
        let opens = if listener.is_some() { open_by } else { clock::NEVER };
        let timeout: Option<Duration> =
            clock::until(wake_at.min(gateway.next_chore()).min(opens), now);
        poller.wait(&mut events, timeout)?;
    }
}
