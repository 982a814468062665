//! Online Boutique: a shop made of ten services, after Google's microservices demo.
//!
//! The services know only [`Mesh`], so the same code runs as Offpath functions and, as a baseline,
//! as plain HTTP servers.
#![forbid(unsafe_code)]

pub mod frontend;
pub mod mesh;
pub mod money;
pub mod services;

pub use mesh::{Fault, Mesh, Payload, Service};
