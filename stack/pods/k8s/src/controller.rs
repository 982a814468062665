//! The controller, which carries out what `reconcile` plans.

use std::collections::HashMap;
use std::mem;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use kube::api::{DeleteParams, Patch, Preconditions};
use kube::runtime::reflector::{ObjectRef, Store};
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::api::{cause, follow};
use crate::names::{GATE, HALF, PAIR, SIDE};
use crate::node::{Node, Nodes};
use crate::pod::{self, Pod, PodExt};
use crate::reconcile::{self, Gate, Step};
use crate::split::Offload;

const NOT_FOUND: u16 = 404;
const CONFLICT: u16 = 409;
/// How long a pod is left alone after a step of its own has failed.
const PAUSE: Duration = Duration::from_secs(3);

struct Job {
    /// A host half, or a DPU half that has none.
    pod: Pod,
    steps: Vec<Step>,
    gate: Option<Gate>,
}

fn is_shown(gate: &Gate, pod: &Pod) -> bool {
    pod.condition(GATE).is_some_and(|shown| {
        (shown.status == "True") == gate.is_open
            && shown.reason.as_deref() == Some(gate.reason)
            && shown.message.as_ref() == Some(&gate.message)
    })
}

/// What is to be done for each pod that needs anything.
fn jobs(pods: &Store<Pod>, nodes: &Nodes) -> Vec<Job> {
    let pods = pods.state();
    let on = |side| pods.iter().map(|it| &**it).filter(move |it| it.annotation(SIDE) == Some(side));
    let mut halves: HashMap<_, _> = on("dpu").map(|it| (it.annotation(PAIR), it)).collect();
    let mut jobs = Vec::new();
    for host in on("host") {
        let half = halves.remove(&host.annotation(PAIR));
        let Some(offload) = Offload::of(host) else { continue };
        let (steps, gate) = reconcile::plan(host, &offload, half, nodes);
        let gate = gate.filter(|gate| !is_shown(gate, host));
        if !steps.is_empty() || gate.is_some() {
            jobs.push(Job { pod: host.clone(), steps, gate });
        }
    }
    for orphan in halves.into_values() {
        let step = reconcile::dismiss(orphan, None, nodes);
        jobs.extend(step.map(|step| Job { pod: orphan.clone(), steps: vec![step], gate: None }));
    }
    jobs
}

/// Notes, by uid, the whole pods that will take the place and name of those that fall back.
fn note_successors(pods: &Store<Pod>, successors: &mut HashMap<String, Pod>) {
    for host in &pods.state() {
        let successor =
            reconcile::fallback_cause(host).and_then(|it| Offload::of(host)?.successor(host, it));
        successors.extend(successor.map(|pod| (host.uid().into(), pod)));
    }
}

fn has_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

/// The store lags, so a step may have been taken already.
fn unless_done<T>(outcome: kube::Result<T>, sign: u16) -> kube::Result<bool> {
    match outcome {
        Err(error) if has_code(&error, sign) => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

fn beside(client: &Client, pod: &Pod) -> Api<Pod> {
    Api::namespaced_with(client.clone(), pod.namespace(), &pod::kind())
}

async fn take(client: &Client, step: &Step) -> kube::Result<()> {
    let (verb, pod, is_new) = match step {
        Step::Create(pod) => {
            let outcome = beside(client, pod).create(&Default::default(), pod).await;
            ("created", pod, unless_done(outcome, CONFLICT)?)
        }
        // The right to patch a status covers annotations, and not the spec.
        Step::Annotate(pod, annotations) => {
            let patch = json!({ "metadata": { "uid": pod.uid(), "annotations": annotations } });
            let (api, patch) = (beside(client, pod), Patch::Merge(patch));
            let outcome = api.patch_status(pod.name(), &Default::default(), &patch).await;
            return unless_done(outcome, NOT_FOUND).map(drop);
        }
        Step::Delete { pod, grace } => {
            let options = DeleteParams {
                grace_period_seconds: grace.and_then(|it| it.try_into().ok()),
                preconditions: Some(Preconditions {
                    uid: pod.metadata.uid.clone(),
                    resource_version: None,
                }),
                ..DeleteParams::default()
            };
            let outcome = beside(client, pod).delete(pod.name(), &options).await;
            ("deleted", pod, unless_done(outcome, NOT_FOUND)?)
        }
    };
    if is_new {
        tracing::info!("{verb} {}/{}", pod.namespace(), pod.name());
    }
    Ok(())
}

async fn show(client: &Client, pod: &Pod, gate: &Gate) -> kube::Result<()> {
    let status = if gate.is_open { "True" } else { "False" };
    let condition =
        json!({ "type": GATE, "status": status, "reason": gate.reason, "message": gate.message });
    // The uid keeps it from a later pod of the same name.
    let patch =
        json!({ "metadata": { "uid": pod.uid() }, "status": { "conditions": [condition] } });
    let (api, patch) = (beside(client, pod), Patch::Strategic(patch));
    unless_done(api.patch_status(pod.name(), &Default::default(), &patch).await, NOT_FOUND)
        .map(drop)
}

/// Returns whether the pod should be left alone for a while.
async fn work(client: &Client, Job { pod, steps, mut gate }: Job) -> bool {
    let mut needs_pause = false;
    let mut complain = |error: &kube::Error| {
        tracing::warn!("{}/{}: {}; trying again", pod.namespace(), pod.name(), cause(error));
        needs_pause = true;
    };
    for step in &steps {
        if let Err(error) = take(client, step).await {
            complain(&error);
            if let Step::Create(_) = step {
                let message = format!("cannot create the other half: {}", cause(&error));
                gate = Some(Gate { is_open: false, reason: "Refused", message });
            }
            break;
        }
    }
    if let Some(gate) = gate.filter(|gate| !is_shown(gate, &pod))
        && let Err(error) = show(client, &pod, &gate).await
    {
        complain(&error);
    }
    needs_pause
}

/// Returns whether `successor` has still to be created.
async fn succeed(client: &Client, successor: &Pod) -> bool {
    let Err(error) = take(client, &Step::Create(successor.clone())).await else { return false };
    tracing::warn!(
        "cannot replace {}/{}: {}",
        successor.namespace(),
        successor.name(),
        cause(&error)
    );
    // Its namespace has gone.
    !has_code(&error, NOT_FOUND)
}

pub async fn run(client: Client) -> Result<()> {
    let changed = Rc::new(Notify::new());
    let (by_nodes, by_pods) = (changed.clone(), changed.clone());
    let nodes = follow(&client, (), "", move |_| by_nodes.notify_one()).await?;
    let pods = follow(&client, pod::kind(), HALF, move |_| by_pods.notify_one()).await?;
    tracing::info!("watching split pods");
    let (mut paused, mut successors) = (HashMap::<_, Instant>::new(), HashMap::new());
    loop {
        paused.retain(|_, since| since.elapsed() < PAUSE);
        note_successors(&pods, &mut successors);
        for job in jobs(&pods, &Node::all(&nodes)) {
            let uid = job.pod.uid().to_owned();
            if !paused.contains_key(&uid) && work(&client, job).await {
                paused.insert(uid, Instant::now());
            }
        }
        for (uid, successor) in mem::take(&mut successors) {
            let key = ObjectRef::from_obj_with(&successor, pod::kind());
            let is_in_the_way = pods.get(&key).is_some_and(|it| it.uid() == uid);
            if is_in_the_way || paused.contains_key(&uid) {
                successors.insert(uid, successor);
            } else if succeed(&client, &successor).await {
                paused.insert(uid.clone(), Instant::now());
                successors.insert(uid, successor);
            }
        }
        match paused.is_empty() {
            true => changed.notified().await,
            false => drop(timeout(PAUSE, changed.notified()).await),
        }
    }
}
