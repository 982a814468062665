//! The runtime with lambdas written in Rust. `tests/lambdas/test_lambda_runtime.py` runs compiled
//! ones.

mod matching;
mod requests;
mod rig;
mod services;
mod sockets;
mod swap;
