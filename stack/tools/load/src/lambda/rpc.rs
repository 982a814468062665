//! Calls in packets: through the sender that every caller uses, or as a bare flood.

use std::collections::HashMap;

use anyhow::{Result, anyhow, ensure};
use offpath_lambda_rpc::{FRAGMENT, Failure, Faults, Header, Kind, Rates, Sender};
use offpath_os::clock::{self, Nanos, SECOND};

use super::link::Link;
use super::script::{Call, Open, Report, Script};
use crate::run::TIME_LIMIT;

/// `faults` are a seed and rates, for both directions of the one flow.
pub fn call(
    link: &mut Link,
    mut script: Script,
    flows: usize,
    faults: Option<(u64, Rates)>,
) -> Result<Report> {
    let [mut outward, mut inward] =
        [0, u64::MAX].map(|way| faults.map(|(seed, rates)| Faults::new(seed ^ way, rates)));
    let (mut senders, mut calls) =
        (Vec::from_iter((0..flows).map(|_| Sender::new())), HashMap::new());
    while !script.is_over() {
        let now = clock::now();
        script.run.advance(now);
        while let Some(open) = script.issue() {
            let (deadline, Call { lambda, request, .. }) =
                (now + clock::nanos(TIME_LIMIT), open.call);
            let flow = (0..flows).min_by_key(|it| senders[*it].in_flight()).unwrap_or(0);
            calls.insert((flow, senders[flow].call(*lambda, request, false, deadline)?), open);
        }
        for (flow, sender) in senders.iter_mut().enumerate() {
            sender.transmit(now, |header, body| match &mut outward {
                Some(faults) => {
                    faults.pass(&[header, body].concat(), now, |it| link.send(0, it, &[]))
                }
                None => link.send(flow, header, body),
            });
            ensure!(
                sender.expired().is_none(),
                "no reply came in {TIME_LIMIT:?}; is the runtime there?"
            );
        }
        outward.iter_mut().for_each(|faults| faults.release(now, |it| link.send(0, it, &[])));

        let held = outward.iter().chain(&inward).map(Faults::next_due);
        let due = held
            .chain(senders.iter().map(Sender::next_due))
            .fold(script.run.next_change(), Nanos::min);
        let mut verdict = Ok(());
        let mut take = |flow: usize, datagram: &[u8], now| {
            let Some((id, outcome)) =
                senders.get_mut(flow).and_then(|it| it.receive(datagram, now))
            else {
                return;
            };
            let open: Open = calls.remove(&(flow, id)).expect("a call ends once");
            script.run.advance(now);
            match outcome {
                Ok(reply) if verdict.is_ok() => {
                    verdict = script.settle(open, reply, &open.call.reply)
                }
                Ok(_) => {}
                Err(failure) => script.run.fail(open.ticket, failure),
            }
        };
        link.exchange(due.min(now + SECOND), |flow, datagram, now| match &mut inward {
            Some(faults) => faults.pass(datagram, now, |it| take(0, it, now)),
            None => take(flow, datagram, now),
        })?;
        if let Some(faults) = &mut inward {
            let now = clock::now();
            faults.release(now, |it| take(0, it, now));
        }
        verdict?;
    }
    Ok(script.report(senders.iter().map(Sender::retries).sum()))
}

/// Nothing is sent twice, so a lost packet ends the run.
pub fn flood(
    link: &mut Link,
    mut script: Script,
    in_flight: usize,
    is_reflected: bool,
) -> Result<Report> {
    let fits = script.calls.iter().all(|it| it.request.len().max(it.reply.len()) <= FRAGMENT);
    ensure!(fits, "in a flood, a request and a reply have {FRAGMENT} bytes at most");
    // The low bits of a call's id are its slot, and the others tell it from the slot's earlier
    // ones.
    let stride = in_flight.next_power_of_two() as u64;
    let mut serial = u64::from_ne_bytes(offpath_os::random()) & !(stride - 1);
    let mut slots: Vec<Option<(u64, Open)>> = vec![None; stride as usize];
    let (mut vacant, mut reviewed) = (Vec::from_iter(0..in_flight), 0);
    while !script.is_over() {
        let now = clock::now();
        script.run.advance(now);
        while let Some(open) = script.issue() {
            let slot = vacant.pop().expect("one for each request in flight");
            serial = serial.wrapping_add(stride);
            let (id, request) = (serial | slot as u64, &open.call.request);
            link.send(0, &Header::request(open.call.lambda, id, request.len()).encode(), request);
            slots[slot] = Some((id, open));
        }
        if now - reviewed > SECOND {
            reviewed = now;
            slots.iter().flatten().try_for_each(|it| script.run.check_time_limit(&it.1.ticket))?;
        }
        let mut verdict = Ok(());
        link.exchange(script.run.next_change().min(now + SECOND), |_, datagram, now| {
            let Ok((header, body)) = Header::decode(datagram) else { return };
            let slot = (header.call & (stride - 1)) as usize;
            let Some((_, open)) = slots[slot].take_if(|(id, _)| *id == header.call) else { return };
            vacant.push(slot);
            script.run.advance(now);
            let settled = match header.kind {
                Kind::Request if is_reflected => script.settle(open, body, &open.call.request),
                Kind::Reply => script.settle(open, body, &open.call.reply),
                Kind::Error => {
                    return script.run.fail(open.ticket, Failure::from_code(header.length));
                }
                _ => {
                    Err(anyhow!("lambda {} is not idempotent, so it takes no flood", header.lambda))
                }
            };
            if settled.is_err() {
                verdict = settled;
            }
        })?;
        verdict?;
    }
    Ok(script.report(0))
}
