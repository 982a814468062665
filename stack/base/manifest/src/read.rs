//! From a file to a checked [`Manifest`].

use std::path::Path;

use crate::inventory::{Inventory, Placement};
use crate::{Diagnostic, Document, Manifest, Plan, Problem, machine};

const KIND: &str = "manifest";

/// Reads and checks a manifest, and fills in its defaults.
pub fn load(file: &Path) -> Result<Manifest, Diagnostic> {
    resolve(&Document::read(file, KIND)?, machine::check)
}

/// Like [`load`], on a machine that runs only the functions of `node`, or none.
pub fn load_part(file: &Path, node: Option<&str>) -> Result<Manifest, Diagnostic> {
    let check = |plan: &Plan| machine::check_programs(plan, |it| Some(it) == node);
    resolve(&Document::read(file, KIND)?, check)
}

/// Like [`load`], for text in hand. `file` names it in errors and anchors its relative paths.
pub fn parse(text: &str, file: &Path) -> Result<Manifest, Diagnostic> {
    resolve(&Document::new(text, file, KIND), machine::check)
}

/// Like [`load`], for the cluster of `inventory`. It looks only for the programs that `machine`
/// runs.
pub fn load_placed(
    file: &Path,
    inventory: &Inventory,
    machine: Option<&str>,
) -> Result<(Manifest, Placement), Diagnostic> {
    let document = Document::read(file, KIND)?;
    let mut manifest = resolve(&document, |_| Ok(()))?;
    let mut place = || {
        let placement = inventory.place(&mut manifest)?;
        let node = machine.and_then(|machine| placement.hosted_by(machine));
        machine::check_programs(&manifest.plan()?, |it| Some(it) == node)?;
        Ok(placement)
    };
    let placement = place().map_err(|problem| document.locate(&problem))?;
    Ok((manifest, placement))
}

fn resolve(
    document: &Document,
    check_machine: impl Fn(&Plan) -> Result<(), Problem>,
) -> Result<Manifest, Diagnostic> {
    let blame = |problem| document.locate(&problem);
    document.check_version(Manifest::VERSION)?;
    let mut manifest = document.deserialize::<Manifest>()?;
    manifest.fill_defaults(&document.folder()?);
    check_machine(&manifest.plan().map_err(blame)?).map_err(blame)?;
    Ok(manifest)
}

impl Manifest {
    /// The defaults that depend on other parts of the file.
    fn fill_defaults(&mut self, folder: &Path) {
        for function in self.functions.values_mut() {
            if function.tenant.is_empty() && self.tenants.len() == 1 {
                function.tenant.extend(self.tenants.keys().cloned());
            }
            if function.node.is_empty() && function.nodes.is_empty() && self.nodes.len() == 1 {
                function.node.clone_from(&self.nodes[0]);
            }
            if function.command.is_empty() && function.lambda.is_none() {
                function.command =
                    function.handler_command().or(function.web_command()).unwrap_or_default();
            }
            function.scale.iter_mut().for_each(|scale| scale.max = Some(scale.most()));
            function.rdma.iter_mut().for_each(|rdma| rdma.spare = Some(rdma.spare()));
            for volume in &mut function.volumes {
                *volume = folder.join(&volume).components().collect();
            }
            function.wait.get_or_insert(self.network.wait);
            function.directory = folder.join(&function.directory).components().collect();
        }
        self.gateway.workers.max = Some(self.gateway.workers.most());
        for method in self.routes.iter_mut().flat_map(|route| &mut route.methods) {
            method.make_ascii_uppercase();
        }
        self.fill_access(folder);
    }
}
