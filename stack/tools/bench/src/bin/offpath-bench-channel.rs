//! Times the channel between functions and their engine, whatever its kind.
//!
//! Each `player` calls itself, one call at a time. No function has a direct link to itself, so the
//! request goes to the engine and back, and so does the reply: two round trips of a descriptor,
//! with one buffer that is never read or freed. The function named `referee` gives all players the
//! same span of time, sleeps through it, and prints their total.
#![forbid(unsafe_code)]

use std::time::Duration;

use anyhow::{Context, Result, bail};
use offpath_function::{Buffer, Error, Function, Target};
use offpath_os::clock::{self, MILLISECOND, Nanos};

const USAGE: &str = "usage: offpath-bench-channel player | referee PLAYERS SECONDS";
/// Also lets whoever started the app finish setting it up.
const WARM_UP: Nanos = 80 * MILLISECOND;
/// For all the players to start.
const TIME_LIMIT: Duration = Duration::from_secs(60);

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [role] if role == "player" => play(&Function::attach()?),
        [role, players, seconds] if role == "referee" => {
            let players = players.parse().context(USAGE)?;
            let span = Duration::try_from_secs_f64(seconds.parse().context(USAGE)?)?;
            referee(&Function::attach()?, players, span)
        }
        _ => bail!(USAGE),
    }
}

/// Stays attached, because an app with a function that has left may never be seen as ready.
fn linger() -> ! {
    loop {
        std::thread::park();
    }
}

fn referee(function: &Function, players: usize, span: Duration) -> Result<()> {
    let ready = (0..players).map(|_| function.recv()).collect::<Result<Vec<_>, _>>()?;
    let start = clock::now() + WARM_UP;
    let times = [start, start + clock::nanos(span)].map(Nanos::to_le_bytes);
    for (_, responder) in ready {
        responder.reply(function.buffer_with(times.as_flattened()));
    }
    let mut total = 0;
    for _ in 0..players {
        let [round_trips] = numbers(&function.recv()?.0.payload)?;
        total += round_trips;
    }
    println!("round trips: {total}");
    linger()
}

fn play(function: &Function) -> Result<()> {
    let (referee, own) = (function.resolve("referee")?, function.resolve(function.name())?);
    let mut ball = loop {
        match function.call_within(referee, Buffer::empty(), TIME_LIMIT).wait() {
            Err(Error::Unavailable) => std::thread::sleep(Duration::from_millis(5)),
            answer => break answer?,
        }
    };
    let [start, end] = numbers(&ball)?;
    while clock::now() < start {
        ball = call_self(function, own, ball)?;
    }
    let mut round_trips = 0u64;
    // Even a player that got no core in time makes one call, so that no rate is zero.
    while round_trips == 0 || clock::now() < end {
        ball = call_self(function, own, ball)?;
        round_trips += 2;
    }
    function.send(referee, function.buffer_with(&round_trips.to_le_bytes())?).wait()?;
    linger()
}

fn call_self(function: &Function, own: Target, ball: Buffer) -> Result<Buffer, Error> {
    let call = function.call(own, ball);
    let (request, responder) = function.recv()?;
    responder.reply(Ok(request.payload));
    call.wait()
}

fn numbers<const N: usize>(payload: &[u8]) -> Result<[u64; N]> {
    let words = payload.as_chunks().0.first_chunk().context("the payload is too short")?;
    Ok(words.map(u64::from_le_bytes))
}
