//! A TOML file that can say where in it an error is.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::case_blind::Value;
use crate::{Bytes, Diagnostic, Problem};

const MAX_FILE: Bytes = Bytes(1 << 20);

#[derive(Debug)]
pub struct Document {
    file: PathBuf,
    text: String,
    /// Such as "manifest".
    kind: &'static str,
}

/// The value of `key` in a table, or of that index in an array.
pub(crate) fn part<'a, 'i>(
    value: &'a Spanned<DeValue<'i>>,
    key: &str,
) -> Option<&'a Spanned<DeValue<'i>>> {
    match value.get_ref() {
        DeValue::Table(table) => {
            let in_any_case = || table.iter().find(|it| it.0.get_ref().to_lowercase() == key);
            table.get(key).or_else(|| Some(in_any_case()?.1))
        }
        DeValue::Array(items) => items.get(key.parse::<usize>().ok()?),
        _ => None,
    }
}

impl Document {
    pub fn read(file: &Path, kind: &'static str) -> Result<Self, Diagnostic> {
        Self::read_unless(file, kind, |_| None)
    }

    /// `objection` sees the file's first bytes, and may say what other kind of file it is.
    pub fn read_unless(
        file: &Path,
        kind: &'static str,
        objection: impl Fn(&[u8]) -> Option<&'static str>,
    ) -> Result<Self, Diagnostic> {
        let mut bytes = Vec::new();
        File::open(file)
            .and_then(|opened| opened.take(MAX_FILE.0 + 1).read_to_end(&mut bytes))
            .map_err(|error| Diagnostic::of_file(file, format!("cannot be read: {error}")))?;
        if let Some(cause) = objection(&bytes) {
            return Err(Diagnostic::of_file(file, cause));
        }
        if bytes.len() as u64 > MAX_FILE.0 {
            let article = if kind.starts_with(['a', 'e', 'i', 'o']) { "an" } else { "a" };
            let cause = format!("{article} {kind} may be at most {MAX_FILE}");
            return Err(Diagnostic::of_file(file, cause));
        }
        let text = offpath_os::text::decode(&bytes).map_err(|before| {
            Diagnostic::at(file, &before, before.len(), "not UTF-8; save the file as UTF-8")
        });
        Ok(Self::new(&text?, file, kind))
    }

    /// For text in hand. `file` names it in errors, unless it is empty.
    pub fn new(text: &str, file: &Path, kind: &'static str) -> Self {
        Self { file: file.into(), text: text.into(), kind }
    }

    pub fn file(&self) -> &Path {
        &self.file
    }

    /// What the file's relative paths start from.
    pub(crate) fn folder(&self) -> Result<PathBuf, Diagnostic> {
        let file = std::path::absolute(&self.file);
        let file = file.map_err(|error| Diagnostic::of_file(&self.file, error))?;
        Ok(file.parent().unwrap_or(&file).into())
    }

    /// Comes first, because a newer file may have keys that would get a more puzzling error.
    pub(crate) fn check_version(&self, ours: u32) -> Result<(), Diagnostic> {
        match part(&self.root()?, "version").map(Spanned::get_ref) {
            Some(DeValue::Integer(version)) if version.as_str() != ours.to_string() => {
                let kind = self.kind;
                let cause =
                    format!("this Offpath reads {kind} version {ours}, not {version}; upgrade it");
                Err(self.locate(&Problem::at(&["version"], cause)))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn locate(&self, problem: &Problem) -> Diagnostic {
        self.blame(problem.keys.iter().map(String::as_str), problem)
    }

    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T, Diagnostic> {
        T::deserialize(Value(self.root()?))
            .map_err(|fault| self.at(fault.offset.unwrap_or(0), fault))
    }

    /// An error where these keys are written, or at the nearest enclosing one that is.
    pub fn blame<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a str>,
        cause: impl Display,
    ) -> Diagnostic {
        let Ok(root) = self.root() else { return self.at(0, cause) };
        let (mut found, mut keys) = (&root, keys.into_iter());
        while let Some(next) = keys.next().and_then(|key| part(found, key)) {
            found = next;
        }
        self.at(found.span().start, cause)
    }

    pub(crate) fn root(&self) -> Result<Spanned<DeValue<'_>>, Diagnostic> {
        let root = DeTable::parse(&self.text).map_err(|error| {
            self.at(error.span().map_or(0, |span| span.start), error.message().trim_end())
        })?;
        Ok(Spanned::new(0..0, DeValue::Table(root.into_inner())))
    }

    fn at(&self, offset: usize, cause: impl Display) -> Diagnostic {
        Diagnostic::at(&self.file, &self.text, offset, cause)
    }
}
