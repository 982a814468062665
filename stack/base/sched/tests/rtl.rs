//! The SystemVerilog, run in Verilator, decides as the Rust does in every cycle.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use fastrand::Rng;
use offpath_sched::{Flow, Rr, Scheduler, Wlbvt, Wrr};

const CYCLES: u64 = 12_000;

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|it| panic!("{command:?}: {it}; run ci/setup"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn code(flow: Option<Flow>) -> i64 {
    flow.map_or(-1, |flow| flow as i64)
}

/// Random inputs for `replay.sv`, and the Rust's picks. The load swings between idle and overload.
fn trace(it: &mut dyn Scheduler, queues: usize, units: u32, seed: u64) -> (String, Vec<i64>) {
    let mut random = Rng::with_seed(seed);
    let heaviest = [1, 8, 65535][seed as usize % 3];
    let (mut inputs, mut picks, mut running) = (String::new(), Vec::new(), Vec::new());
    let (mut load, mut senders) = (0.0, 0..queues);
    for now in 0..CYCLES {
        if now % 500 == 0 {
            let first = random.usize(..queues);
            (load, senders) = (random.f64().powi(2), first..random.usize(first + 1..=queues));
        }
        let asks = running.len() < units as usize && random.u8(..8) > 0;
        let picked = if asks { it.pick(now) } else { None };
        let ends = !running.is_empty() && random.u8(..5) < 2;
        let finished = ends.then(|| running.swap_remove(random.usize(..running.len())));
        running.extend(picked);
        finished.inspect(|flow| it.finish(*flow, now));
        let arrived = (random.f64() < load).then(|| random.usize(senders.clone()));
        arrived.inspect(|flow| it.arrive(*flow, now));
        // `set_weight` takes its time from the call before it.
        let weighed = (arrived.is_some() && random.u8(..16) == 0).then(|| random.usize(..queues));
        let weight = random.u32(1..=heaviest);
        weighed.inspect(|flow| it.set_weight(*flow, weight));
        let [arrived, finished, weighed] = [arrived, finished, weighed].map(code);
        writeln!(inputs, "{} {arrived} {finished} {weighed} {weight}", u8::from(asks)).unwrap();
        picks.push(code(picked));
    }
    (inputs, picks)
}

fn compare(queues: usize, units: u32) {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("rtl-{queues}"));
    run(Command::new("verilator")
        .args(["--binary", "-Wall", "-y", "rtl", "tests/replay.sv"])
        .args(["-MAKEFLAGS", "OPT_FAST=-O0 OPT_GLOBAL=-O0 VM_PARALLEL_BUILDS=0"])
        .args([format!("-GQUEUES={queues}"), format!("-GUNITS={units}")])
        .arg("--Mdir")
        .arg(&folder));
    let weights = vec![1; queues];
    for (policy, seed) in (0..3).flat_map(|policy| (0..3).map(move |seed| (policy, seed))) {
        let mut scheduler: Box<dyn Scheduler> = match policy {
            0 => Box::new(Rr::new(queues)),
            1 => Box::new(Wrr::new(&weights)),
            _ => Box::new(Wlbvt::with_shared_divider(&weights, units)),
        };
        let (inputs, expected) = trace(&mut *scheduler, queues, units, seed);
        assert!(expected.iter().filter(|pick| **pick >= 0).count() > 1000);
        std::fs::write(folder.join("trace"), inputs).unwrap();
        let output = run(Command::new(folder.join("Vreplay"))
            .current_dir(&folder)
            .args(["+trace=trace", &format!("+policy={policy}")]));
        let picks = output.lines().filter_map(|line| line.strip_prefix("pick "));
        let picks: Vec<i64> = picks.map(|pick| pick.parse().unwrap()).collect();
        assert_eq!(picks.len(), expected.len());
        let differs = picks.iter().zip(&expected).position(|(ours, theirs)| ours != theirs);
        assert_eq!(differs, None, "the first cycle that differs, policy {policy}, seed {seed}");
    }
}

#[test]
fn five_queues_on_three_units() {
    compare(5, 3);
}

#[test]
fn the_papers_128_queues_on_32_units() {
    compare(128, 32);
}
