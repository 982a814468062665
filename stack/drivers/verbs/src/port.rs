//! Finds a port that can reach other machines, or says why there is none.

use std::ffi::CStr;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

const DEVICES: &str = "/sys/class/infiniband";
/// Holds this machine's address on the fabric. Servers often have other RDMA NICs too.
pub const ADDRESS_VARIABLE: &str = "OFFPATH_RDMA_ADDRESS";

/// An active port, and the address by which RDMA CM picks its routable GID.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub device: String,
    pub number: u8,
    pub address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoPort {
    #[error(
        "this machine has no RDMA device; load the NIC's driver, make one in software with \
         `rdma link add rxe0 type rxe netdev NIC`, use `--target vm`, or set `fabric = \"soft\"`"
    )]
    NoDevice,
    #[error("there is no RDMA device `{wanted}`; set `network.device` to one of {known}")]
    Unknown { wanted: String, known: String },
    #[error(
        "port {number} of RDMA device {device} is down; check its cable, and bring it up with \
         `ip link set {interface} up`"
    )]
    Down { device: String, number: u8, interface: String },
    #[error(
        "port {number} of RDMA device {device} has only link-local GIDs, which RoCEv2 cannot \
         route; give it an address with `ip address add ADDRESS/PREFIX dev {interface}`"
    )]
    LinkLocal { device: String, number: u8, interface: String },
    #[error(
        "no active RDMA port has the fabric's address {address}; check the cable, and that the \
         inventory's `fabric.interface` is a port that `rdma link` lists"
    )]
    Elsewhere { address: IpAddr },
}

fn read(file: PathBuf) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|it| it.file_name().to_string_lossy().into()).collect();
    names.sort_by_key(|name: &String| (name.len(), name.clone()));
    names
}

fn is_routable(address: &IpAddr) -> bool {
    !address.is_unspecified()
        && match address {
            IpAddr::V4(address) => !address.is_link_local(),
            IpAddr::V6(address) => !address.is_unicast_link_local(),
        }
}

fn ipv4_addresses_of(interface: &str) -> Vec<IpAddr> {
    let (mut list, mut addresses) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: the list is only read, by the types that it declares, and is freed last.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return addresses;
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            if entry.ifa_addr.as_ref().is_some_and(|it| i32::from(it.sa_family) == libc::AF_INET)
                && CStr::from_ptr(entry.ifa_name).to_bytes() == interface.as_bytes()
            {
                let address = (*entry.ifa_addr.cast::<libc::sockaddr_in>()).sin_addr.s_addr;
                addresses.push(Ipv4Addr::from_bits(u32::from_be(address)).into());
            }
        }
        libc::freeifaddrs(list);
    }
    addresses
}

/// The routable addresses of one port.
fn examine(devices: &Path, device: &str, number: u8) -> Result<Vec<IpAddr>, NoPort> {
    let port = devices.join(format!("{device}/ports/{number}"));
    let interfaces = devices.join(device).join("device/net");
    let is_this_port = |name: &String| {
        read(interfaces.join(name).join("dev_port")).parse::<u8>().ok() == number.checked_sub(1)
    };
    let interface =
        [read(port.join("gid_attrs/ndevs/0")), read(devices.join(device).join("parent"))]
            .into_iter()
            .chain(names_in(&interfaces).into_iter().filter(is_this_port))
            .find(|name| !name.is_empty())
            .unwrap_or_else(|| "NIC".into());
    let device = device.to_owned();
    if !read(port.join("state")).ends_with("ACTIVE") {
        return Err(NoPort::Down { device, number, interface });
    }
    let mut addresses = if read(port.join("link_layer")) == "InfiniBand" {
        // Its GIDs are not addresses, so RDMA CM goes by those of IPoIB.
        ipv4_addresses_of(&interface)
    } else {
        let mut gids = names_in(&port.join("gids"));
        gids.retain(|index| read(port.join("gid_attrs/types").join(index)) == "RoCE v2");
        let parse = |index| read(port.join("gids").join(index)).parse::<Ipv6Addr>().ok();
        gids.into_iter().filter_map(parse).map(|gid| gid.to_canonical()).collect()
    };
    addresses.retain(is_routable);
    if addresses.is_empty() {
        return Err(NoPort::LinkLocal { device, number, interface });
    }
    Ok(addresses)
}

impl Port {
    /// The best port of `device`, or of any: one with the `preferred` address, else with IPv4.
    /// Where [`ADDRESS_VARIABLE`] is set and no device is named, only the port with that will do.
    pub fn find(device: Option<&str>, preferred: Option<IpAddr>) -> Result<Self, NoPort> {
        let fabric = std::env::var(ADDRESS_VARIABLE).ok().and_then(|it| it.trim().parse().ok());
        match (device, fabric) {
            (None, Some(address)) => Self::with_address(DEVICES.as_ref(), address),
            _ => Self::find_in(DEVICES.as_ref(), device, fabric.or(preferred)),
        }
    }

    /// Among the devices that sysfs lists in that folder.
    pub fn with_address(devices: &Path, address: IpAddr) -> Result<Self, NoPort> {
        let port = Some(Self::find_in(devices, None, Some(address))?);
        port.filter(|it| it.address == address).ok_or(NoPort::Elsewhere { address })
    }

    /// The first port of the card at a PCI address. It need not be active.
    pub fn of_card(card: &str) -> Option<Self> {
        let devices = Path::new("/sys/bus/pci/devices").join(card).join("infiniband");
        let device = names_in(&devices).into_iter().next()?;
        Some(Self { device, number: 1, address: Ipv4Addr::UNSPECIFIED.into() })
    }

    /// Like [`find`](Self::find), where sysfs lists its devices in another folder.
    pub fn find_in(
        devices: &Path,
        wanted: Option<&str>,
        preferred: Option<IpAddr>,
    ) -> Result<Self, NoPort> {
        let known = names_in(devices);
        let mut problem = match wanted {
            Some(wanted) if !known.is_empty() => {
                NoPort::Unknown { wanted: wanted.into(), known: known.join(", ") }
            }
            _ => NoPort::NoDevice,
        };
        let mut ports = Vec::new();
        for device in known.iter().filter(|it| wanted.is_none_or(|wanted| wanted == *it)) {
            let numbers = names_in(&devices.join(device).join("ports"));
            for number in numbers.iter().filter_map(|number| number.parse().ok()) {
                let port = |address| Self { device: device.clone(), number, address };
                match examine(devices, device, number) {
                    Ok(addresses) => ports.extend(addresses.into_iter().map(port)),
                    // A port that is up is the nearest to working, so its problem is the one to
                    // tell.
                    Err(_) if matches!(problem, NoPort::LinkLocal { .. }) => {}
                    Err(found) => problem = found,
                }
            }
        }
        let rank = |port: &Self| (Some(port.address) != preferred, port.address.is_ipv6());
        ports.into_iter().min_by_key(rank).ok_or(problem)
    }
}
