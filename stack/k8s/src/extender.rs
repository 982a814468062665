//! A scheduler extender that prefers nodes with a pod's template, and then those with its images.
//!
//! It follows nodes and pods itself, so kube-scheduler sends it only a pod and some names.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::api::Api;
use crate::image::Reference;
use crate::mirror::Mirror;
use crate::names::TEMPLATE;
use crate::node::dpu_name;
use crate::object::Object;
use crate::server::{self, Handler};
use crate::split::Offload;

/// The most that an extender may give.
const WITH_TEMPLATE: usize = 10;
const WITH_ALL_IMAGES: usize = 7;
/// A kubelet reports only this many images, the largest, unless it is told otherwise.
const MOST_REPORTED: usize = 50;
/// How long a container's start shows that its image is there. A kubelet's report lags by 40 s.
const UNTIL_REPORTED: Duration = Duration::from_secs(120);
/// The same on a node whose report is cut short.
const IF_NEVER_REPORTED: Duration = Duration::from_secs(3600);

/// A node's own word.
struct Report {
    images: HashSet<String>,
    is_complete: bool,
}

/// By node and image, when a container was last seen to have it.
type Sightings = HashMap<String, HashMap<String, Instant>>;

struct Template {
    node: String,
    namespace: String,
    images: BTreeSet<String>,
}

struct Extender {
    reports: Mirror<Report>,
    templates: Mirror<Template>,
    sightings: Rc<RefCell<Sightings>>,
}

fn images<'a>(containers: impl IntoIterator<Item = &'a Value>) -> BTreeSet<String> {
    containers.into_iter().map(|it| Reference::parse(it["image"].text()).key()).collect()
}

fn images_of(pod: &Value) -> BTreeSet<String> {
    images(["initContainers", "containers"].iter().flat_map(|it| pod["spec"][it].items()))
}

fn report(node: &Value) -> Report {
    let listed = node["status"]["images"].items();
    let names = listed.iter().flat_map(|image| image["names"].items());
    Report {
        images: names.flat_map(|name| Reference::parse(name.text()).aliases()).collect(),
        is_complete: listed.len() < MOST_REPORTED,
    }
}

fn note_images(pod: &Value, sightings: &mut Sightings) {
    let Some(node) = pod["spec"]["nodeName"].as_str() else { return };
    let seen = sightings.entry(node.into()).or_default();
    seen.retain(|_, when| when.elapsed() < IF_NEVER_REPORTED);
    for (list, statuses) in
        [("initContainers", "initContainerStatuses"), ("containers", "containerStatuses")]
    {
        let has_started = |container: &&Value| {
            let mut statuses = pod["status"][statuses].items().iter();
            statuses.any(|it| it["name"] == container["name"] && !it["imageID"].text().is_empty())
        };
        let started = images(pod["spec"][list].items().iter().filter(has_started));
        seen.extend(started.into_iter().map(|image| (image, Instant::now())));
    }
}

fn template(pod: &Value) -> Option<Template> {
    let is_one = pod.label(TEMPLATE).is_some() && pod.is_ready() && !pod.is_being_deleted();
    is_one.then(|| Template {
        node: pod["spec"]["nodeName"].text().into(),
        namespace: pod.namespace().into(),
        images: images_of(pod),
    })
}

impl Extender {
    fn count_on(&self, node: &str, images: &BTreeSet<String>) -> usize {
        let (reports, sightings) = (self.reports.now(), self.sightings.borrow());
        let Some(report) = reports.get(node) else { return 0 };
        let memory = if report.is_complete { UNTIL_REPORTED } else { IF_NEVER_REPORTED };
        let was_seen = |image: &String| {
            sightings.get(node).and_then(|it| it.get(image)).is_some_and(|it| it.elapsed() < memory)
        };
        images.iter().filter(|it| report.images.contains(*it) || was_seen(it)).count()
    }
}

impl Handler for Extender {
    const PATH: &str = "/prioritize";

    async fn answer(&self, question: Value) -> Result<Value> {
        let cure = "the request has no NodeNames; give the extender `nodeCacheCapable: true`";
        let (pod, nodes) = (&question["Pod"], question["NodeNames"].as_array().context(cure)?);
        let (own, offloaded) = (images_of(pod), Offload::of(pod).unwrap_or_default().containers);
        let offloaded = images(&offloaded);
        let templates = self.templates.now();
        let fitting =
            templates.values().filter(|it| it.namespace == pod.namespace() && it.images == own);
        let with_template: HashSet<_> = fitting.map(|it| it.node.as_str()).collect();
        let score = |node: &str| {
            if with_template.contains(node) {
                return WITH_TEMPLATE;
            }
            let found = self.count_on(node, &own) + self.count_on(&dpu_name(node), &offloaded);
            WITH_ALL_IMAGES * found / (own.len() + offloaded.len()).max(1)
        };
        Ok(nodes.iter().map(|it| json!({ "Host": it, "Score": score(it.text()) })).collect())
    }
}

pub async fn run(api: Api, address: SocketAddr) -> Result<()> {
    let sightings = Rc::new(RefCell::default());
    let seen = sightings.clone();
    let digest = move |pod| {
        note_images(&pod, &mut seen.borrow_mut());
        template(&pod)
    };
    let extender = Extender {
        reports: Mirror::start(&api, "nodes?", Rc::default(), |node| Some(report(&node))).await,
        templates: Mirror::start(&api, "pods?", Rc::default(), digest).await,
        sightings,
    };
    server::serve(address, None, extender).await
}
