//! From a file to a checked [`Manifest`].

use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::{Diagnostic, Dialect, Document, Manifest, Plan, Problem, machine};

const DIALECT: Dialect = Dialect {
    name: "manifest",
    verbatim: &["command", "device", "directory", "env", "path", "listen"],
    named: &["tenants", "functions"],
};

/// Reads and checks a manifest, and fills in its defaults.
pub fn load(file: &Path) -> Result<Manifest, Diagnostic> {
    resolve(&Document::read(file, &DIALECT)?, machine::check)
}

/// Like [`load`], on a machine that runs only the functions of `node`, or none.
pub fn load_part(file: &Path, node: Option<&str>) -> Result<Manifest, Diagnostic> {
    let check = |plan: &Plan| machine::check_programs(plan, |it| Some(it) == node);
    resolve(&Document::read(file, &DIALECT)?, check)
}

/// Like [`load`], for text in hand. `file` names it in errors and anchors its relative paths.
pub fn parse(text: &str, file: &Path) -> Result<Manifest, Diagnostic> {
    resolve(&Document::new(text, file, &DIALECT), machine::check)
}

fn resolve(
    document: &Document,
    check_machine: impl Fn(&Plan) -> Result<(), Problem>,
) -> Result<Manifest, Diagnostic> {
    let blame =
        |problem: Problem| document.blame(problem.keys.iter().map(String::as_str), &problem);
    check_version(document.root()?.get_ref()).map_err(blame)?;
    let (mut manifest, file) = (document.deserialize::<Manifest>()?, document.file());
    let absolute = std::path::absolute(file).map_err(|error| Diagnostic::of_file(file, error))?;
    manifest.fill_defaults(absolute.parent().unwrap_or(&absolute));
    check_machine(&manifest.plan().map_err(blame)?).map_err(blame)?;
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
        self.gateway.workers.max = Some(self.gateway.workers.most());
        for method in self.routes.iter_mut().flat_map(|route| &mut route.methods) {
            method.make_ascii_uppercase();
        }
    }
}
