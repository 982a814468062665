//! The controller, which carries out what `upkeep` plans.

use std::collections::HashMap;
use std::mem;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use hyper::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::api::{Api, Refusal, pods_beside};
use crate::mirror::Mirror;
use crate::names::{GATE, HALF, PAIR, SIDE};
use crate::node::Node;
use crate::object::Object;
use crate::split::Offload;
use crate::upkeep::{self, Gate, Step};

/// How long a pod is left alone after a step of its own has failed.
const PAUSE: Duration = Duration::from_secs(3);

struct Job {
    /// A host half, or a DPU half that has none.
    pod: Value,
    steps: Vec<Step>,
    gate: Option<Gate>,
}

fn is_shown(gate: &Gate, pod: &Value) -> bool {
    let shown = pod.condition(GATE);
    (shown["status"] == "True") == gate.is_open
        && shown["reason"] == gate.reason
        && shown["message"] == gate.message
}

/// What is to be done for each pod that needs anything.
fn jobs(pods: &Mirror<Value>, nodes: &Mirror<Node>) -> Vec<Job> {
    let (pods, nodes) = (pods.now(), nodes.now());
    let on = |side| pods.values().filter(move |it| it.annotation(SIDE) == Some(side));
    let mut halves: HashMap<_, _> = on("dpu").map(|it| (it.annotation(PAIR), it)).collect();
    let mut jobs = Vec::new();
    for host in on("host") {
        let half = halves.remove(&host.annotation(PAIR));
        let Some(offload) = Offload::of(host) else { continue };
        let (steps, gate) = upkeep::plan(host, &offload, half, &nodes);
        let gate = gate.filter(|gate| !is_shown(gate, host));
        if !steps.is_empty() || gate.is_some() {
            jobs.push(Job { pod: host.clone(), steps, gate });
        }
    }
    for orphan in halves.into_values() {
        let step = upkeep::dismiss(orphan, None, &nodes);
        jobs.extend(step.map(|step| Job { pod: orphan.clone(), steps: vec![step], gate: None }));
    }
    jobs
}

/// Notes, by uid, the whole pods that will take the place and name of those that fall back.
fn note_successors(pods: &Mirror<Value>, successors: &mut HashMap<String, Value>) {
    for host in pods.now().values() {
        let successor =
            upkeep::fallback_cause(host).and_then(|it| Offload::of(host)?.successor(host, it));
        successors.extend(successor.map(|pod| (host.uid().into(), pod)));
    }
}

/// The mirror lags, so a step may have been taken already.
fn unless_done(outcome: Result<Value>, sign: StatusCode) -> Result<bool> {
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(|it: &Refusal| it.status == sign) => {
            Ok(false)
        }
        outcome => outcome.map(|_| true),
    }
}

async fn take(api: &Api, step: &Step) -> Result<()> {
    let (verb, pod, is_new) = match step {
        Step::Create(pod) => {
            let outcome = api.call(Method::POST, &pods_beside(pod), Some(pod)).await;
            ("created", pod, unless_done(outcome, StatusCode::CONFLICT)?)
        }
        Step::Delete { pod, grace } => {
            let path = format!("{}/{}", pods_beside(pod), pod.name());
            let options =
                json!({ "gracePeriodSeconds": grace, "preconditions": { "uid": pod.uid() } });
            let outcome = api.call(Method::DELETE, &path, Some(&options)).await;
            ("deleted", pod, unless_done(outcome, StatusCode::NOT_FOUND)?)
        }
    };
    if is_new {
        offpath_os::say!("{verb} {}/{}", pod.namespace(), pod.name());
    }
    Ok(())
}

async fn show(api: &Api, pod: &Value, gate: &Gate) -> Result<()> {
    let status = if gate.is_open { "True" } else { "False" };
    let condition =
        json!({ "type": GATE, "status": status, "reason": gate.reason, "message": gate.message });
    // The uid keeps it from a later pod of the same name.
    let patch =
        json!({ "metadata": { "uid": pod.uid() }, "status": { "conditions": [condition] } });
    let path = format!("{}/{}/status", pods_beside(pod), pod.name());
    unless_done(api.call(Method::PATCH, &path, Some(&patch)).await, StatusCode::NOT_FOUND).map(drop)
}

/// Returns whether the pod should be left alone for a while.
async fn work(api: &Api, Job { pod, steps, mut gate }: Job) -> bool {
    let mut needs_pause = false;
    let mut complain = |error: &anyhow::Error| {
        offpath_os::say!("{}/{}: {error:#}; trying again", pod.namespace(), pod.name());
        needs_pause = true;
    };
    for step in &steps {
        if let Err(error) = take(api, step).await {
            complain(&error);
            if let Step::Create(_) = step {
                let message = format!("cannot create the other half: {error:#}");
                gate = Some(Gate { is_open: false, reason: "Refused", message });
            }
            break;
        }
    }
    if let Some(gate) = gate.filter(|gate| !is_shown(gate, &pod))
        && let Err(error) = show(api, &pod, &gate).await
    {
        complain(&error);
    }
    needs_pause
}

/// Returns whether `successor` has still to be created.
async fn succeed(api: &Api, successor: &Value) -> bool {
    let Err(error) = take(api, &Step::Create(successor.clone())).await else { return false };
    offpath_os::say!("cannot replace {}/{}: {error:#}", successor.namespace(), successor.name());
    // Its namespace has gone.
    error.downcast_ref().is_none_or(|it: &Refusal| it.status != StatusCode::NOT_FOUND)
}

pub async fn run(api: Api) -> Result<()> {
    let changed = Rc::new(Notify::new());
    let nodes = Node::mirror(&api, changed.clone()).await;
    let query = format!("pods?labelSelector={HALF}&");
    let pods = Mirror::start(&api, &query, changed.clone(), Some).await;
    offpath_os::say!("watching split pods");
    let (mut paused, mut successors) = (HashMap::<_, Instant>::new(), HashMap::new());
    loop {
        paused.retain(|_, since| since.elapsed() < PAUSE);
        note_successors(&pods, &mut successors);
        for job in jobs(&pods, &nodes) {
            let uid = job.pod.uid().to_owned();
            if !paused.contains_key(&uid) && work(&api, job).await {
                paused.insert(uid, Instant::now());
            }
        }
        for (uid, successor) in mem::take(&mut successors) {
            let key = format!("{}/{}", successor.namespace(), successor.name());
            let is_in_the_way = pods.now().get(&key).is_some_and(|it| it.uid() == uid);
            if is_in_the_way || paused.contains_key(&uid) {
                successors.insert(uid, successor);
            } else if succeed(&api, &successor).await {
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
