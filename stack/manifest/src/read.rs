//! From a file, as people really save it, to a checked [`Manifest`].

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use crate::{Bytes, Diagnostic, Manifest, Plan, Problem, machine};

const MAX_FILE: Bytes = Bytes(1 << 20);
/// Keys whose values belong to the user's program or to HTTP, and so keep their case.
const VERBATIM: [&str; 6] = ["command", "device", "directory", "env", "path", "listen"];
/// Tables whose keys are names that the user chose.
const NAMED: [&str; 2] = ["tenants", "functions"];

/// Reads and checks a manifest, and fills in its defaults.
pub fn load(file: &Path) -> Result<Manifest, Diagnostic> {
    parse(&read(file)?, file)
}

/// Like [`load`], on a machine that runs only the functions of `node`, or none.
pub fn load_part(file: &Path, node: Option<&str>) -> Result<Manifest, Diagnostic> {
    parse_for(&read(file)?, file, |plan| machine::check_programs(plan, |it| Some(it) == node))
}

fn read(file: &Path) -> Result<String, Diagnostic> {
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|opened| opened.take(MAX_FILE.0 + 1).read_to_end(&mut bytes))
        .map_err(|error| Diagnostic::of_file(file, format!("cannot be read: {error}")))?;
    if bytes.len() as u64 > MAX_FILE.0 {
        return Err(Diagnostic::of_file(file, format!("a manifest may be at most {MAX_FILE}")));
    }
    decode(&bytes, file)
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

/// Like [`load`], for text in hand. `file` names it in errors and anchors its relative paths.
pub fn parse(text: &str, file: &Path) -> Result<Manifest, Diagnostic> {
    parse_for(text, file, machine::check)
}

fn parse_for(
    text: &str,
    file: &Path,
    check_machine: impl Fn(&Plan) -> Result<(), Problem>,
) -> Result<Manifest, Diagnostic> {
    let text = &text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let from_toml = |error: toml::de::Error| {
        let cause = error.message().trim_end().replacen("unknown field", "unknown key", 1);
        let cause = cause.replacen("missing field", "missing key", 1);
        Diagnostic::at(file, text, error.span().map_or(0, |span| span.start), cause)
    };
    let mut root = DeTable::parse(text).map_err(from_toml)?;
    fold_table(root.get_mut(), false).map_err(|key| {
        let cause = format!("`{}` is given twice; case does not matter", key.get_ref());
        Diagnostic::at(file, text, key.span().start, cause)
    })?;
    let from_problem = |problem: Problem| {
        Diagnostic::at(file, text, problem.locate(root.get_ref()).start, problem)
    };

    check_version(root.get_ref()).map_err(from_problem)?;
    let mut manifest =
        Manifest::deserialize(Deserializer::from(root.clone())).map_err(from_toml)?;
    let absolute = std::path::absolute(file).map_err(|error| Diagnostic::of_file(file, error))?;
    manifest.fill_defaults(absolute.parent().unwrap_or(&absolute));
    let plan = manifest.plan().map_err(from_problem)?;
    check_machine(&plan).map_err(from_problem)?;
    Ok(manifest)
}

/// Comes first, because a newer file may have keys that would get a more puzzling error.
fn check_version(root: &DeTable) -> Result<(), Problem> {
    let ours = Manifest::VERSION.to_string();
    match root.get("version").map(Spanned::get_ref) {
        Some(DeValue::Integer(version)) if version.as_str() != ours => Err(Problem::at(
            &["version"],
            format!("this Offpath reads manifest version {ours}, not {version}; upgrade it"),
        )),
        _ => Ok(()),
    }
}

/// Lower-cases keys, names and keywords. Fails with a key that then appears twice.
fn fold_table(table: &mut DeTable, keys_are_names: bool) -> Result<(), Spanned<String>> {
    for (key, mut value) in std::mem::take(table) {
        let folded = key.get_ref().to_lowercase();
        if keys_are_names || !VERBATIM.contains(&folded.as_str()) {
            fold_value(value.get_mut(), !keys_are_names && NAMED.contains(&folded.as_str()))?;
        }
        if table.insert(Spanned::new(key.span(), folded.clone().into()), value).is_some() {
            return Err(Spanned::new(key.span(), folded));
        }
    }
    Ok(())
}

fn fold_value(value: &mut DeValue, keys_are_names: bool) -> Result<(), Spanned<String>> {
    match value {
        DeValue::String(text) => *text = text.trim().to_lowercase().into(),
        DeValue::Table(table) => fold_table(table, keys_are_names)?,
        DeValue::Array(items) => {
            items.iter_mut().try_for_each(|item| fold_value(item.get_mut(), false))?;
        }
        _ => {}
    }
    Ok(())
}

impl Manifest {
    /// The defaults that depend on other parts of the file.
    fn fill_defaults(&mut self, folder: &Path) {
        for function in self.functions.values_mut() {
            if function.tenant.is_empty() && self.tenants.len() == 1 {
                function.tenant.extend(self.tenants.keys().cloned());
            }
            if function.node.is_empty() && self.nodes.len() == 1 {
                function.node.clone_from(&self.nodes[0]);
            }
            function.wait.get_or_insert(self.network.wait);
            function.directory = folder.join(&function.directory).components().collect();
        }
        for method in self.routes.iter_mut().flat_map(|route| &mut route.methods) {
            method.make_ascii_uppercase();
        }
    }
}
