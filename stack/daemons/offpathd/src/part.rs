//! Which part of an app this machine runs: all of it, or what a site or an inventory gives it.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use offpath_control::ClusterKey;
use offpath_control::admin::Failure::{self, Refused};
use offpath_manifest::Manifest;
use offpath_manifest::inventory::Inventory;
use offpath_supervisor::Site;

/// Far more than a name takes.
const MAX_LINE: u64 = 4096;

#[derive(Args)]
pub struct Options {
    /// Run only the part that this file, or `-` for standard input, gives this machine
    #[arg(long, value_name = "FILE", conflicts_with = "inventory")]
    site: Option<PathBuf>,
    /// Run only the part that falls to this machine in this cluster
    #[arg(long, value_name = "FILE", requires_all = ["machine_file", "key_file"])]
    inventory: Option<PathBuf>,
    /// Holds this machine's name in the inventory
    #[arg(long, value_name = "FILE", requires = "inventory")]
    machine_file: Option<PathBuf>,
    /// Holds the cluster key, as 64 hexadecimal digits; `-` is standard input
    #[arg(long, value_name = "FILE", requires = "inventory")]
    key_file: Option<PathBuf>,
    /// This machine's own IP address, for what would listen on its `address` in the inventory
    #[arg(long, value_name = "IP", env = "OFFPATH_ADDRESS")]
    address: Option<IpAddr>,
}

/// Its files are read once, so a manifest that is read again is placed as it was before.
pub enum Part {
    Whole,
    Sited { site: Site, file: PathBuf },
    Placed { inventory: Inventory, machine: String, key: ClusterKey, key_file: Option<PathBuf> },
}

fn is_stdin(file: &Path) -> bool {
    file.as_os_str() == "-"
}

fn refusal(what: &str, file: &Path) -> impl Fn(anyhow::Error) -> Failure {
    let place = format!("the {what} in {}", file.display());
    move |error| Refused(format!("{place}: {error:#}"))
}

fn read_machine(file: &Path, inventory: &Inventory) -> Result<String> {
    let name = offpath_os::text::read_file(file, MAX_LINE).context("cannot be read")?;
    let (name, known) = (name.trim().to_lowercase(), Vec::from_iter(inventory.machines()));
    ensure!(known.contains(&name), "the inventory has no such machine, only {}", known.join(", "));
    Ok(name)
}

impl Options {
    pub fn read(self) -> Result<Part> {
        if let Some(file) = self.site {
            let mut site = Site::read(&file).map_err(refusal("site", &file))?;
            site.key_file = (!is_stdin(&file)).then(|| std::path::absolute(&file)).transpose()?;
            return Ok(Part::Sited { site, file });
        }
        let (Some(inventory), Some(name), Some(key)) =
            (self.inventory, self.machine_file, self.key_file)
        else {
            return Ok(Part::Whole);
        };
        let mut inventory = Inventory::load(&inventory)?;
        let machine = read_machine(&name, &inventory).map_err(refusal("machine's name", &name))?;
        self.address.into_iter().for_each(|ip| inventory.set_address(&machine, ip));
        Ok(Part::Placed {
            machine,
            key: ClusterKey::read(&key).map_err(Refused)?,
            key_file: (!is_stdin(&key)).then(|| std::path::absolute(key)).transpose()?,
            inventory,
        })
    }
}

impl Part {
    /// The manifest in `app`, checked for this part, and this machine's site in it.
    pub fn load(&self, app: &Path) -> Result<(Manifest, Option<Site>)> {
        match self {
            Self::Whole => Ok((offpath_manifest::load(app)?, None)),
            Self::Sited { site, file } => {
                let manifest = offpath_manifest::load_part(app, site.hosted_node())?;
                site.check(&manifest.plan()?).map_err(refusal("site", file))?;
                Ok((manifest, Some(site.clone())))
            }
            Self::Placed { inventory, machine, key, key_file } => {
                let (manifest, placement) =
                    offpath_manifest::load_placed(app, inventory, Some(machine))?;
                let mut site = Site::derive(&placement, machine, key.clone());
                site.key_file.clone_from(key_file);
                Ok((manifest, Some(site)))
            }
        }
    }

    /// Where to serve `/metrics`, unless the command line says.
    pub fn metrics_address(&self) -> String {
        match self {
            Self::Placed { inventory, machine, .. } => inventory.metrics_address(machine),
            _ => "127.0.0.1:0".into(),
        }
    }
}
