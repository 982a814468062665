//! From one pod to two: the host half, which keeps the pod's name and address, and the DPU half.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use kube::Resource;
use kube::core::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::json::{Json, push};
use crate::names::{
    DPU, DPU_CONTAINERS, FALLBACK, GATE, HALF, INTERCEPT, OFFLOAD, PAIR, PASSED, RESERVED, SIDE,
};
use crate::pod::{self, Pod, PodExt};
use crate::registry::Architectures;
use crate::{downward, istio, order};

/// Kinds of volume of which each node can make a copy of its own.
const COPYABLE: [&str; 5] = ["configMap", "downwardAPI", "image", "projected", "secret"];
/// What the DPU half takes over from the pod's spec.
const INHERITED: [&str; 16] = [
    "automountServiceAccountToken",
    "dnsConfig",
    "dnsPolicy",
    "enableServiceLinks",
    "hostAliases",
    "hostIPC",
    "hostPID",
    "hostUsers",
    "hostname",
    "imagePullSecrets",
    "priorityClassName",
    "runtimeClassName",
    "securityContext",
    "serviceAccountName",
    "terminationGracePeriodSeconds",
    "tolerations",
];
/// The one that `kubectl logs` and `exec` take.
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
const MAX_HOSTNAME: usize = 63;
/// Leaves room in a pod's 253 characters for the DPU half's suffix.
const MAX_STEM: usize = 230;

/// What is taken out of a pod.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Offload {
    containers: Vec<Value>,
    /// Its native sidecars, and the gates that keep them in order.
    init_containers: Vec<Value>,
    volumes: Vec<Value>,
    restart_policy: Value,
    /// Those that all its images have, if any registry has said.
    pub architectures: Option<Architectures>,
    /// Whether the host half is kept from hosts that the whole pod could use.
    pub is_confined: bool,
    /// The whole spec, if the pod has no owner that could make another.
    original: Option<Value>,
    /// Whether the interception stands for an init container, which a whole pod has again.
    is_intercept_istio_s: bool,
}

pub fn all_containers(spec: &Value) -> impl Iterator<Item = &Value> {
    spec["initContainers"].items().iter().chain(spec["containers"].items())
}

/// Those that run for as long as the pod does.
pub fn lasting_containers(spec: &Value) -> impl Iterator<Item = &Value> {
    let sidecars = spec["initContainers"].items().iter().filter(|it| order::is_sidecar(it));
    sidecars.chain(spec["containers"].items())
}

fn volumes_of<'a>(containers: impl Iterator<Item = &'a Value>) -> BTreeSet<String> {
    let uses = containers.flat_map(|it| [&it["volumeMounts"], &it["volumeDevices"]]);
    uses.flat_map(Value::items).map(|it| it["name"].text().into()).collect()
}

/// Removes and returns those of `spec[list]` that are `wanted`.
fn extract(spec: &mut Value, list: &str, wanted: impl Fn(&str) -> bool) -> Vec<Value> {
    let items = spec.get_mut(list).and_then(Value::as_array_mut);
    items.map_or(Vec::new(), |all| all.extract_if(.., |it| wanted(it["name"].text())).collect())
}

fn chosen(pod: &Pod) -> Result<BTreeSet<String>> {
    let (spec, listed) = (&pod.spec, pod.annotation(DPU_CONTAINERS).unwrap_or_default());
    let names: BTreeSet<_> = listed.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
    ensure!(!names.is_empty(), "{DPU_CONTAINERS} is empty; name containers, or leave it out");
    let known = Vec::from_iter(all_containers(spec).map(|it| it["name"].text()));
    if let Some(name) = names.iter().find(|it| !known.contains(it)) {
        bail!("{DPU_CONTAINERS} names `{name}`, but the pod has only {}", known.join(", "));
    }
    for container in spec["initContainers"].items() {
        let name = container["name"].text();
        ensure!(
            !names.contains(name) || order::is_sidecar(container),
            "the init container `{name}` must end before the others start, so it cannot go to the \
             DPU; leave it out of {DPU_CONTAINERS}"
        );
    }
    ensure!(
        spec["containers"].items().iter().any(|it| !names.contains(it["name"].text())),
        "{DPU_CONTAINERS} leaves no container on the host; to run a whole pod on a DPU, give it a \
         nodeSelector instead"
    );
    for field in ["hostNetwork", "shareProcessNamespace"] {
        ensure!(spec[field] != true, "a pod with {field} cannot be split; leave that out");
    }
    Ok(names.into_iter().map(Into::into).collect())
}

/// Services and host ports lead to the host half, so it declares the other half's ports too.
fn adopt_ports(spec: &mut Value, moved: &mut [Value]) {
    let ports = moved.iter_mut().filter_map(|it| it.get_mut("ports")?.as_array_mut()).flatten();
    for port in ports {
        let own = &mut spec["containers"][0]["ports"];
        if port["name"].is_null() || own.items().iter().all(|it| it["name"] != port["name"]) {
            push(own, port.clone());
        }
        if let Some(port) = port.as_object_mut() {
            port.retain(|key, _| !key.starts_with("host"));
        }
    }
}

/// Narrows the nodes on which `pod` may run.
pub fn require(pod: &mut Pod, expression: &Value) {
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let terms = &mut pod.spec["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"];
    if terms.items().is_empty() {
        *terms = json!([{}]);
    }
    for term in terms.as_array_mut().into_iter().flatten() {
        push(&mut term["matchExpressions"], expression.clone());
    }
}

fn keep_off_dpus(pod: &mut Pod) {
    require(pod, &json!({ "key": DPU, "operator": "DoesNotExist" }));
}

fn mark_as_host_half(pod: &mut Pod) {
    pod.annotate(SIDE, "host");
    pod.annotate(PAIR, hex::encode(offpath_os::random::<16>()));
}

/// Has `pod` run on a host with all its containers.
pub fn keep_whole(pod: &mut Pod, cause: &str) {
    pod.annotate(FALLBACK, cause);
    keep_off_dpus(pod);
    // In a host half that has no partner, hetero-netns redirects to a proxy beside the app.
    if pod.annotation(INTERCEPT).is_some() {
        mark_as_host_half(pod);
    }
}

fn half_name(host: &Pod) -> String {
    let stem = host.name().get(..MAX_STEM).unwrap_or(host.name()).trim_end_matches(['.', '-']);
    // A StatefulSet's next pod has the same name, and may come before the last one's half has gone.
    let id = host.annotation(PAIR).and_then(|it| it.get(..5)).unwrap_or_default();
    format!("{stem}-dpu-{id}")
}

impl Offload {
    /// Takes the containers that `pod` names out of it, with the volumes that only they use.
    pub fn take_from(pod: &mut Pod) -> Result<Self> {
        let original = pod.owner().is_none().then(|| pod.spec.clone());
        let (names, spec) = (chosen(pod)?, &mut pod.spec);
        let intercept = match names.contains(istio::PROXY) {
            true => istio::take_interception(spec)?,
            false => None,
        };
        let mut containers = extract(spec, "containers", |it| names.contains(it));
        let all = spec["initContainers"].items().to_vec();
        let mut init_containers = order::share(&all, |it| names.contains(it), containers.first());
        if !all.is_empty() {
            let first = spec["containers"].items().first();
            spec["initContainers"] = order::share(&all, |it| !names.contains(it), first).into();
        }
        adopt_ports(spec, &mut init_containers);
        adopt_ports(spec, &mut containers);
        let moved = [&init_containers[..], &containers].concat();

        let (theirs, ours) = (volumes_of(moved.iter()), volumes_of(all_containers(spec)));
        let mut volumes = extract(spec, "volumes", |it| theirs.contains(it) && !ours.contains(it));
        for volume in spec["volumes"].items().iter().filter(|it| theirs.contains(it["name"].text()))
        {
            ensure!(
                COPYABLE.iter().any(|kind| volume.get(kind).is_some()),
                "containers on both sides mount the volume `{}`, but a host and its DPU share no \
                 files; give each side its own, or keep those containers together",
                volume["name"].text()
            );
            volumes.push(volume.clone());
        }
        downward::check_resource_fields(&moved, &volumes)?;
        let kept = Vec::from_iter(all_containers(spec).cloned());
        downward::check_resource_fields(&kept, spec["volumes"].items())?;
        order::add_volume(spec);
        let restart_policy =
            if containers.is_empty() { "Always".into() } else { spec["restartPolicy"].clone() };
        let intercept = intercept.filter(|_| pod.annotation(INTERCEPT).is_none());
        intercept.iter().for_each(|it| pod.annotate(INTERCEPT, it.to_string()));
        Ok(Self {
            containers,
            init_containers,
            volumes,
            restart_policy,
            original,
            is_intercept_istio_s: intercept.is_some(),
            ..Self::default()
        })
    }

    /// The user's own.
    pub fn moved(&self) -> impl Iterator<Item = &Value> {
        self.init_containers.iter().filter(|it| order::is_sidecar(it)).chain(&self.containers)
    }

    pub fn has_sidecar(&self) -> bool {
        self.init_containers.iter().any(order::is_sidecar)
    }

    /// What the DPU half must be told of `host`, now and after every change.
    pub fn news_for_half(&self, host: &Pod) -> BTreeMap<String, String> {
        let mut news = downward::redirect_files(&mut self.volumes.clone(), host);
        if self.init_containers.iter().any(|it| !order::is_sidecar(it)) {
            news.insert(PASSED.into(), order::passed(host));
        }
        news
    }

    /// Makes what is left of `pod` the host half of a new pair.
    pub fn leave_with(&self, pod: &mut Pod) {
        mark_as_host_half(pod);
        pod.metadata.labels.get_or_insert_default().insert(HALF.into(), "host".into());
        pod.annotate(OFFLOAD, json!(self).to_string());
        push(&mut pod.spec["readinessGates"], json!({ "conditionType": GATE }));
        keep_off_dpus(pod);
    }

    pub fn of(host: &Pod) -> Option<Self> {
        serde_json::from_str(host.annotation(OFFLOAD)?).ok()
    }

    /// The whole pod that takes the place of `host`, unless its owner will make one.
    pub fn successor(&self, host: &Pod, cause: &str) -> Option<Pod> {
        let mut pod =
            Pod::new(host.name(), &pod::kind(), self.original.clone()?).within(host.namespace());
        let ObjectMeta { labels, annotations, owner_references, .. } = host.metadata.clone();
        pod.metadata = ObjectMeta { labels, annotations, owner_references, ..pod.metadata };
        pod.metadata.labels.as_mut()?.remove(HALF);
        pod.metadata.annotations.as_mut()?.retain(|key, _| !RESERVED.contains(&&**key));
        let is_ours = |key: &str| key == PASSED || (key == INTERCEPT && self.is_intercept_istio_s);
        pod.metadata.annotations.as_mut()?.retain(|key, _| !is_ours(key));
        keep_whole(&mut pod, cause);
        Some(pod)
    }

    /// The DPU half of `host`, for `node`. `None` while it needs an address that `host` lacks.
    pub fn half(&self, host: &Pod, node: &str) -> Option<Pod> {
        let (mut containers, mut sidecars) =
            (self.containers.clone(), self.init_containers.clone());
        downward::fill_variables(&mut containers, host)?;
        downward::fill_variables(&mut sidecars, host)?;
        let mut volumes = self.volumes.clone();
        downward::redirect_files(&mut volumes, host);
        if containers.is_empty() {
            containers.extend(sidecars.last().map(order::placeholder));
        }
        // Through the scheduler, which then says whether the node has room.
        let only = json!({ "key": "metadata.name", "operator": "In", "values": [node] });
        let required = json!({ "nodeSelectorTerms": [{ "matchFields": [only] }] });
        let hostname = host.name().get(..MAX_HOSTNAME).unwrap_or(host.name()).replace('.', "-");
        let mut spec = json!({
            "containers": containers,
            "initContainers": sidecars,
            "volumes": volumes,
            "restartPolicy": self.restart_policy,
            "hostname": hostname.trim_end_matches('-'),
            "affinity": {
                "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": required },
            },
        });
        for field in INHERITED.into_iter().filter(|it| !host.spec[it].is_null()) {
            spec[field] = host.spec[field].clone();
        }
        push(&mut spec["tolerations"], json!({ "key": DPU, "operator": "Exists" }));
        order::add_volume(&mut spec);

        let mut half = Pod::new(&half_name(host), &pod::kind(), spec).within(host.namespace());
        // None of the pod's own, or its Services would select this half too.
        half.metadata.labels = Some(
            [(HALF, "dpu"), (istio::INJECT, "false")].map(|it| (it.0.into(), it.1.into())).into(),
        );
        half.metadata.annotations = Some(self.news_for_half(host));
        half.annotate(DEFAULT_CONTAINER, self.moved().next().map_or("", |it| it["name"].text()));
        half.metadata.owner_references = host.controller_owner_ref(&pod::kind()).map(|it| vec![it]);
        half.annotate(SIDE, "dpu");
        for key in [PAIR, INTERCEPT] {
            host.annotation(key).inspect(|value| half.annotate(key, *value));
        }
        Some(half)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(proxy: Value) -> Value {
        let mounts = json!([{ "name": "settings" }]);
        json!({
            "metadata": { "name": "web", "annotations": { DPU_CONTAINERS: " proxy, " } },
            "spec": {
                "restartPolicy": "Never",
                "containers": [{ "name": "app", "volumeMounts": mounts }, proxy],
                "volumes": [
                    { "name": "settings", "configMap": {} },
                    { "name": "scratch", "emptyDir": {} },
                ],
            },
        })
    }

    fn split(pod: Value) -> (Pod, Option<Pod>) {
        let mut pod = serde_json::from_value(pod).unwrap();
        Offload::take_from(&mut pod).unwrap().leave_with(&mut pod);
        let half = Offload::of(&pod).unwrap().half(&pod, "a-dpu");
        (pod, half)
    }

    fn names(list: &Value) -> Vec<&str> {
        list.items().iter().map(|it| it["name"].text()).collect()
    }

    #[test]
    fn volumes_follow_their_containers_and_ports_stay_with_the_address() {
        let (host, half) = split(pod(json!({
            "name": "proxy",
            "volumeMounts": [{ "name": "settings" }, { "name": "scratch" }],
            "ports": [{ "name": "web", "containerPort": 80, "hostPort": 8080 }],
        })));
        let (host, half) = (&host.spec, &half.unwrap().spec);
        assert_eq!(names(&host["volumes"]), ["settings"]);
        assert_eq!(names(&half["volumes"]), ["scratch", "settings"]);
        assert_eq!(host["containers"][0]["ports"][0]["hostPort"], 8080);
        assert_eq!(half["containers"][0]["ports"], json!([{ "name": "web", "containerPort": 80 }]));
        assert_eq!(half["restartPolicy"], "Never");
    }

    #[test]
    fn a_native_sidecar_is_restarted_even_in_a_job() {
        let mut job = pod(json!({ "name": "other" }));
        job["spec"]["initContainers"] = json!([{ "name": "proxy", "restartPolicy": "Always" }]);
        let (host, half) = split(job.clone());
        let half = half.unwrap();
        assert_eq!(names(&host.spec["initContainers"]), ["offpath-wait-0"]);
        assert_eq!(half.spec["initContainers"], job["spec"]["initContainers"]);
        assert_eq!(names(&half.spec["containers"]), ["offpath-idle"]);
        assert_eq!(half.spec["restartPolicy"], "Always");
    }

    #[test]
    fn variables_describe_the_host_half_once_it_has_an_address() {
        let from =
            |path| json!({ "name": "V", "valueFrom": { "fieldRef": { "fieldPath": path } } });
        let paths = ["status.podIP", "metadata.annotations['note']", "spec.nodeName"];
        let mut pod = pod(json!({ "name": "proxy", "env": paths.map(from) }));
        pod["metadata"]["annotations"]["note"] = "$(HOME)".into();
        assert!(split(pod.clone()).1.is_none());
        pod["status"] = json!({ "podIP": "10.0.0.7" });
        let variables = &split(pod).1.unwrap().spec["containers"][0]["env"];
        assert_eq!(variables[0]["value"], "10.0.0.7");
        assert_eq!(variables[1]["value"], "$$(HOME)");
        assert_eq!(variables[2], from("spec.nodeName"));
    }

    #[test]
    fn only_a_pod_without_an_owner_has_a_successor_and_that_is_whole() {
        let mut whole = pod(json!({ "name": "proxy" }));
        let successor = |pod| {
            let host = split(pod).0;
            Offload::of(&host).unwrap().successor(&host, "why")
        };
        let next = successor(whole.clone()).unwrap();
        assert_eq!(next.spec["containers"], whole["spec"]["containers"]);
        let annotations = json!({ DPU_CONTAINERS: " proxy, ", FALLBACK: "why" });
        assert_eq!(json!(next.metadata.annotations), annotations);
        whole["metadata"]["ownerReferences"] = json!([{ "controller": true, "uid": "1" }]);
        assert!(successor(whole).is_none());
    }

    #[test]
    fn the_longest_name_still_gives_valid_ones() {
        let mut pod = pod(json!({ "name": "proxy" }));
        pod["metadata"]["name"] = format!("{}a", "a.".repeat(126)).into();
        let half = split(pod).1.unwrap();
        assert!(half.name().len() <= 253 && !half.name().contains(".-"));
        assert_eq!(half.spec["hostname"], format!("{}a", "a-".repeat(31)));
    }
}
