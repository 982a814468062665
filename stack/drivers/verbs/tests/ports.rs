//! Port selection, on copies of what sysfs shows for real NICs.

use std::fs;
use std::path::PathBuf;

use offpath_verbs::{NoPort, Port};

const LINK_LOCAL: &str = "fe80:0000:0000:0000:0a00:27ff:fe00:0001";
const IPV4: &str = "0000:0000:0000:0000:0000:ffff:0a00:0001";
const IPV6: &str = "fd00:0000:0000:0000:0000:0000:0000:0001";
const UNUSED: &str = "0000:0000:0000:0000:0000:0000:0000:0000";

struct Sysfs(PathBuf);

impl Sysfs {
    fn new() -> Self {
        Self(std::env::temp_dir().join(format!("offpath-{:x?}", offpath_os::random::<8>())))
    }

    fn with(self, device: &str, state: &str, gids: &[(&str, &str)]) -> Self {
        let write = |file: &str, text: &str| {
            let file = self.0.join(device).join("ports/1").join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        };
        write("state", state);
        write("link_layer", "Ethernet");
        for (index, (gid, kind)) in gids.iter().enumerate() {
            write(&format!("gids/{index}"), gid);
            write(&format!("gid_attrs/types/{index}"), kind);
            write(&format!("gid_attrs/ndevs/{index}"), "ens1");
        }
        self
    }

    fn find(&self, device: Option<&str>, preferred: Option<&str>) -> Result<String, String> {
        let found = Port::find_in(&self.0, device, preferred.map(|it| it.parse().unwrap()));
        found.map(|it| format!("{} {}", it.device, it.address)).map_err(|it| it.to_string())
    }
}

impl Drop for Sysfs {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[test]
fn the_routable_rocev2_gid_of_an_active_port_is_picked() {
    let both = |gid| [(gid, "IB/RoCE v1"), (gid, "RoCE v2")];
    let gids = [both(LINK_LOCAL), both(IPV6), both(IPV4), both(UNUSED)].concat();
    let sysfs = Sysfs::new().with("mlx5_0", "1: DOWN", &gids).with("mlx5_1", "4: ACTIVE", &gids);
    assert_eq!(sysfs.find(None, None).unwrap(), "mlx5_1 10.0.0.1");
    assert_eq!(sysfs.find(None, Some("fd00::1")).unwrap(), "mlx5_1 fd00::1");
    assert!(sysfs.find(Some("mlx5_0"), None).unwrap_err().contains("`ip link set ens1 up`"));
    assert!(sysfs.find(Some("mlx4"), None).unwrap_err().ends_with("one of mlx5_0, mlx5_1"));
}

#[test]
fn without_one_the_nearest_miss_is_explained() {
    let sysfs = Sysfs::new();
    assert_eq!(sysfs.find(Some("any"), None), Err(NoPort::NoDevice.to_string()));
    let gids = [(LINK_LOCAL, "RoCE v2"), (IPV4, "IB/RoCE v1")];
    let sysfs = sysfs.with("a", "4: ACTIVE", &gids).with("b", "1: DOWN", &gids);
    let problem = sysfs.find(None, None).unwrap_err();
    assert!(problem.contains("device a has only link-local GIDs") && problem.contains("dev ens1"));
}

#[test]
fn another_card_never_takes_the_place_of_the_fabric_s() {
    let management = [("0000:0000:0000:0000:0000:ffff:c000:020b", "RoCE v2")];
    let with_fabric = |state| {
        let sysfs = Sysfs::new().with("mlx5_0", "4: ACTIVE", &management);
        let sysfs = sysfs.with("mlx5_2", state, &[(IPV4, "RoCE v2")]);
        Port::with_address(&sysfs.0, [10, 0, 0, 1].into()).map(|port| port.device)
    };
    assert_eq!(with_fabric("4: ACTIVE").unwrap(), "mlx5_2");
    assert_eq!(with_fabric("1: DOWN"), Err(NoPort::Elsewhere { address: [10, 0, 0, 1].into() }));
}
