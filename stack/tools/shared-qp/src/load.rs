//! Threads that each post a batch, wait for it and post the next. What they move is verified.

use std::net::SocketAddr;
use std::sync::Barrier;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use offpath_qp_pool::REGION_BYTES;
use offpath_verbs::{Device, Port};
use serde::Serialize;

use crate::broker::MOST_PAIRS;
use crate::client::{Client, Direct, Shared};
use crate::protocol::{Kind, MOST_IN_BATCH, Request};
use crate::worker::MOST_CLIENTS;

/// A region's first half holds what leaves, and its second what arrives.
const HALF: usize = REGION_BYTES / 2;
const MOST_THREADS: usize = MOST_PAIRS * MOST_CLIENTS;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_name = "IP:PORT")]
    peer: SocketAddr,
    /// The broker's, for shared points.
    #[arg(long)]
    socket: Option<String>,
    #[arg(long, ignore_case = true)]
    operation: Kind,
    /// The bytes in each request.
    #[arg(long, default_value_t = 64)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=(HALF / MOST_IN_BATCH) as i64))]
    size: u32,
    /// For each point.
    #[arg(long, default_value = "1", value_parser = seconds)]
    seconds: Duration,
    /// Such as direct:4:1 or shared:4:16. They are measured in turn.
    #[arg(required = true, value_name = "PATH:THREADS:BATCH", value_parser = point)]
    points: Vec<Point>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Path {
    Direct,
    Shared,
}

#[derive(Clone, Copy, Debug, Serialize)]
struct Point {
    path: Path,
    threads: usize,
    batch: usize,
}

#[derive(Serialize)]
struct Outcome {
    #[serde(flatten)]
    point: Point,
    requests: usize,
    rps: f64,
    /// From posting a batch until all of it has completed.
    latency_us: f64,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.parse().ok().filter(|it| (0.001..=3600.0).contains(it));
    number.map(Duration::from_secs_f64).ok_or("give a number from 0.001 to 3600")
}

fn point(text: &str) -> Result<Point, String> {
    let parse = || {
        let [path, threads, batch] = text.split(':').collect::<Vec<_>>()[..] else { return None };
        let count = |text: &str, most| text.parse().ok().filter(|it| (1..=most).contains(it));
        let (threads, batch) = (count(threads, MOST_THREADS)?, count(batch, MOST_IN_BATCH)?);
        Some(Point { path: Path::from_str(path, true).ok()?, threads, batch })
    };
    parse().ok_or_else(|| {
        format!(
            "give direct or shared, 1 to {MOST_THREADS} threads and a batch of 1 to {MOST_IN_BATCH}"
        )
    })
}

/// One thread's part in a point. It has `HALF` bytes of the peer's memory to itself.
struct Driver<'a> {
    client: &'a mut dyn Client,
    options: &'a Options,
    batch: usize,
    remote: u64,
}

impl Driver<'_> {
    fn requests(&self, kind: Kind) -> Vec<Request> {
        let length = self.options.size;
        let request = |at: u32| {
            let (leaves, arrives) = (at * length, HALF as u32 + at * length);
            let (offset, other) = match kind {
                Kind::Read => (arrives, self.remote + u64::from(leaves)),
                Kind::Write => (leaves, self.remote + u64::from(leaves)),
                Kind::Send => (leaves, arrives.into()),
            };
            Request { kind, length, offset, other }
        };
        (0..self.batch as u32).map(request).collect()
    }

    fn once(&mut self, kind: Kind) -> Result<()> {
        self.client.run(&self.requests(kind))
    }

    /// Fills both halves with fresh noise, so that only this point's requests can make them equal.
    fn prepare(&mut self) -> Result<()> {
        self.client.region().iter().for_each(|word| word.store(fastrand::u64(..), Relaxed));
        if self.options.operation == Kind::Read { self.once(Kind::Write) } else { Ok(()) }
    }

    fn verify(&mut self) -> Result<()> {
        if self.options.operation == Kind::Write {
            self.once(Kind::Read)?;
        }
        let bytes = |from: usize| {
            let words = self.client.region()[from / 8..].iter();
            words
                .flat_map(|it| it.load(Relaxed).to_ne_bytes())
                .take(self.batch * self.options.size as usize)
        };
        ensure!(bytes(0).eq(bytes(HALF)), "the data that came back is not the data that left");
        Ok(())
    }

    /// Returns how many batches it has run, when it began and when it ended. No thread's checks
    /// fall in another's time.
    fn drive(&mut self, together: &Barrier) -> Result<(usize, Instant, Instant)> {
        let (prepared, batch) = (self.prepare(), self.requests(self.options.operation));
        together.wait();
        let timed = prepared.and_then(|()| {
            let (start, mut batches) = (Instant::now(), 0);
            loop {
                self.client.run(&batch)?;
                batches += 1;
                let now = Instant::now();
                if now - start >= self.options.seconds {
                    return Ok((batches, start, now));
                }
            }
        });
        together.wait();
        timed.and_then(|timed| self.verify().map(|()| timed))
    }
}

fn measure(options: &Options, point: Point, clients: &mut [Box<dyn Client>]) -> Result<Outcome> {
    let (needed, room) = ((point.threads * HALF) as u64, clients[0].remote_bytes());
    ensure!(
        needed <= room,
        "these threads need {needed} bytes of the peer's memory, and it has {room}"
    );
    let together = &Barrier::new(point.threads);
    let runs = thread::scope(|scope| {
        let threads = clients[..point.threads].iter_mut().enumerate().map(|(index, client)| {
            let (client, remote) = (&mut **client, (index * HALF) as u64);
            scope.spawn(move || {
                Driver { client, options, batch: point.batch, remote }.drive(together)
            })
        });
        let joined = Vec::from_iter(threads).into_iter().map(|it| it.join().expect("none panics"));
        joined.collect::<Result<Vec<_>>>()
    })?;
    let batches: usize = runs.iter().map(|it| it.0).sum();
    let waited: Duration = runs.iter().map(|(_, start, end)| *end - *start).sum();
    let (first, last) =
        runs.iter().fold((runs[0].1, runs[0].2), |(first, last), (_, start, end)| {
            (first.min(*start), last.max(*end))
        });
    let requests = batches * point.batch;
    let rps = requests as f64 / (last - first).as_secs_f64();
    Ok(Outcome { point, requests, rps, latency_us: waited.as_secs_f64() * 1e6 / batches as f64 })
}

pub fn run(options: &Options) -> Result<()> {
    let most = |path| options.points.iter().filter(|it| it.path == path).map(|it| it.threads).max();
    let mut clients: [Vec<Box<dyn Client>>; 2] = Default::default();
    for _ in 0..most(Path::Shared).unwrap_or(0) {
        let socket = options.socket.as_deref().context("shared points need --socket")?;
        clients[Path::Shared as usize].push(Box::new(Shared::connect(socket)?));
    }
    if let Some(threads) = most(Path::Direct) {
        let device = Device::open(Port::find(None, None)?)?;
        for _ in 0..threads {
            clients[Path::Direct as usize].push(Box::new(Direct::connect(&device, options.peer)?));
        }
    }
    for point in &options.points {
        let outcome = measure(options, *point, &mut clients[point.path as usize])?;
        println!("{}", serde_json::to_string(&outcome)?);
    }
    Ok(())
}
