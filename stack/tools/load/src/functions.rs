//! The echo as two Offpath functions.
//!
//! The client sleeps until it is given a workload over HTTP, so many can be deployed and take
//! turns.
//!
//! | Request | Answer |
//! |-|-|
//! | `POST` of a workload | 202, and the run starts |
//! | `GET` | the last run's report, once it has ended |
//! | `GET ?clock` | the time, for a workload's `start` |

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;

use anyhow::{Context, Result, anyhow};
use offpath_function::{Buffer, Error, Function, Request, Target, http};
use offpath_os::clock;

use crate::run::{Report, Run, TIME_LIMIT};
use crate::workload::Workload;

pub fn server() -> Result<()> {
    Err(Function::attach()?.serve(async |request: Request| Ok(request.payload)).into())
}

pub fn client(server: &str) -> Result<()> {
    let function = Function::attach()?;
    let server = function.resolve(server).with_context(|| format!("cannot call {server}"))?;
    let mut last = Err(anyhow!("there is no report yet; POST a workload first"));
    loop {
        let (Request { mut payload, .. }, responder) = function.recv()?;
        let mut accepted = None;
        let (status, body) = match http::Request::parse(&payload) {
            Some(request) if request.method == "POST" => {
                match read_workload(request.body, payload.capacity()) {
                    Ok(workload) => {
                        accepted = Some(workload);
                        (202, String::new())
                    }
                    Err(cause) => (400, cause),
                }
            }
            Some(request) if request.query() == "clock" => (200, clock::now().to_string()),
            _ => match &last {
                Ok(report) => (200, serde_json::to_string(report)?),
                Err(error) => (409, format!("{error:#}")),
            },
        };
        payload.clear();
        let written = payload.append(body.as_bytes());
        responder.reply(written.and_then(|()| http::respond(payload, status, &[])));
        if let Some(workload) = accepted {
            last = function.block_on(carry_out(&function, server, &workload))?;
        }
    }
}

fn read_workload(body: &[u8], buffer_size: usize) -> Result<Workload, String> {
    let workload: Workload = String::from_utf8_lossy(body).parse()?;
    if workload.size > buffer_size {
        return Err(format!(
            "buffers hold {buffer_size} bytes; lower `size` or raise `buffer_size`"
        ));
    }
    Ok(workload)
}

/// One server answers in order, so it is enough to wait for the oldest call.
async fn carry_out(function: &Function, server: Target, workload: &Workload) -> Result<Report> {
    let mut run = Run::new(workload, clock::now());
    let mut calls = VecDeque::with_capacity(workload.most_in_flight());
    let mut spare: Option<Buffer> = None;
    let (mut timer, mut timer_at) = (pin!(function.sleep(TIME_LIMIT)), None);
    while !run.is_over() {
        while let Some(ticket) = run.issue() {
            match spare.take().map_or_else(|| function.alloc(), Ok) {
                Ok(mut payload) => {
                    payload.set_len(run.size)?;
                    ticket.stamp(&mut payload);
                    let timeout = ticket.time_left.unwrap_or(TIME_LIMIT);
                    calls.push_back((ticket, function.call_within(server, payload, timeout)));
                }
                Err(error) => run.fail(ticket, error),
            }
        }
        if timer_at.replace(run.next_change()) != timer_at {
            timer.set(function.sleep(run.time_to_next_change()));
        }
        let answered = poll_fn(|context| {
            match calls.front_mut().map(|(_, call)| Pin::new(call).poll(context)) {
                Some(Poll::Ready(result)) => Poll::Ready(Some(result)),
                _ => timer.as_mut().poll(context).map(|_| None),
            }
        })
        .await;
        run.advance(clock::now());
        let Some(result) = answered else {
            timer_at = None;
            continue;
        };
        let (ticket, _) = calls.pop_front().expect("it has just been answered");
        match result {
            Ok(reply) => run.settle(ticket, spare.insert(reply))?,
            Err(Error::Deadline) if ticket.time_left.is_some() => run.withdraw(ticket),
            Err(error) => run.fail(ticket, error),
        }
    }
    Ok(run.report())
}
