//! A scheduler extender that prefers nodes with a pod's template, and then those with its images.
//!
//! It follows nodes and pods itself, so kube-scheduler sends it only a pod and some names.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::Client;
use kube::runtime::reflector::{ObjectRef, Store};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::follow;
use crate::image::Reference;
use crate::json::Json;
use crate::names::{EXTENDER, TEMPLATE};
use crate::node::dpu_name;
use crate::pod::{self, Pod, PodExt};
use crate::server::{self, Handler};
use crate::split::{Offload, all_containers};

/// The most that an extender may give.
const WITH_TEMPLATE: usize = 10;
const WITH_ALL_IMAGES: usize = 7;
/// A kubelet reports only this many images, the largest, unless it is told otherwise.
const MOST_REPORTED: usize = 50;
/// How long a container's start shows that its image is there. A kubelet's report lags by 40 s.
const UNTIL_REPORTED: Duration = Duration::from_secs(120);
/// The same on a node whose report is cut short.
const IF_NEVER_REPORTED: Duration = Duration::from_secs(3600);

/// By node and image, when a container was last seen to have it.
type Sightings = HashMap<String, HashMap<String, Instant>>;

struct Extender {
    nodes: Store<Node>,
    pods: Store<Pod>,
    sightings: Rc<RefCell<Sightings>>,
}

fn images<'a>(containers: impl IntoIterator<Item = &'a Value>) -> BTreeSet<String> {
    containers.into_iter().map(|it| Reference::parse(it["image"].text()).key()).collect()
}

fn images_of(pod: &Pod) -> BTreeSet<String> {
    images(all_containers(&pod.spec))
}

fn note_images(pod: &Pod, sightings: &mut Sightings) {
    let Some((node, status)) = pod.node().zip(pod.status.as_ref()) else { return };
    let seen = sightings.entry(node.into()).or_default();
    seen.retain(|_, when| when.elapsed() < IF_NEVER_REPORTED);
    let statuses = [&status.init_container_statuses, &status.container_statuses];
    let has_started = |container: &&Value| {
        let mut statuses = statuses.into_iter().flatten().flatten();
        statuses.any(|it| container["name"] == it.name && !it.image_id.is_empty())
    };
    let started = images(all_containers(&pod.spec).filter(has_started));
    seen.extend(started.into_iter().map(|image| (image, Instant::now())));
}

impl Extender {
    fn count_on(&self, node: &str, images: &BTreeSet<String>) -> usize {
        let Some(found) = self.nodes.get(&ObjectRef::new(node)) else { return 0 };
        let listed = found.status.iter().flat_map(|it| &it.images).flatten();
        let is_complete = listed.clone().count() < MOST_REPORTED;
        let names = listed.flat_map(|it| &it.names).flatten();
        let reported: HashSet<_> = names.flat_map(|it| Reference::parse(it).aliases()).collect();
        let memory = if is_complete { UNTIL_REPORTED } else { IF_NEVER_REPORTED };
        let sightings = self.sightings.borrow();
        let was_seen = |image: &String| {
            sightings.get(node).and_then(|it| it.get(image)).is_some_and(|it| it.elapsed() < memory)
        };
        images.iter().filter(|it| reported.contains(*it) || was_seen(it)).count()
    }
}

impl Handler for Extender {
    const PATH: &str = "/prioritize";

    async fn answer(&self, question: Value) -> Result<Value> {
        let cure = "the request has no NodeNames; give the extender `nodeCacheCapable: true`";
        let nodes = question["NodeNames"].as_array().context(cure)?;
        let pod = &Pod::deserialize(&question["Pod"])?;
        let (own, offloaded) = (images_of(pod), Offload::of(pod).unwrap_or_default());
        let offloaded = images(offloaded.moved());
        let templates = self.pods.state_filter(|it| {
            let is_template =
                it.label(TEMPLATE).is_some() && it.is_ready() && !it.is_being_deleted();
            is_template && it.namespace() == pod.namespace() && images_of(it) == own
        });
        let with_template: HashSet<_> = templates.iter().filter_map(|it| it.node()).collect();
        let score = |node: &str| {
            if pod.label(EXTENDER) == Some("false") {
                return 0;
            }
            if with_template.contains(node) {
                return WITH_TEMPLATE;
            }
            let found = self.count_on(node, &own) + self.count_on(&dpu_name(node), &offloaded);
            WITH_ALL_IMAGES * found / (own.len() + offloaded.len()).max(1)
        };
        Ok(nodes.iter().map(|it| json!({ "Host": it, "Score": score(it.text()) })).collect())
    }
}

pub async fn run(client: Client, address: SocketAddr) -> Result<()> {
    let sightings = Rc::new(RefCell::default());
    let seen = sightings.clone();
    let note = move |pod: Option<&Pod>| {
        pod.into_iter().for_each(|it| note_images(it, &mut seen.borrow_mut()))
    };
    let extender = Extender {
        nodes: follow(&client, (), "", |_| ()).await?,
        pods: follow(&client, pod::kind(), "", note).await?,
        sightings,
    };
    server::serve(address, None, extender).await
}
