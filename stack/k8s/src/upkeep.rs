//! What a split pod needs next, from how its halves and nodes are now.

use serde_json::Value;

use crate::names::{FALLING_BACK, GATE};
use crate::node::{Nodes, working_dpu};
use crate::object::Object;
use crate::split::Offload;

#[derive(Debug, PartialEq)]
pub enum Step {
    Create(Value),
    /// With no `grace`, the pod's own. With 0, its kubelet is not waited for.
    Delete {
        pod: Value,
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
pub fn fallback_cause(host: &Value) -> Option<&str> {
    let gate = host.condition(GATE);
    (gate["reason"] == FALLING_BACK).then(|| gate["message"].text())
}

/// The scheduler's word on a pod that fits nowhere, even by preemption.
fn misfit(pod: &Value) -> Option<&str> {
    let scheduled = pod.condition("PodScheduled");
    let is_one =
        scheduled["reason"] == "Unschedulable" && pod["status"]["nominatedNodeName"].is_null();
    is_one.then(|| scheduled["message"].text())
}

/// Removes a DPU half that is no longer wanted, unless it is already going.
pub fn dismiss(half: &Value, grace: Option<i64>, nodes: &Nodes) -> Option<Step> {
    let is_down = |node| !nodes.get(node).is_some_and(|it| it.is_ready);
    let grace =
        if half["spec"]["nodeName"].as_str().is_some_and(is_down) { Some(0) } else { grace };
    let given = half["metadata"]["deletionGracePeriodSeconds"].as_i64();
    let is_news = given.is_none_or(|given| grace.is_some_and(|grace| grace < given));
    is_news.then(|| Step::Delete { pod: half.clone(), grace })
}

/// What keeps a scheduled pod split, or why it cannot stay so.
fn sustain(
    host: &Value,
    offload: &Offload,
    half: Option<&Value>,
    nodes: &Nodes,
) -> Result<(Vec<Step>, Gate), String> {
    let dpu = &working_dpu(nodes, host["spec"]["nodeName"].text(), offload)?.name;
    let Some(half) = half else {
        let gate =
            Gate { is_open: false, reason: "Starting", message: format!("nothing on {dpu} yet") };
        return Ok((Vec::from_iter(offload.half(host, dpu).map(Step::Create)), gate));
    };
    if let Some(why) = misfit(half) {
        return Err(format!("{dpu} is full or closed: {why}"));
    }
    // A pod that has failed of itself has no reason.
    if half.has_ended() && half["status"]["reason"].is_string() {
        return Err(format!("{dpu} turned its half out: {}", half["status"]["message"].text()));
    }
    let is_open = half.is_ready() && !half.is_being_deleted();
    let (reason, state) = if is_open { ("Ready", "ready") } else { ("NotReady", "not ready") };
    Ok((Vec::new(), Gate { is_open, reason, message: format!("{} is {state}", half.name()) }))
}

/// The steps to take, and the gate if that still matters.
pub fn plan(
    host: &Value,
    offload: &Offload,
    half: Option<&Value>,
    nodes: &Nodes,
) -> (Vec<Step>, Option<Gate>) {
    if host.is_being_deleted() || host.has_ended() {
        let grace = host["metadata"]["deletionGracePeriodSeconds"].as_i64().filter(|it| *it > 0);
        return (Vec::from_iter(half.and_then(|it| dismiss(it, grace, nodes))), None);
    }
    // Only once the cause is on record, where the webhook and a later controller find it.
    if fallback_cause(host).is_some() {
        return (vec![Step::Delete { pod: host.clone(), grace: None }], None);
    }
    let cause = if host["spec"]["nodeName"].is_string() {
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
    use serde_json::json;

    use super::*;
    use crate::node::Node;

    fn host() -> Value {
        json!({ "metadata": { "name": "web" }, "spec": { "nodeName": "a" } })
    }

    fn nodes(ready: &str) -> Nodes {
        let dpu = json!({
            "metadata": { "name": "a-dpu", "labels": { "offpath/dpu": "", "kubernetes.io/arch": "arm64" } },
            "status": { "conditions": [{ "type": "Ready", "status": ready }] },
        });
        [("a-dpu".into(), Node::read(&dpu))].into()
    }

    fn half(status: Value) -> Value {
        json!({ "metadata": { "name": "half" }, "spec": { "nodeName": "a-dpu" }, "status": status })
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
            (json!({ "status": { "conditions": [misfit] } }), Offload::default());
        assert_eq!(cause(plan(&pending, &offload, None, &nodes("True"))), None);
        offload.is_confined = true;
        assert!(cause(plan(&pending, &offload, None, &nodes("True"))).is_some());
    }

    #[test]
    fn a_half_is_deleted_once_with_its_pods_grace_and_at_once_if_its_dpu_is_down() {
        let (mut host, mut half) = (host(), half(json!({})));
        host["metadata"]["deletionTimestamp"] = "now".into();
        host["metadata"]["deletionGracePeriodSeconds"] = 7.into();
        let steps =
            |half: &Value, ready| plan(&host, &Offload::default(), Some(half), &nodes(ready)).0;
        assert_eq!(steps(&half, "True"), [Step::Delete { pod: half.clone(), grace: Some(7) }]);
        half["metadata"]["deletionGracePeriodSeconds"] = 7.into();
        assert_eq!(steps(&half, "True"), []);
        assert_eq!(steps(&half, "Unknown"), [Step::Delete { pod: half.clone(), grace: Some(0) }]);
    }
}
