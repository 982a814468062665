//! A control group for each tenant, so that contended CPU time goes by weight.
//!
//! That takes a group of the `cpu` controller that is ours to divide: on cgroup v1 one that we may
//! write, and on v2 also one that has no other process, as with systemd's `Delegate=`.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, thread};

use offpath_manifest::Plan;
use offpath_wire::TenantId;

const MEMBERS: &str = "cgroup.procs";
const CONTROLLERS: &str = "cgroup.subtree_control";

pub(crate) struct CpuShares {
    pub folder: PathBuf,
    /// The file of a group's weight, and its bounds.
    setting: (&'static str, u64, u64),
}

/// The group that this process is in, and whether that is of v2.
fn own_group() -> Option<(PathBuf, bool)> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let mut groups = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
    // The line of v2 comes last, and names no controller.
    let (controllers, path) =
        groups.find(|it| it.0.is_empty() || it.0.split(',').any(|it| it == "cpu"))?;
    Some((Path::new("/sys/fs/cgroup").join(controllers).join(path), controllers.is_empty()))
}

/// On v2 a group cannot both have processes and divide its time, so we move into a child.
fn step_aside(own: &Path) -> io::Result<()> {
    let has_cpu = fs::read_to_string(own.join("cgroup.controllers"))?
        .split_whitespace()
        .any(|it| it == "cpu");
    if has_cpu && fs::read_to_string(own.join(MEMBERS))?.trim() == std::process::id().to_string() {
        fs::create_dir_all(own.join("daemons"))?;
        fs::write(own.join("daemons").join(MEMBERS), "0")?;
    }
    fs::write(own.join(CONTROLLERS), "+cpu")
}

/// Removes a group and those in it, whose processes may still be dying.
pub(crate) fn remove(folder: &Path) {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter(|it| it.path().is_dir()).for_each(|it| remove(&it.path()));
    for _ in 0..100 {
        match fs::remove_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                thread::sleep(Duration::from_millis(10))
            }
            _ => return,
        }
    }
}

impl CpuShares {
    /// `None` where the kernel does not let us. It must come before any child is started.
    pub fn open(plan: &Plan) -> Option<Self> {
        let (own, is_v2) = own_group()?;
        let setting = if is_v2 { ("cpu.weight", 1, 10_000) } else { ("cpu.shares", 2, 262_144) };
        let name = format!("offpath-{}", hex::encode(offpath_os::random::<6>()));
        let shares = Self { folder: own.join(name), setting };
        let make = || {
            if is_v2 {
                step_aside(&own)?;
            }
            fs::create_dir(&shares.folder)?;
            if is_v2 {
                fs::write(shares.folder.join(CONTROLLERS), "+cpu")?;
            }
            for tenant in 0..plan.tenants.len() as TenantId {
                fs::create_dir_all(shares.placed_gateway(tenant).with_file_name(""))?;
            }
            shares.weigh(plan)
        };
        make().is_ok().then_some(shares)
    }

    /// The file that a process of `tenant` writes itself into. It is a level down, because runc
    /// puts a container beside its own group on v2.
    pub fn placed_gateway(&self, tenant: TenantId) -> PathBuf {
        self.folder.join(format!("tenant-{tenant}/functions/{MEMBERS}"))
    }

    pub fn weigh(&self, plan: &Plan) -> io::Result<()> {
        let (file, least, most) = self.setting;
        let heaviest = plan.tenants.iter().map(|it| u64::from(it.weight)).max().unwrap_or(1);
        plan.tenants.iter().enumerate().try_for_each(|(tenant, it)| {
            let share = (most * u64::from(it.weight) / heaviest).max(least);
            fs::write(self.folder.join(format!("tenant-{tenant}/{file}")), share.to_string())
        })
    }
}

impl Drop for CpuShares {
    fn drop(&mut self) {
        remove(&self.folder);
    }
}
