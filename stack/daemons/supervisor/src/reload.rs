//! Reads the manifest again, and gives its routes to the gateway while that serves.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use offpath_control::blob;
use offpath_control::control_socket::{Directive, Secrets};
use offpath_manifest::{Manifest, Plan};
use serde_json::Value;

use crate::process::Role;
use crate::{Supervisor, lambdas};
use offpath_control::admin::Failure::{self, Refused};

/// A worker that takes longer is stopped or starting, and will find the directive when it goes on.
const TIME_LIMIT: Duration = Duration::from_secs(2);

/// The keys of `[gateway]` that only a restart changes. So it is with all else but `routes`,
/// the weights and [`lambdas::SWAPPED`].
const FIXED: [&str; 5] = [
    "/gateway/cpus",
    "/gateway/fstack",
    "/gateway/listen",
    "/gateway/node",
    "/gateway/workers/max",
];

/// Reads the manifest as it was read at the start, with the same options.
pub type Reader<'a> = &'a dyn Fn() -> Result<Manifest>;

pub(crate) struct Reloads<'a> {
    read: Reader<'a>,
    /// What the app was started with, which fixes its pools and links.
    first: Manifest,
    /// What it serves now.
    last: Manifest,
    pub applied: u64,
    pub refused: u64,
}

impl<'a> Reloads<'a> {
    pub fn new(manifest: &Manifest, read: Reader<'a>) -> Self {
        Self { read, first: manifest.clone(), last: manifest.clone(), applied: 0, refused: 0 }
    }
}

/// The keys that lead to the first difference.
fn difference(old: &Value, new: &Value) -> Option<Vec<String>> {
    let (Value::Object(old), Value::Object(new)) = (old, new) else {
        return (old != new).then(Vec::new);
    };
    old.keys().chain(new.keys()).find_map(|key| {
        let [old, new] = [old, new].map(|it| it.get(key).unwrap_or(&Value::Null));
        Some([vec![key.clone()], difference(old, new)?].concat())
    })
}

/// Refuses what cannot be changed in an app that was started from `first`.
fn check(first: &Manifest, new: &Manifest) -> Result<Plan> {
    let fixed_part = |manifest| {
        let mut value = serde_json::to_value(manifest)?;
        let kept = FIXED.map(|key| value.pointer(key).cloned());
        (value["gateway"], value["routes"]) = (Value::Null, Value::Null);
        for (key, kept) in FIXED.into_iter().zip(kept) {
            value[key[1..].replace('/', ".")] = kept.unwrap_or_default();
        }
        for tenant in value["tenants"].as_object_mut().into_iter().flat_map(|it| it.values_mut()) {
            tenant["weight"] = Value::Null;
        }
        for function in
            value["functions"].as_object_mut().into_iter().flat_map(|it| it.values_mut())
        {
            if !function["lambda"].is_null() {
                lambdas::SWAPPED.into_iter().for_each(|key| function[key] = Value::Null);
            }
        }
        anyhow::Ok(value)
    };
    if let Some(keys) = difference(&fixed_part(first)?, &fixed_part(new)?) {
        bail!("`{}` cannot change in a reload; restart the app", keys.join("."));
    }
    if first.gateway.tls.is_some() != new.gateway.tls.is_some() {
        bail!("`gateway.tls` cannot come or go in a reload; restart the app");
    }
    let (running, plan) = (first.plan()?, new.plan()?);
    let is_reached = |tenant| running.routes.iter().any(|route| route.tenant == tenant);
    if let Some(route) = plan.routes.iter().find(|route| !is_reached(route.tenant)) {
        bail!(
            "route `{}` leads to tenant `{}`, which had no route when the app started, so the \
             gateway has no pool for it; restart the app",
            route.path,
            plan.tenant(route.tenant).name
        );
    }
    Ok(plan)
}

impl Supervisor<'_> {
    /// The `named` functions start anew even if their code seems the same.
    pub(crate) fn reload(&mut self, named: &[String]) -> Result<(), Failure> {
        let outcome = self.try_reload(named);
        self.reloads.applied += u64::from(outcome.is_ok());
        self.reloads.refused += u64::from(outcome.is_err());
        outcome.map_err(|error| Refused(format!("not reloaded; the old routes stay: {error:#}")))
    }

    pub(crate) fn renew_pins(&mut self) -> Option<JoinHandle<()>> {
        let functions = self.process_list().into_iter().filter(|it| it.role == Role::Function);
        self.pins.renew(functions.filter_map(|it| it.pid))
    }

    fn try_reload(&mut self, named: &[String]) -> Result<()> {
        let manifest = (self.reloads.read)()?;
        let plan = check(&self.reloads.first, &manifest)?;
        let outdated = self.outdated(named)?;
        let worker = self.processes.iter_mut().find(|it| it.worker().is_some());
        let before = worker.and_then(|it| it.boot_mut()).map(|boot| boot.secrets.clone());
        // Only the gateway's machine need have these files.
        let secrets = before.as_ref().map(|_| offpath_credentials::read(&plan)).transpose()?;
        let (before, secrets) = (before.unwrap_or_default(), secrets.unwrap_or_default());
        self.roll_out(&outdated)?;
        // The swap comes last, as it cannot be undone: a lambda's globals go with its code.
        let (all, last) = (0..self.processes.len(), self.reloads.last.clone());
        let rerouted = all.clone().try_for_each(|index| self.reroute(index, &manifest, &secrets));
        if let Err(error) = rerouted.and_then(|()| self.swap_lambdas(&manifest, &plan)) {
            all.for_each(|index| drop(self.reroute(index, &last, &before)));
            return Err(error);
        }
        let (known, named) = (self.plan.secret_files(), plan.secret_files());
        self.pins.late_secrets.extend(named.difference(&known).map(PathBuf::from));
        self.renew_pins().map(JoinHandle::join);
        self.plan = self.plan.rerouted(plan);
        let last = std::mem::replace(&mut self.reloads.last, manifest.clone());
        // A weight that the file has not changed stays as `offpath weight` may have set it.
        for (name, tenant) in manifest.tenants {
            if tenant.weight != last.tenants[&name].weight {
                self.weigh(&name, tenant.weight)?;
            }
        }
        Ok(())
    }

    /// Gives the routes to the process at `index` and to its successors, if it is a worker.
    fn reroute(&mut self, index: usize, manifest: &Manifest, secrets: &Secrets) -> Result<()> {
        let process = &mut self.processes[index];
        if process.worker().is_some() && process.pid().is_some() {
            self.serial += 1;
            let blob = blob::pack(&(manifest, secrets)).context("cannot pass the manifest on")?;
            if !process.directive(&Directive::Reload(self.serial), &[blob.as_fd()]) {
                bail!("{process} does not take directives; try again");
            }
            let answer = process.await_reload(self.serial, Instant::now() + TIME_LIMIT);
            answer.unwrap_or(Ok(())).map_err(|cause| anyhow!(cause))?;
        }
        if process.worker().is_some()
            && let Some(boot) = process.boot_mut()
        {
            boot.reloaded = Some(manifest.clone());
            boot.secrets = secrets.clone();
        }
        Ok(())
    }
}
