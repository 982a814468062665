//! A function's command: its environment, and what it is confined to.

use std::collections::BTreeSet;
use std::env;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use offpath_container::{PRIVATE_FOLDER, View, needs};
use offpath_control::STORE_KEY_VARIABLE;
use offpath_control::attach::{AGENT_VARIABLE, TOKEN_VARIABLE};
use offpath_control::control_socket::Boot;
use offpath_control::elastic::{INIT_VARIABLE, REPLICA_VARIABLE};
use offpath_manifest::{FunctionPlan, Manifest, Plan, Protocol, Start, find_program};
use offpath_verbs_cache::FOLDER_VARIABLE;
use offpath_wire::{FunctionId, NodeId};

use crate::cpu_shares::CpuShares;
use crate::output::{Output, Streams};
use crate::sandbox::deferred;
use crate::{Places, process_table, rdma};

/// All of our variables that a function gets where tenants are apart, with those of the locale.
const PASSED_ON: [&str; 19] = [
    "CLASSPATH",
    "LANG",
    "LANGUAGE",
    "LD_LIBRARY_PATH",
    "LOCALE_ARCHIVE",
    "NIX_PYTHONPATH",
    "NIX_SSL_CERT_FILE",
    "NODE_PATH",
    offpath_verbs::ADDRESS_VARIABLE,
    "PATH",
    "PYENV_VERSION",
    "PYTHONHOME",
    "PYTHONPATH",
    "PYTHONUSERBASE",
    "RUST_BACKTRACE",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "TZ",
    "VIRTUAL_ENV",
];

const PROXY: [&str; 3] = ["/proc/self/exe", "proxy", "--"];
/// In a function's directory or beside the manifest, the Python packages that `offpath deploy` has brought along.
const PACKAGES: &str = "__pypackages__";

pub(crate) struct Program {
    pub command: Command,
    /// What its container is to show, if it starts in one.
    pub container: Option<View>,
    /// What that container's runtime is to write itself into.
    pub control_group: Option<PathBuf>,
    streams: Streams,
}

impl Program {
    pub fn try_clone(&self) -> Result<Self> {
        let mut command = process_table::own_executable("")?;
        command.args(self.command.get_args());
        self.command.get_current_dir().map(|it| command.current_dir(it));
        for (name, value) in self.command.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let streams = [self.streams[0].try_clone()?, self.streams[1].try_clone()?];
        command.stdout(streams[0].try_clone()?).stderr(streams[1].try_clone()?);
        Ok(Self { command, container: None, control_group: None, streams })
    }

    /// With `input`, the standard three.
    pub fn streams<'a>(&'a self, input: BorrowedFd<'a>) -> [BorrowedFd<'a>; 3] {
        [input, self.streams[0].as_fd(), self.streams[1].as_fd()]
    }
}

/// What the programs of all this machine's functions have in common.
pub(crate) struct Surroundings<'a> {
    pub plan: &'a Plan,
    pub boot: &'a Boot<Manifest>,
    /// Keys, tokens, and devices that hold the tenants' pools.
    pub secrets: BTreeSet<&'a Path>,
    pub bounds: Bounds<'a>,
}

/// What the supervisor has made ready for them.
#[derive(Clone, Copy)]
pub(crate) struct Bounds<'a> {
    pub places: Places<'a>,
    /// The sweeper's.
    pub mark: u64,
    pub cpu_shares: Option<&'a CpuShares>,
}

impl Surroundings<'_> {
    /// `label` goes before each line that it prints.
    pub fn program(
        &self,
        id: FunctionId,
        node: NodeId,
        label: &str,
        output: &mut Output,
    ) -> Result<Program> {
        let function = &self.plan.functions[usize::from(id)];
        let FunctionPlan { name, spec, .. } = function;
        let program =
            find_program(spec).with_context(|| format!("function {name} has no program"))?;
        let is_plain = spec.start == Start::Process;
        let mut command = process_table::own_executable("")?;
        command
            .args(["confine", "--mark", &self.bounds.mark.to_string()])
            .current_dir(&spec.directory);
        let control_group = self.bounds.cpu_shares.map(|it| it.placed_gateway(function.tenant));
        // In a container its parent is the entrypoint, which sees to its end.
        if is_plain {
            command.args(["--parent", &std::process::id().to_string()]);
            command.args(control_group.iter().flat_map(|it| ["--join".as_ref(), it.as_os_str()]));
        }
        command.args(spec.cpus.0.iter().map(|cpu| format!("--cpu={cpu}")));
        self.set_variables(&mut command, id, node)?;
        let words = Vec::from_iter(
            [program.as_os_str()].into_iter().chain(spec.command[1..].iter().map(OsStr::new)),
        );
        let has_view = !is_plain || self.plan.keeps_tenants_apart;
        let view = has_view.then(|| self.view(function, &words, &command));
        self.confine(&mut command, function, view.as_ref())?;
        let streams = output.open(Some(label))?;
        command
            .arg("--")
            .args(PROXY.iter().filter(|_| spec.protocol == Protocol::Http))
            .args(words)
            .stdout(streams[0].try_clone()?)
            .stderr(streams[1].try_clone()?);
        Ok(Program { command, container: view.filter(|_| !is_plain), control_group, streams })
    }

    fn set_variables(&self, command: &mut Command, id: FunctionId, node: NodeId) -> Result<()> {
        let FunctionPlan { tenant, spec, .. } = &self.plan.functions[usize::from(id)];
        if self.plan.keeps_tenants_apart {
            let is_needed = |name: &str| {
                PASSED_ON.contains(&name)
                    || name.starts_with("LC_")
                    || spec.pass_env.iter().any(|it| it == name)
            };
            for (name, _) in
                env::vars_os().filter(|(name, _)| !name.to_str().is_some_and(is_needed))
            {
                command.env_remove(name);
            }
            if let (None, Some(home)) = (env::var_os("PYTHONUSERBASE"), env::var_os("HOME")) {
                command.env("PYTHONUSERBASE", Path::new(&home).join(".local"));
            }
            command.env("HOME", PRIVATE_FOLDER).env("TMPDIR", PRIVATE_FOLDER);
        }
        // Through the wrapper's arguments they would be public, and in its environment they could
        // load code into it before it is confined.
        command.envs(spec.env.iter().map(|(key, value)| (deferred(key), value)));
        let packages = self.bounds.places.manifest_file.with_file_name(PACKAGES);
        let is_own = |it: &PathBuf| it.join("sitecustomize.py").is_file();
        if let Some(packages) =
            [spec.directory.join(PACKAGES), std::path::absolute(packages)?].into_iter().find(is_own)
        {
            let rest = spec.env.get("PYTHONPATH").map(OsString::from).or(env::var_os("PYTHONPATH"));
            let path = env::join_paths(
                [packages].into_iter().chain(rest.iter().flat_map(env::split_paths)),
            )?;
            command.env(deferred("PYTHONPATH"), path);
        }
        if let Some(folder) = env::current_exe()?.parent() {
            command.env("OFFPATH_BIN_DIR", folder);
        }
        command.env(AGENT_VARIABLE, &self.boot.addresses[usize::from(node)].agent);
        command.env(TOKEN_VARIABLE, self.boot.key.token(node, *tenant, id).to_string());
        command.env_remove(INIT_VARIABLE).env_remove(REPLICA_VARIABLE);
        command.env_remove(STORE_KEY_VARIABLE);
        if self.plan.tenant(*tenant).direct_rdma || !self.plan.keeps_tenants_apart {
            let is_ours = !self.plan.keeps_tenants_apart
                || spec.pass_env.iter().any(|it| it == STORE_KEY_VARIABLE);
            let chosen = env::var_os(STORE_KEY_VARIABLE).filter(|_| is_ours);
            let own = || self.boot.key.store_key(*tenant).to_string().into();
            command.env(STORE_KEY_VARIABLE, chosen.unwrap_or_else(own));
        }
        rdma::equip(command, spec)
    }

    fn view(&self, function: &FunctionPlan, words: &[&OsStr], command: &Command) -> View {
        let FunctionPlan { spec, tenant, .. } = function;
        let given = |name: &str| {
            command.get_envs().find(|it| it.0 == name).map(|it| it.1.map(OsString::from))
        };
        let variable = |name: &str| {
            given(&deferred(name)).or_else(|| given(name)).unwrap_or_else(|| env::var_os(name))
        };
        let mut view = View { volumes: spec.volumes.clone(), ..View::default() };
        view.needed = needs::of(words, &spec.directory, variable);
        view.needed.extend(variable(FOLDER_VARIABLE).map(PathBuf::from));
        // An installed `offpathd` has the library of functions beside its own folder.
        view.needed.extend(
            env::current_exe().ok().and_then(|it| Some(it.parent()?.with_file_name("lib"))),
        );
        view.hidden.push(self.bounds.places.state_directory.into());
        if self.plan.keeps_tenants_apart {
            for other in self.plan.functions.iter().filter(|it| it.tenant != *tenant) {
                view.hidden.extend(
                    [&other.spec.directory].into_iter().chain(&other.spec.volumes).cloned(),
                );
            }
        }
        if rdma::is_allowed(self.plan, *tenant) {
            view.devices = rdma::devices();
        }
        view
    }

    fn confine(
        &self,
        command: &mut Command,
        function: &FunctionPlan,
        view: Option<&View>,
    ) -> io::Result<()> {
        let manifest = self.bounds.places.manifest_file;
        let manifest = manifest.is_file().then(|| std::path::absolute(manifest)).transpose()?;
        if let (Some(manifest), None) = (&manifest, view) {
            let state_directory = std::path::absolute(self.bounds.places.state_directory)?;
            command.arg("--pin").args([manifest, &state_directory]);
        }
        let mut barred = Vec::from_iter(self.secrets.iter().map(PathBuf::from));
        barred.extend(rdma::barred(self.plan, function.tenant));
        let mut sealed = Vec::new();
        command.args(self.plan.keeps_tenants_apart.then_some("--apart"));
        let is_private =
            |it: &FunctionPlan| it.tenant != function.tenant && !it.spec.env.is_empty();
        // Sealing a file costs the function the folders above it, and a view is mostly read-only.
        let needs_seal = |file: &PathBuf| match view {
            Some(view) => view.may_write(file),
            None => !self.plan.secret_files().is_empty(),
        };
        if self.plan.keeps_tenants_apart && self.plan.functions.iter().any(is_private) {
            barred.extend(manifest);
        } else {
            sealed.extend(manifest.filter(needs_seal));
        }
        if let Some(mounts) = view.map(View::mounts) {
            for files in [&mut barred, &mut sealed] {
                let real = files.iter().flat_map(|file| file.canonicalize());
                *files = real.flat_map(|file| mounts.places_of(&file)).collect();
            }
            if function.spec.start == Start::Process {
                command.arg("--view").arg(serde_json::to_string(&mounts)?);
            }
        }
        for (option, files) in [("--bar", barred), ("--seal", sealed)] {
            command.args(files.iter().flat_map(|file| [option.as_ref(), file.as_os_str()]));
        }
        Ok(())
    }
}
