//! What one request to the web lambda costs in the sandbox alone, by the number of lambdas.
//!
//! `cargo run --profile lambda -p offpath-lambda-sandbox --example rate`

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use offpath_lambda_abi::{Limits, Loader, Request, Verdict};
use offpath_lambda_sandbox::Sandbox;

const WEB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../examples/lambda/web.c");
const MOST: usize = 1000;
const REQUESTS: usize = 3_000;
const ROUNDS: usize = 300;

fn main() -> Result<(), Box<dyn Error>> {
    let wasm = offpath_lambda_compiler::load(WEB.as_ref(), &[])?;
    let (sandbox, began) = (Sandbox::new()?, Instant::now());
    let mut lambdas = Vec::new();
    for _ in 0..MOST {
        // Loaded afresh, so that each has its own machine code.
        lambdas.push(sandbox.load(&wasm)?.instantiate("web_server", Limits::default())?);
    }
    println!("loading: {:.2?} a lambda", began.elapsed() / MOST as u32);

    for count in [1, 10, 100, MOST] {
        let round = |_| {
            let began = Instant::now();
            for index in (0..count).cycle().take(REQUESTS) {
                let outcome = lambdas[index].run(black_box(&Request::new(b"1")));
                assert!(matches!(outcome.verdict, Ok(Verdict::Reply(it)) if it.status == 200));
            }
            began.elapsed() / REQUESTS as u32
        };
        let mut rounds = Vec::from_iter((0..ROUNDS).map(round));
        rounds.sort();
        println!("{count} in turn: {:?} a request, {:?} at best", rounds[ROUNDS / 2], rounds[0]);
    }
    Ok(())
}
