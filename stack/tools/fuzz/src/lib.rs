//! What must hold for any input to a parser. Each module's `check` panics if it does not.
//!
//! `ci/fuzz` searches for such an input, starting from the files in `seeds/`.

pub mod frame;
pub mod http;
