//! From a file, as people really save it, to a checked [`Scenario`].

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::Scenario;
use crate::error::Error;

const MAX_FILE: u64 = 1 << 20;
/// Keys whose values are the user's own, and so keep their case.
const VERBATIM: [&str; 3] = ["name", "kernel", "pcap"];

pub struct Source {
    /// None if the text is made up from the command line.
    file: Option<PathBuf>,
    text: String,
}

impl Source {
    pub fn read(file: &Path) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        File::open(file)
            .and_then(|opened| opened.take(MAX_FILE + 1).read_to_end(&mut bytes))
            .map_err(|error| Error::in_file(file, format!("cannot be read: {error}")))?;
        if crate::pcap::is_capture(&bytes) {
            return Err(Error::in_file(file, "is a capture, not a scenario; give it with --pcap"));
        }
        if bytes.len() as u64 > MAX_FILE {
            return Err(Error::in_file(file, "a scenario may be at most 1 MiB"));
        }
        let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
            let units: Vec<_> = bytes.as_chunks().0.iter().map(|pair| unit(*pair)).collect();
            String::from_utf16(&units).map_err(|_| Error::in_file(file, "is not valid UTF-16"))
        };
        let text = match &bytes[..] {
            [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
            [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
            _ => str::from_utf8(&bytes).map(String::from).map_err(|error| {
                let text = String::from_utf8_lossy(&bytes).into();
                let source = Self { file: Some(file.into()), text };
                source.at(error.valid_up_to(), "not UTF-8; save the file as UTF-8")
            })?,
        };
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        Ok(Self { file: Some(file.into()), text })
    }

    /// One tenant, with room for any of the built-in kernels on any packet.
    pub fn of_kernel(kernel: &str, has_capture: bool) -> Self {
        let traffic = "traffic = { packets = 10000, size = [64, 1500] }";
        let text = format!(
            "[[tenants]]\nkernel = {}\nl1_memory = '64 KiB'\nl2_memory = '4 MiB'\n{}",
            toml::Value::from(kernel),
            if has_capture { "" } else { traffic },
        );
        Self { file: None, text }
    }

    /// Where relative paths start.
    pub fn folder(&self) -> &Path {
        self.file.as_deref().and_then(Path::parent).unwrap_or("".as_ref())
    }

    pub fn parse(&self, pcap: Option<PathBuf>) -> Result<Scenario, Error> {
        let root = Deserializer::from(self.root()?);
        let mut scenario = Scenario::deserialize(root).map_err(|it| self.explain(&it))?;
        scenario.pcap = pcap.or(scenario.pcap.map(|it| self.folder().join(it)));
        scenario.complete(self)?;
        Ok(scenario)
    }

    /// An error at `path`, such as `tenants.0.kernel`, or at the nearest key that is written.
    pub fn blame(&self, path: &str, cause: impl Display) -> Error {
        let Ok(root) = self.root() else { return self.at(0, cause) };
        let mut found: Option<&Spanned<DeValue>> = None;
        for key in path.split('.') {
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

    fn root(&self) -> Result<Spanned<DeTable<'_>>, Error> {
        let mut root = DeTable::parse(&self.text).map_err(|it| self.explain(&it))?;
        self.fold_table(root.get_mut())?;
        Ok(root)
    }

    /// Lower-cases keys and keywords.
    fn fold_table(&self, table: &mut DeTable) -> Result<(), Error> {
        for (key, mut value) in std::mem::take(table) {
            let folded = key.get_ref().to_lowercase();
            if !VERBATIM.contains(&folded.as_str()) {
                self.fold_value(value.get_mut())?;
            }
            if table.insert(Spanned::new(key.span(), folded.clone().into()), value).is_some() {
                let cause = format!("`{folded}` is given twice; case does not matter");
                return Err(self.at(key.span().start, cause));
            }
        }
        Ok(())
    }

    fn fold_value(&self, value: &mut DeValue) -> Result<(), Error> {
        match value {
            DeValue::String(text) => *text = text.trim().to_lowercase().into(),
            DeValue::Table(table) => self.fold_table(table)?,
            DeValue::Array(items) => {
                items.iter_mut().try_for_each(|item| self.fold_value(item.get_mut()))?;
            }
            _ => {}
        }
        Ok(())
    }

    fn explain(&self, error: &toml::de::Error) -> Error {
        let cause = error.message().trim_end().replacen("unknown field", "unknown key", 1);
        let cause = cause.replacen("missing field", "missing key", 1);
        self.at(error.span().map_or(0, |span| span.start), cause)
    }

    fn at(&self, offset: usize, cause: impl Display) -> Error {
        let Some(file) = &self.file else { return Error::Input(cause.to_string()) };
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|it| *it != '\n').count() + 1;
        Error::Input(format!("{}:{line}:{column}: {cause}", file.display()))
    }
}
