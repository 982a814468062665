//! Every metric's name and meaning, and Prometheus's text format.
//!
//! ```
//! use offpath_metrics::{Metric, Page};
//!
//! let mut page = Page::on("worker1");
//! page.add(Metric::PoolBuffers, &[("tenant", "shop")], 1024);
//! assert!(page.to_string().ends_with("offpath_pool_buffers{node=\"worker1\",tenant=\"shop\"} 1024\n"));
//! ```
//!
//! A loop counts in plain integers of its own, with no atomic, lock or lookup. It writes a [`Page`]
//! only when its supervisor is scraped.
#![forbid(unsafe_code)]

mod latency;
mod names;
mod page;
mod serve;

pub use latency::{Calls, Latency};
pub use names::Metric;
pub use page::Page;
pub use serve::{serve, serve_those};

pub fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}
