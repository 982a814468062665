//! What a split pod needs next, from how its halves and nodes are now.

use std::collections::BTreeMap;

use crate::names::{FALLING_BACK, GATE, PASSED};
use crate::node::{Nodes, working_dpu};
use crate::order;
use crate::pod::{Pod, PodExt};
use crate::split::Offload;

#[derive(Debug)]
pub enum Step {
    Create(Pod),
    Annotate(Pod, BTreeMap<String, String>),
    /// With no `grace`, the pod's own. With 0, its kubelet is not waited for.
    Delete {
        pod: Pod,
        grace: Option<i64>,
    },
}

/// The state of the host half's readiness gate.
#[derive(Debug, PartialEq)]
pub struct Gate {
    pub is_open: bool,
    pub reason: &'static str,
    pub message: String,
}

/// Why `host` is to give way to a whole pod, once that has been decided.
pub fn fallback_cause(host: &Pod) -> Option<&str> {
    said(host, GATE, FALLING_BACK)
}

/// The message of the pod's condition of this `kind`, if it has this `reason`.
fn said<'a>(pod: &'a Pod, kind: &str, reason: &str) -> Option<&'a str> {
    let condition = pod.condition(kind).filter(|it| it.reason.as_deref() == Some(reason))?;
    Some(condition.message.as_deref().unwrap_or_default())
}

/// The scheduler's word on a pod that fits nowhere, even by preemption.
fn misfit(pod: &Pod) -> Option<&str> {
    let is_preempting = pod.status.as_ref()?.nominated_node_name.is_some();
    said(pod, "PodScheduled", "Unschedulable").filter(|_| !is_preempting)
}

/// Removes a DPU half that is no longer wanted, unless it is already going.
pub fn dismiss(half: &Pod, grace: Option<i64>, nodes: &Nodes) -> Option<Step> {
    let is_down = |node| !nodes.get(node).is_some_and(|it| it.is_ready);
    let grace = if half.node().is_some_and(is_down) { Some(0) } else { grace };
    let given = half.metadata.deletion_grace_period_seconds;
    let is_news = given.is_none_or(|given| grace.is_some_and(|grace| grace < given));
    is_news.then(|| Step::Delete { pod: half.clone(), grace })
}

fn tell(pod: &Pod, mut news: BTreeMap<String, String>) -> Option<Step> {
    news.retain(|key, value| pod.annotation(key).unwrap_or_default() != value);
    (!news.is_empty()).then(|| Step::Annotate(pod.clone(), news))
}

/// What keeps a scheduled pod split, or why it cannot stay so.
fn sustain(
    host: &Pod,
    offload: &Offload,
    half: Option<&Pod>,
    nodes: &Nodes,
) -> Result<(Vec<Step>, Gate), String> {
    let dpu = &working_dpu(nodes, host.node().unwrap_or_default(), offload)?.name;
    let Some(half) = half else {
        let gate =
            Gate { is_open: false, reason: "Starting", message: format!("nothing on {dpu} yet") };
        return Ok((Vec::from_iter(offload.half(host, dpu).map(Step::Create)), gate));
    };
    if let Some(why) = misfit(half) {
        return Err(format!("{dpu} is full or closed: {why}"));
    }
    // A pod that has failed of itself has no reason.
    if let Some(status) = half.status.as_ref().filter(|it| half.has_ended() && it.reason.is_some())
    {
        return Err(format!(
            "{dpu} turned its half out: {}",
            status.message.as_deref().unwrap_or_default()
        ));
    }
    let is_open = half.is_ready() && !half.is_being_deleted();
    let (reason, state) = if is_open { ("Ready", "ready") } else { ("NotReady", "not ready") };
    let passed = order::has_gate(&host.spec).then(|| (PASSED.into(), order::passed(half)));
    let steps = [tell(half, offload.news_for_half(host)), tell(host, BTreeMap::from_iter(passed))];
    let steps = steps.into_iter().flatten().collect();
    Ok((steps, Gate { is_open, reason, message: format!("{} is {state}", half.name()) }))
}

/// The steps to take, and the gate if that still matters.
pub fn plan(
    host: &Pod,
    offload: &Offload,
    half: Option<&Pod>,
    nodes: &Nodes,
) -> (Vec<Step>, Option<Gate>) {
    if host.is_being_deleted() || host.has_ended() {
        let grace = host.metadata.deletion_grace_period_seconds.filter(|it| *it > 0);
        // A native sidecar outlasts the containers that it serves.
        let half = half.filter(|_| host.has_ended() || !offload.has_sidecar());
        return (Vec::from_iter(half.and_then(|it| dismiss(it, grace, nodes))), None);
    }
    // Only once the cause is on record, where the webhook and a later controller find it.
    if fallback_cause(host).is_some() {
        return (vec![Step::Delete { pod: host.clone(), grace: None }], None);
    }
    let cause = if host.node().is_some() {
        match sustain(host, offload, half, nodes) {
            Ok((steps, gate)) => return (steps, Some(gate)),
            Err(cause) => Some(cause),
        }
    } else {
        let why = misfit(host).filter(|_| offload.is_confined);
        why.map(|why| format!("no host with a free DPU can take it: {why}"))
    };
    (Vec::new(), cause.map(|message| Gate { is_open: false, reason: FALLING_BACK, message }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::node::Node;

    fn pod(name: &str, node: Option<&str>, status: Value) -> Pod {
        let pod =
            json!({ "metadata": { "name": name }, "spec": { "nodeName": node }, "status": status });
        serde_json::from_value(pod).unwrap()
    }

    fn host() -> Pod {
        pod("web", Some("a"), json!({}))
    }

    fn nodes(ready: &str) -> Nodes {
        let dpu = json!({
            "metadata": { "name": "a-dpu", "labels": { "offpath/dpu": "", "kubernetes.io/arch": "arm64" } },
            "status": { "conditions": [{ "type": "Ready", "status": ready }] },
        });
        [("a-dpu".into(), Node::read(&serde_json::from_value(dpu).unwrap()))].into()
    }

    fn half(status: Value) -> Pod {
        pod("half", Some("a-dpu"), status)
    }

    fn cause((_, gate): (Vec<Step>, Option<Gate>)) -> Option<String> {
        gate.filter(|it| it.reason == FALLING_BACK).map(|it| it.message)
    }

    #[test]
    fn an_eviction_falls_back_but_a_failure_of_its_own_does_not() {
        let after =
            |status| cause(plan(&host(), &Offload::default(), Some(&half(status)), &nodes("True")));
        let evicted = json!({ "phase": "Failed", "reason": "Evicted", "message": "no memory" });
        assert_eq!(after(evicted).unwrap(), "a-dpu turned its half out: no memory");
        assert_eq!(after(json!({ "phase": "Failed" })), None);
    }

    #[test]
    fn a_pod_on_a_host_without_a_suitable_dpu_falls_back() {
        let mut offload = Offload::default();
        assert_eq!(cause(plan(&host(), &offload, None, &Nodes::new())).unwrap(), "a has no DPU");
        offload.architectures = Some(["amd64".into()].into());
        let cause = cause(plan(&host(), &offload, None, &nodes("True")));
        assert_eq!(cause.unwrap(), "a-dpu needs images for arm64");
    }

    #[test]
    fn a_pod_that_fits_no_host_falls_back_only_if_that_opens_others() {
        let misfit = json!({ "type": "PodScheduled", "reason": "Unschedulable" });
        let (pending, mut offload) =
            (pod("web", None, json!({ "conditions": [misfit] })), Offload::default());
        assert_eq!(cause(plan(&pending, &offload, None, &nodes("True"))), None);
        offload.is_confined = true;
        assert!(cause(plan(&pending, &offload, None, &nodes("True"))).is_some());
    }

    #[test]
    fn a_half_is_deleted_once_with_its_pods_grace_and_at_once_if_its_dpu_is_down() {
        let (mut host, mut half) = (host(), half(json!({})));
        host.metadata.deletion_timestamp =
            serde_json::from_value(json!("2026-01-01T00:00:00Z")).unwrap();
        host.metadata.deletion_grace_period_seconds = Some(7);
        let graces = |half: &Pod, ready| {
            let steps = plan(&host, &Offload::default(), Some(half), &nodes(ready)).0;
            Vec::from_iter(steps.into_iter().map(|step| match step {
                Step::Delete { pod, grace } if pod.name() == "half" => grace,
                other => panic!("{other:?}"),
            }))
        };
        assert_eq!(graces(&half, "True"), [Some(7)]);
        half.metadata.deletion_grace_period_seconds = Some(7);
        assert_eq!(graces(&half, "True"), []);
        assert_eq!(graces(&half, "Unknown"), [Some(0)]);
    }
}
