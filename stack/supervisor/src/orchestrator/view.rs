//! What a function's container may see of this machine.

use std::env;
use std::process::Command;

use offpath_container::View;
use offpath_manifest::{FunctionPlan, Plan};

use crate::rdma;

/// Variables that lead to what a program loads.
const SEARCH_PATHS: [&str; 3] = ["LD_LIBRARY_PATH", "PATH", "PYTHONPATH"];

pub(super) fn of(function: &FunctionPlan, plan: &Plan, command: &Command) -> View {
    let FunctionPlan { spec, tenant, .. } = function;
    let mut view = View { volumes: spec.volumes.clone(), ..View::default() };
    view.needed.push(spec.directory.clone());
    view.needed.extend(offpath_manifest::find_program(spec));
    view.needed.extend(spec.command[1..].iter().map(|word| spec.directory.join(word)));
    let own = command.get_envs().filter_map(|(_, value)| value.map(Into::into));
    let lists = SEARCH_PATHS.into_iter().filter_map(env::var_os).chain(own);
    view.needed.extend(lists.flat_map(|list| Vec::from_iter(env::split_paths(&list))));
    if rdma::is_allowed(plan, *tenant) {
        view.devices = rdma::devices();
    }
    view
}
