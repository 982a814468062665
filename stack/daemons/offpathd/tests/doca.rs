//! What a user who asks for DOCA is told by a build without it.
#![cfg(not(feature = "doca"))]

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};

const CURE: &str = "--features doca";
const TIME_LIMIT: Duration = Duration::from_secs(20);

/// Runs a command on a one-function app, or on one machine's part of it. Returns the exit status
/// and all the output.
fn offpathd(case: &str, command: &str, network: &str, role: Option<&str>) -> (i32, String) {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("doca-{case}"));
    fs::create_dir_all(&folder).unwrap();
    let manifest = format!(
        "nodes = ['a']\n[network]\n{network}\n[functions.idle]\ncommand = ['sleep', '60']\n"
    );
    fs::write(folder.join("app.toml"), manifest).unwrap();
    let any = "127.0.0.1:0";
    let site = json!({
        "key": "5a".repeat(32),
        "role": role,
        "node": "a",
        "nodes": {"a": {"agent": any, "engine": any, "fabric": any}},
        "windows": {"default": "window"},
    });
    fs::write(folder.join("site.json"), site.to_string()).unwrap();
    let mut child = Command::new(env!("CARGO_BIN_EXE_offpathd"))
        .args([command, "app.toml"])
        .args(role.map(|_| "--site=site.json"))
        .current_dir(&folder)
        .env("OFFPATH_STATE_DIR", folder.join("state"))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let give_up = Instant::now() + TIME_LIMIT;
    while child.try_wait().unwrap().is_none() && Instant::now() < give_up {
        thread::sleep(Duration::from_millis(10));
    }
    child.kill().unwrap();
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap_or_else(|| panic!("it kept running: {said}")), said)
}

#[test]
fn the_fabric_is_refused_on_one_machine_on_a_host_and_on_a_dpu() {
    for role in [None, Some("host"), Some("dpu")] {
        let (status, said) = offpathd("fabric", "up", "fabric = 'doca'\nchannel = 'tcp'", role);
        assert_eq!(status, 1, "{role:?}: {said}");
        assert!(said.contains("`fabric = \"doca\"` needs DOCA") && said.contains(CURE), "{said}");
    }
}

#[test]
fn comch_is_refused_and_not_replaced_by_tcp() {
    for channel in ["comch-event", "comch-poll"] {
        let network = format!("fabric = 'tcp'\nchannel = '{channel}'");
        for role in ["host", "dpu"] {
            let (status, said) = offpathd("comch", "up", &network, Some(role));
            assert_eq!(status, 1, "{role}: {said}");
            assert!(said.contains("Comch channel needs DOCA") && said.contains(CURE), "{said}");
        }
        let (status, said) = offpathd("comch", "up", &network, None);
        assert!(status == 1 && said.contains("on one machine, use `ring`"), "{said}");
    }
}

#[test]
fn a_manifest_for_a_bluefield_can_be_checked_anywhere() {
    let check = |network| offpathd("check", "check", network, None);
    let (status, said) = check("fabric = 'doca'\nhost_pci = '3B:00.0'");
    assert_eq!(status, 0, "{said}");
    let manifest: Value = serde_json::from_str(&said).unwrap();
    assert_eq!(manifest["network"]["host_pci"], "0000:3b:00.0");

    let (status, said) = check("dpu_pci = 'mlx5_0'");
    assert!(status == 2 && said.contains("`mlx5_0` is not a PCI address"), "{said}");
    let (status, said) = check("fabric = 'doca'\ntransfer = 'write-copy'");
    assert!(status == 2 && said.contains("one-sided writes need"), "{said}");
}
