//! The app manifest: its schema, its checks and the plan that it resolves to.
//!
//! ```
//! let text = r#"
//!     [functions.hello]
//!     command = ["true"]
//!
//!     [[routes]]
//!     path = "/"
//!     function = "hello"
//! "#;
//! let manifest = offpath_manifest::parse(text, "app.toml".as_ref())?;
//! let plan = manifest.plan().unwrap();
//! assert_eq!(plan.nodes, ["worker", "ingress"]);
//! # Ok::<(), offpath_manifest::Diagnostic>(())
//! ```
#![forbid(unsafe_code)]

mod access;
mod case_blind;
mod cpus;
mod diagnostic;
mod document;
mod elastic;
mod handler;
pub mod inventory;
mod lambda;
mod machine;
mod network;
mod plan;
mod read;
mod resolve;
mod schema;
mod units;
mod web;
mod workers;

pub use access::{FStack, RateLimit, Tls};
pub use case_blind::CaseBlind;
pub use cpus::Cpus;
pub use diagnostic::{Diagnostic, Problem};
pub use document::Document;
pub use elastic::{Scaling, Start};
pub use handler::Rdma;
pub use lambda::{LambdaPlan, LambdaScheduler, Lambdas, Match};
pub use machine::find_program;
pub use network::{FabricKind, LocalCalls, Mode, Network, PoolImport, Transfer, WaitPolicy};
pub use plan::{Class, FunctionPlan, MAX_INSTANCES, Plan, RoutePlan, TenantPlan};
pub use read::{load, load_part, load_placed, parse};
pub use schema::{Function, Gateway, Manifest, Route, Tenant};
pub use units::{Bytes, Span};
pub use web::Protocol;
pub use workers::Workers;
