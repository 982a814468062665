use std::fmt::Display;
use std::path::Path;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The user's files or arguments are at fault.
    #[error("{0}")]
    Input(String),
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub fn in_file(file: &Path, cause: impl Display) -> Self {
        Self::Input(format!("{}: {cause}", file.display()))
    }
}
