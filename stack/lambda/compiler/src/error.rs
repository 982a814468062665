//! Why a build failed, by whose fault it is.

use std::fmt::Display;
use std::path::Path;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The user's files or options.
    #[error("{0}")]
    Input(String),
    /// This machine, or its clang.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub fn is_input(&self) -> bool {
        matches!(self, Self::Input(_))
    }

    pub(crate) fn in_file(path: &Path, cause: impl Display) -> Self {
        Self::Input(format!("{}: {cause}", path.display()))
    }
}
