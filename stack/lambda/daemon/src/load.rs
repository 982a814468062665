//! From a plan to the lambdas that it names. This is slow, so it is not for a thread that serves.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;

use anyhow::{Context, Result};
use offpath_lambda_abi::{LambdaInfo, Limits, LoadError, Loader, Metadata, Program};
use offpath_lambda_runtime::{Member, Set, Versions};
use offpath_manifest::{LambdaPlan, Plan};
use sha2::{Digest, Sha256};

use crate::BadInput;

/// `read` gives the program of a lambda's `file`. A lambda that is `running` and has not changed
/// is not loaded again, and so keeps its globals. Gives a set for each core.
pub fn sets(
    plan: &Plan,
    loader: &dyn Loader,
    running: &Versions,
    read: impl Fn(&Path) -> Result<Vec<u8>> + Sync,
) -> Result<Vec<Set>> {
    let cores = plan.runtime.cores();
    let mut files = BTreeMap::<&Path, Vec<_>>::new();
    plan.lambdas.iter().for_each(|lambda| files.entry(&lambda.file).or_default().push(lambda));
    let load_file = |(file, lambdas): &(&Path, Vec<&LambdaPlan>)| {
        let blame = |lambda: &LambdaPlan| format!("lambda {}", lambda.name);
        let wasm = read(file).with_context(|| blame(lambdas[0]))?;
        let metadata = Metadata::read(&wasm).with_context(|| blame(lambdas[0]))?;
        let mut file = File { digest: Sha256::new_with_prefix(&wasm), wasm, metadata, code: None };
        let member = |it: &&_| file.member(it, plan, loader, running).with_context(|| blame(it));
        let copies = lambdas.iter().flat_map(|it| std::iter::repeat_n(it, cores));
        copies.map(member).collect::<Result<Vec<_>>>()
    };
    let members = on_every_core(&Vec::from_iter(files), load_file)?;
    let empty = |_| Set {
        policy: plan.runtime.scheduler.policy(),
        weights: plan.tenants.iter().map(|it| (it.name.clone(), it.weight)).collect(),
        members: Vec::new(),
    };
    let mut sets = Vec::from_iter((0..cores).map(empty));
    for (at, member) in members.into_iter().flatten().enumerate() {
        sets[at % cores].members.push(member);
    }
    for Member { name, .. } in
        sets[0].members.iter().filter(|it| !it.is_on_port && plan.runtime.listen.is_some())
    {
        tracing::warn!(
            "lambda {name} has a route with tokens or a rate limit, so only the gateway and functions can call it"
        );
    }
    Ok(sets)
}

/// A program, which is turned into machine code once if any of its lambdas needs that.
struct File {
    wasm: Vec<u8>,
    digest: Sha256,
    metadata: Metadata,
    code: Option<Box<dyn Program>>,
}

impl File {
    fn member(
        &mut self,
        lambda: &LambdaPlan,
        plan: &Plan,
        loader: &dyn Loader,
        running: &Versions,
    ) -> Result<Member> {
        let entry = entry(lambda, &self.metadata.lambdas)?;
        let (tenant, defaults) = (&plan.tenant(lambda.tenant).name, Limits::default());
        let limits = Limits {
            cycles: lambda.cycles.unwrap_or(defaults.cycles),
            memory: lambda.memory.map_or(defaults.memory, |bytes| bytes.0 as usize),
        };
        // With the tenant, so that no globals pass from one to another.
        let call_rules = format!("{:?}", (tenant, &entry.name, limits));
        let version = self.digest.clone().chain_update(call_rules).finalize().into();
        let instance = if running.get(&lambda.name) == Some(&version) {
            None
        } else {
            let code = self.code.take().map_or_else(|| loader.load(&self.wasm), Ok)?;
            Some(self.code.insert(code).instantiate(&entry.name, limits)?)
        };
        // The port carries no token, and has no share in a route's limit.
        let is_on_port = !plan.is_guarded(lambda.function);
        Ok(Member {
            name: lambda.name.clone(),
            tenant: tenant.clone(),
            id: lambda.id,
            udp_ports: if is_on_port { lambda.udp_ports.clone() } else { Vec::new() },
            is_on_port,
            is_idempotent: lambda.idempotent.unwrap_or(entry.idempotent),
            services: lambda.services.clone(),
            version,
            lambda: instance,
        })
    }
}

fn entry<'a>(lambda: &LambdaPlan, there: &'a [LambdaInfo]) -> Result<&'a LambdaInfo> {
    let named = |name: &str| there.iter().find(|it| it.name == name);
    let known = || Vec::from_iter(there.iter().map(|it| &*it.name)).join(", ");
    Ok(match (&lambda.entry, there) {
        (Some(name), _) => named(name)
            .ok_or_else(|| LoadError::NoSuchLambda { name: name.clone(), known: known() })?,
        (None, [only]) => only,
        (None, _) => named(&lambda.name)
            .ok_or_else(|| BadInput(format!("set `entry` to one of: {}", known())))?,
    })
}

/// Keeps the order, of the results and of the errors.
fn on_every_core<T: Sync, U: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for part in items.chunks(items.len().div_ceil(cores).max(1)) {
            let run = || part.iter().map(&work).collect::<Result<Vec<_>>>();
            threads.push(thread::Builder::new().spawn_scoped(scope, run)?);
        }
        // All are joined first, or the scope would pass on the panic of one that was left.
        let parts = Vec::from_iter(threads.into_iter().map(|thread| thread.join()));
        let mut results = Vec::new();
        for part in parts {
            results.extend(part.ok().context("loading a lambda panicked")??);
        }
        Ok(results)
    })
}
