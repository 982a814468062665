//! Kubernetes's order of starting, kept across the two halves of a pod.
//!
//! Where a container must follow one of the other half, an init container of ours stands before it.
//! That waits for the controller to name the other container in an annotation.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use crate::json::{Json, push};
use crate::names::PASSED;
use crate::pod::Pod;

/// Every node has it, for hetero-netns.
const IMAGE: &str = concat!("localhost/offpath:", env!("CARGO_PKG_VERSION"));
const VOLUME: &str = "offpath-order";
const FOLDER: &str = "/offpath-order";
const POLL: Duration = Duration::from_millis(20);

pub fn is_sidecar(container: &Value) -> bool {
    container["restartPolicy"] == "Always"
}

/// One that every Pod Security level admits.
fn helper(name: &str, command: &[&str], resources: &Value) -> Value {
    let security = json!({
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "runAsNonRoot": true,
        "runAsUser": 65534,
        "capabilities": { "drop": ["ALL"] },
        "seccompProfile": { "type": "RuntimeDefault" },
    });
    let mut helper =
        json!({ "name": name, "image": IMAGE, "command": command, "securityContext": security });
    // With those of a container that follows it, the pod's needs and its class stay as they are.
    for (bound, kind) in ["requests", "limits"].iter().flat_map(|it| [(it, "cpu"), (it, "memory")])
    {
        if let Some(amount) = resources[bound].get(kind) {
            helper["resources"][bound][kind] = amount.clone();
        }
    }
    helper
}

fn gate(number: usize, awaited: &str, next: &Value) -> Value {
    let command = ["offpath-k8s", "await", &format!("{FOLDER}/passed"), awaited];
    let mut gate = helper(&format!("offpath-wait-{number}"), &command, &next["resources"]);
    gate["volumeMounts"] = json!([{ "name": VOLUME, "mountPath": FOLDER }]);
    gate
}

/// A pod cannot consist of sidecars alone.
pub fn placeholder(beside: &Value) -> Value {
    let least = json!({ "cpu": "10m", "memory": "32Mi" });
    let has_bounds = beside["resources"].as_object().is_some_and(|it| !it.is_empty());
    let resources = has_bounds.then(|| json!({ "requests": least, "limits": least }));
    helper("offpath-idle", &["offpath-k8s", "idle"], &json!(resources))
}

/// One half's init containers, out of the pod's. `first` is the first of its other containers.
pub fn share(all: &[Value], is_ours: impl Fn(&str) -> bool, first: Option<&Value>) -> Vec<Value> {
    let (mut ours, mut awaited) = (Vec::new(), None);
    for container in all {
        let name = container["name"].text();
        if is_ours(name) {
            ours.extend(awaited.take().map(|it| gate(ours.len(), it, container)));
            ours.push(container.clone());
        } else {
            awaited = Some(name);
        }
    }
    ours.extend(awaited.zip(first).map(|(it, first)| gate(ours.len(), it, first)));
    ours
}

pub fn has_gate(spec: &Value) -> bool {
    spec["initContainers"].items().iter().any(|it| it["volumeMounts"][0]["name"] == VOLUME)
}

/// Gives a half's gates their view of the annotation.
pub fn add_volume(spec: &mut Value) {
    if has_gate(spec) {
        let field = json!({ "fieldPath": format!("metadata.annotations['{PASSED}']") });
        let items = json!([{ "path": "passed", "fieldRef": field }]);
        push(&mut spec["volumes"], json!({ "name": VOLUME, "downwardAPI": { "items": items } }));
    }
}

/// The sidecars of `half` that have started, and its other init containers that have succeeded.
pub fn passed(half: &Pod) -> String {
    let statuses = half.status.iter().flat_map(|it| &it.init_container_statuses).flatten();
    let passed = statuses.filter(|status| {
        let mut all = half.spec["initContainers"].items().iter();
        if all.any(|it| it["name"] == status.name && is_sidecar(it)) {
            return status.started == Some(true);
        }
        let end = status.state.as_ref().and_then(|it| it.terminated.as_ref());
        end.is_some_and(|it| it.exit_code == 0)
    });
    Vec::from_iter(passed.map(|it| &*it.name)).join(",")
}

/// What a gate runs.
pub fn await_passing(file: &Path, container: &str) -> Result<()> {
    tracing::info!("waiting for {container}, in the pod's other half");
    while std::fs::read_to_string(file)?.split(',').all(|it| it != container) {
        std::thread::sleep(POLL);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(all: &[&str], is_ours: impl Fn(&str) -> bool, has_more: bool) -> Vec<String> {
        let all = Vec::from_iter(all.iter().map(|name| json!({ "name": name })));
        let describe = |it: &Value| match it["command"][3].as_str() {
            Some(awaited) => format!("after {awaited}"),
            None => it["name"].text().into(),
        };
        share(&all, is_ours, has_more.then_some(&json!({}))).iter().map(describe).collect()
    }

    #[test]
    fn each_container_waits_for_the_last_one_before_it_on_the_other_side() {
        let (all, is_dpu) = (["a", "b", "X", "c", "Y"], |it: &str| it < "a");
        assert_eq!(outline(&all, |it| !is_dpu(it), true), ["a", "b", "after X", "c", "after Y"]);
        assert_eq!(outline(&all, is_dpu, true), ["after b", "X", "after c", "Y"]);
        assert_eq!(outline(&["X", "a"], is_dpu, false), ["X"]);
        assert_eq!(outline(&["a"], is_dpu, true), ["after a"]);
    }

    #[test]
    fn a_sidecar_passes_by_starting_and_an_init_container_by_succeeding() {
        let ended =
            |name, code| json!({ "name": name, "state": { "terminated": { "exitCode": code } } });
        let started = |name| json!({ "name": name, "started": true });
        let half = json!({
            "metadata": {},
            "spec": { "initContainers": [{ "name": "proxy", "restartPolicy": "Always" }] },
            "status": {
                "initContainerStatuses": [ended("done", 0), ended("failed", 1), started("busy"), started("proxy")],
            },
        });
        assert_eq!(passed(&serde_json::from_value(half).unwrap()), "done,proxy");
    }
}
