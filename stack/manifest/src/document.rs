//! A TOML file as people really save it: with a byte-order mark, any line ends, and in any case.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use crate::{Bytes, Diagnostic, Problem};

const MAX_FILE: Bytes = Bytes(1 << 20);

/// What sets one kind of file apart.
#[derive(Debug)]
pub struct Dialect {
    /// Such as "manifest".
    pub name: &'static str,
    /// Keys whose values belong to the user, and so keep their case.
    pub verbatim: &'static [&'static str],
    /// Tables whose keys are names that the user chose, and so are none of those.
    pub named: &'static [&'static str],
}

#[derive(Debug)]
pub struct Document {
    file: PathBuf,
    text: String,
    dialect: &'static Dialect,
}

fn decode(bytes: &[u8], file: &Path) -> Result<String, Diagnostic> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().map(|pair| unit(*pair)).collect();
        String::from_utf16(&units).map_err(|_| Diagnostic::of_file(file, "is not valid UTF-16"))
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => str::from_utf8(bytes).map(String::from).map_err(|error| {
            let text = String::from_utf8_lossy(bytes);
            Diagnostic::at(file, &text, error.valid_up_to(), "not UTF-8; save the file as UTF-8")
        }),
    }
}

impl Document {
    pub fn read(file: &Path, dialect: &'static Dialect) -> Result<Self, Diagnostic> {
        Self::read_unless(file, dialect, |_| None)
    }

    /// `objection` sees the file's first bytes, and may say what other kind of file it is.
    pub fn read_unless(
        file: &Path,
        dialect: &'static Dialect,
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
            let article = if dialect.name.starts_with(['a', 'e', 'i', 'o']) { "an" } else { "a" };
            let cause = format!("{article} {} may be at most {MAX_FILE}", dialect.name);
            return Err(Diagnostic::of_file(file, cause));
        }
        Ok(Self::new(&decode(&bytes, file)?, file, dialect))
    }

    /// For text in hand. `file` names it in errors, unless it is empty.
    pub fn new(text: &str, file: &Path, dialect: &'static Dialect) -> Self {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Self { file: file.into(), text, dialect }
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
        match self.root()?.get_ref().get("version").map(Spanned::get_ref) {
            Some(DeValue::Integer(version)) if version.as_str() != ours.to_string() => {
                let kind = self.dialect.name;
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
        T::deserialize(Deserializer::from(self.root()?)).map_err(|error| self.explain(&error))
    }

    /// An error where these keys are written, or at the nearest enclosing one that is.
    pub fn blame<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a str>,
        cause: impl Display,
    ) -> Diagnostic {
        let Ok(root) = self.root() else { return self.at(0, cause) };
        let mut found: Option<&Spanned<DeValue>> = None;
        for key in keys {
            let next = match found.map(Spanned::get_ref) {
                None => root.get_ref().get(key),
                Some(DeValue::Table(table)) => table.get(key),
                Some(DeValue::Array(items)) => key.parse().ok().and_then(|n: usize| items.get(n)),
                Some(_) => None,
            };
            let Some(next) = next else { break };
            found = Some(next);
        }
        self.at(found.map_or(0, |value| value.span().start), cause)
    }

    pub(crate) fn root(&self) -> Result<Spanned<DeTable<'_>>, Diagnostic> {
        let mut root = DeTable::parse(&self.text).map_err(|error| self.explain(&error))?;
        self.fold_table(root.get_mut(), false).map(|()| root)
    }

    /// Lower-cases keys, names and keywords.
    fn fold_table(&self, table: &mut DeTable, keys_are_names: bool) -> Result<(), Diagnostic> {
        let Dialect { verbatim, named, .. } = self.dialect;
        for (key, mut value) in std::mem::take(table) {
            let folded = key.get_ref().to_lowercase();
            if keys_are_names || !verbatim.contains(&folded.as_str()) {
                self.fold_value(
                    value.get_mut(),
                    !keys_are_names && named.contains(&folded.as_str()),
                )?;
            }
            if table.insert(Spanned::new(key.span(), folded.clone().into()), value).is_some() {
                let cause = format!("`{folded}` is given twice; case does not matter");
                return Err(self.at(key.span().start, cause));
            }
        }
        Ok(())
    }

    fn fold_value(&self, value: &mut DeValue, keys_are_names: bool) -> Result<(), Diagnostic> {
        match value {
            DeValue::String(text) => *text = text.trim().to_lowercase().into(),
            DeValue::Table(table) => self.fold_table(table, keys_are_names)?,
            DeValue::Array(items) => {
                items.iter_mut().try_for_each(|item| self.fold_value(item.get_mut(), false))?;
            }
            _ => {}
        }
        Ok(())
    }

    fn explain(&self, error: &toml::de::Error) -> Diagnostic {
        let cause = error.message().trim_end().replacen("unknown field", "unknown key", 1);
        let cause = cause.replacen("missing field", "missing key", 1);
        self.at(error.span().map_or(0, |span| span.start), cause)
    }

    fn at(&self, offset: usize, cause: impl Display) -> Diagnostic {
        Diagnostic::at(&self.file, &self.text, offset, cause)
    }
}
