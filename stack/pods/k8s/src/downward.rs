//! The downward API in a DPU half, which must describe the pod and not that half.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::json::Json;
use crate::names::{FIELD, HALF, PASSED, RESERVED};
use crate::pod::{Pod, PodExt};

/// As Go's `%q`, which the kubelet writes.
fn quoted(text: &str) -> String {
    let escape = |it: char| match "\x07\x08\x0c\n\r\t\x0b\"\\".find(it) {
        Some(at) => format!("\\{}", &"abfnrtv\"\\"[at..=at]),
        None if it.is_ascii_control() => format!("\\x{:02x}", it as u32),
        None if it.is_control() || (it.is_whitespace() && it != ' ') => {
            format!("\\u{:04x}", it as u32)
        }
        None => it.into(),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}

fn listed(map: Option<&BTreeMap<String, String>>) -> String {
    let is_ours = |key: &str| RESERVED.contains(&key) || [HALF, PASSED].contains(&key);
    let entries = map.into_iter().flatten().filter(|(key, _)| !is_ours(key));
    Vec::from_iter(entries.map(|(key, value)| format!("{key}={}", quoted(value)))).join("\n")
}

/// The value that a `fieldRef` has in the host half, where the two halves differ.
fn field_of(host: &Pod, path: &str) -> Option<String> {
    let key = |map| path.strip_prefix(&format!("metadata.{map}['"))?.strip_suffix("']");
    let status = host.status.as_ref();
    Some(match path {
        "metadata.name" => host.name().into(),
        "metadata.uid" => host.uid().into(),
        "metadata.labels" => listed(host.metadata.labels.as_ref()),
        "metadata.annotations" => listed(host.metadata.annotations.as_ref()),
        "status.podIP" => status.and_then(|it| it.pod_ip.clone()).unwrap_or_default(),
        "status.podIPs" => {
            let addresses = status.into_iter().flat_map(|it| &it.pod_ips).flatten();
            Vec::from_iter(addresses.map(|it| it.ip.as_str())).join(",")
        }
        _ => {
            let label = key("labels").map(|it| host.label(it));
            label.or(key("annotations").map(|it| host.annotation(it)))?.unwrap_or_default().into()
        }
    })
}

fn list<'a>(value: &'a mut Value, pointer: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    value.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten()
}

/// Gives variables the host half's values. `None` while one needs an address that it lacks.
pub fn fill_variables(containers: &mut [Value], host: &Pod) -> Option<()> {
    for variable in containers.iter_mut().flat_map(|it| list(it, "/env")) {
        let path = variable["valueFrom"]["fieldRef"]["fieldPath"].text();
        match field_of(host, path) {
            Some(value) if value.is_empty() && path.starts_with("status.") => return None,
            // The kubelet would expand a `$(NAME)` in it.
            Some(value) => {
                *variable = json!({ "name": variable["name"], "value": value.replace('$', "$$") })
            }
            None => {}
        }
    }
    Some(())
}

fn files(volumes: &mut [Value]) -> impl Iterator<Item = &mut Value> {
    let sources = volumes.iter_mut().flat_map(|volume| match volume.get("projected") {
        Some(_) => Vec::from_iter(list(volume, "/projected/sources")),
        None => vec![volume],
    });
    sources.flat_map(|it| list(it, "/downwardAPI/items"))
}

/// Points the files of volumes at annotations, and returns what those must now hold.
pub fn redirect_files(volumes: &mut [Value], host: &Pod) -> BTreeMap<String, String> {
    let mut annotations = BTreeMap::new();
    for file in files(volumes) {
        if let Some(value) = field_of(host, file["fieldRef"]["fieldPath"].text()) {
            let key = format!("{FIELD}{}", annotations.len());
            file["fieldRef"]["fieldPath"] = format!("metadata.annotations['{key}']").into();
            annotations.insert(key, value);
        }
    }
    annotations
}

/// A kubelet knows the resources only of its own half's containers.
pub fn check_resource_fields(containers: &[Value], volumes: &[Value]) -> Result<()> {
    let variables = containers.iter().flat_map(|it| it["env"].items()).map(|it| &it["valueFrom"]);
    let mut volumes = volumes.to_vec();
    for source in files(&mut volumes).map(|it| &*it).chain(variables) {
        let name = source["resourceFieldRef"]["containerName"].text();
        ensure!(
            name.is_empty() || containers.iter().any(|it| it["name"] == name),
            "a resourceFieldRef asks about `{name}` from the pod's other half; write the amount \
             itself, or keep those containers together"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_list_the_pod_s_own_labels_and_annotations_as_the_kubelet_would() {
        let labels = json!({ "b": "2", "a": "1", HALF: "host" });
        let metadata =
            json!({ "name": "web", "labels": labels, "annotations": { "n": "\"é\"\n\u{1}" } });
        let host = serde_json::from_value(json!({ "metadata": metadata, "spec": {} })).unwrap();
        let source = |paths: &[&str]| {
            let items = paths.iter().map(|it| json!({ "fieldRef": { "fieldPath": it } }));
            json!({ "downwardAPI": { "items": Vec::from_iter(items) } })
        };
        let mut volumes = [
            source(&["metadata.namespace", "metadata.labels"]),
            json!({ "projected": { "sources": [source(&["metadata.annotations", "metadata.name"])] } }),
        ];
        let values = Vec::from_iter(redirect_files(&mut volumes, &host).into_values());
        assert_eq!(values, ["a=\"1\"\nb=\"2\"", r#"n="\"é\"\n\x01""#, "web"]);
        let redirected = format!("metadata.annotations['{FIELD}0']");
        assert_eq!(volumes[0], source(&["metadata.namespace", &redirected]));
    }
}
