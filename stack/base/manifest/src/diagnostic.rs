//! Errors that point at a place in the file.

use std::fmt;
use std::path::{Path, PathBuf};

/// What is wrong with a manifest, and under which key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// Such as `["routes", "0", "function"]`.
    pub keys: Vec<String>,
    pub cause: String,
}

impl Problem {
    pub(crate) fn at(keys: &[&str], cause: impl Into<String>) -> Self {
        Self { keys: keys.iter().map(|key| key.to_string()).collect(), cause: cause.into() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.keys.join("."), self.cause)
    }
}

impl std::error::Error for Problem {}

/// Prints as `file:line:column: cause`, above the line itself.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    file: PathBuf,
    cause: String,
    place: Option<Place>,
}

#[derive(Clone, Debug)]
struct Place {
    line: usize,
    column: usize,
    excerpt: String,
}

impl Diagnostic {
    const LONGEST_EXCERPT: usize = 160;

    pub fn of_file(file: &Path, cause: impl fmt::Display) -> Self {
        Self { file: file.into(), cause: cause.to_string(), place: None }
    }

    pub(crate) fn at(file: &Path, text: &str, offset: usize, cause: impl fmt::Display) -> Self {
        let before = &text[..text.floor_char_boundary(offset)];
        let start = before.rfind('\n').map_or(0, |newline| newline + 1);
        let line = text[start..].lines().next().unwrap_or_default();
        let place = Place {
            line: before.matches('\n').count() + 1,
            column: before[start..].chars().count() + 1,
            excerpt: line
                .replace(char::is_control, " ")
                .chars()
                .take(Self::LONGEST_EXCERPT)
                .collect(),
        };
        Self { place: Some(place), ..Self::of_file(file, cause) }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (file, cause) = (self.file.display(), &self.cause);
        if self.file.as_os_str().is_empty() {
            return cause.fmt(f);
        }
        let Some(Place { line, column, excerpt }) = &self.place else {
            return write!(f, "{file}: {cause}");
        };
        write!(f, "{file}:{line}:{column}: {cause}")?;
        if *column <= Self::LONGEST_EXCERPT && !excerpt.is_empty() {
            write!(f, "\n    {excerpt}\n    {:>column$}", "^")?;
        }
        Ok(())
    }
}

impl std::error::Error for Diagnostic {}
