//! Real agents, engines and functions, as threads of one process.

mod calls;
mod cluster;
mod copies;
mod garbage;
