//! The admission webhook, which splits a pod as it is created or says why it cannot be.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1;
use kube::api::Patch;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview, Operation};
use kube::runtime::reflector::Store;
use kube::{Api, Client};
use offpath_intercept::Intercept;
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use crate::api::follow;
use crate::json::Json;
use crate::names::{DPU_CONTAINERS, INTERCEPT, RESERVED};
use crate::node::{Node, Nodes, dpu_of, working_dpu};
use crate::pod::{self, Pod, PodExt};
use crate::reconcile::fallback_cause;
use crate::registry::{Endpoint, Registries};
use crate::resources::Resources;
use crate::server::{self, Handler};
use crate::split::{Offload, keep_whole, lasting_containers, require};

/// As `kubernetes/webhook.yaml` and `controller.yaml` name them.
const SERVICE: &str = "offpath-webhook";
const CONTROLLER: &str = "offpath-controller";
const CONFIGURATION: &str = "offpath";
/// For all of a pod's images. The API server waits 15 s for the webhook.
const REGISTRY_TIME_LIMIT: Duration = Duration::from_secs(8);
/// For this long after a split pod has had to fall back, its owner's new pods are left whole. Else
/// the two could go round for ever, over something that only the scheduler or a kubelet knows.
const CAUTION: Duration = Duration::from_secs(60);
const HOSTNAME: &str = "kubernetes.io/hostname";
const PUBLISH_PERIOD: Duration = Duration::from_secs(10);
const PUBLISH_RETRY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:8443")]
    listen: SocketAddr,
    /// Where to ask about the images of the registry NAME, or about those that name none
    #[arg(long = "registry", value_name = "[NAME=]URL", value_delimiter = ',')]
    #[arg(env = "OFFPATH_REGISTRIES")]
    registries: Vec<Endpoint>,
    /// The certificates that registries are checked against
    #[arg(long, value_name = "FILE", env = "SSL_CERT_FILE")]
    #[arg(default_value = "/etc/ssl/certs/ca-certificates.crt")]
    authorities: PathBuf,
}

struct Webhook {
    nodes: Store<v1::Node>,
    pods: Store<Pod>,
    /// By owner, when and why a pod of its last fell back.
    setbacks: Rc<RefCell<HashMap<String, (Instant, String)>>>,
    registries: Registries,
    /// The one user who may create DPU halves.
    controller: String,
}

pub async fn run(client: Client, options: Options) -> Result<()> {
    let namespace = client.default_namespace();
    // The key never leaves our memory. The certificate is trusted until the next webhook's replaces
    // it.
    let identity = rcgen::generate_simple_self_signed([format!("{SERVICE}.{namespace}.svc")])?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let tls = ServerConfig::builder_with_provider(crate::cryptography())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key.into())?;
    let setbacks = Rc::new(RefCell::new(HashMap::new()));
    let noted = setbacks.clone();
    let note = move |pod: Option<&Pod>| {
        if let Some((owner, cause)) = pod.and_then(|it| it.owner().zip(fallback_cause(it))) {
            let mut noted = noted.borrow_mut();
            noted.retain(|_, (when, _): &mut (Instant, _)| when.elapsed() < CAUTION);
            noted.insert(owner.to_owned(), (Instant::now(), cause.to_owned()));
        }
    };
    let webhook = Webhook {
        setbacks,
        pods: follow(&client, pod::kind(), "", note).await?,
        registries: Registries::new(options.registries, &options.authorities)?,
        nodes: follow(&client, (), "", |_| ()).await?,
        controller: format!("system:serviceaccount:{namespace}:{CONTROLLER}"),
    };
    let (api, bundle) = (Api::all(client), ByteString(identity.cert.pem().into()));
    publish(&api, &bundle).await;
    // Whoever applies the configuration afresh removes the certificate.
    tokio::task::spawn_local(async move {
        loop {
            sleep(PUBLISH_PERIOD).await;
            publish(&api, &bundle).await;
        }
    });
    server::serve(options.listen, Some(Arc::new(tls).into()), webhook).await
}

/// Returns once the API server trusts our certificate.
async fn publish(api: &Api<MutatingWebhookConfiguration>, bundle: &ByteString) {
    let attempt = async || {
        let hooks = api.get(CONFIGURATION).await?.webhooks.unwrap_or_default();
        let hook = hooks.first().context("the configuration has no webhook")?;
        if hook.client_config.ca_bundle.as_ref() != Some(bundle) {
            let hook = json!({ "name": hook.name, "clientConfig": { "caBundle": bundle } });
            let patch = Patch::Strategic(json!({ "webhooks": [hook] }));
            api.patch(CONFIGURATION, &Default::default(), &patch).await?;
        }
        anyhow::Ok(())
    };
    while let Err(error) = attempt().await {
        tracing::warn!("cannot publish the certificate: {error:#}; trying again");
        sleep(PUBLISH_RETRY).await;
    }
}

/// hetero-netns would refuse it too, but only once the pod is on a node.
fn check_intercept(text: &str) -> Result<()> {
    text.parse::<Intercept>().map(drop).map_err(|fault| anyhow!("{INTERCEPT}: {fault}"))
}

/// Those that the pod's `nodeName` and `nodeSelector` allow.
fn hosts_for<'a>(pod: &Pod, nodes: &'a Nodes) -> Vec<&'a Node> {
    let (named, selector) = (pod.node(), &pod.spec["nodeSelector"]);
    let is_allowed = |node: &&Node| {
        let mut wanted = selector.as_object().into_iter().flatten();
        named.is_none_or(|it| it == node.name)
            && wanted.all(|(key, it)| node.labels.get(key).is_some_and(|own| it == own))
    };
    nodes.values().filter(|it| !it.is_dpu()).filter(is_allowed).collect()
}

impl Handler for Webhook {
    const PATH: &str = "/split";

    async fn answer(&self, review: Value) -> Result<Value> {
        let review = serde_json::from_value::<AdmissionReview<Pod>>(review).ok();
        let request: AdmissionRequest<Pod> =
            review.and_then(|it| it.try_into().ok()).context("that is no AdmissionReview")?;
        let (mut response, mut warnings) = (AdmissionResponse::from(&request), Vec::new());
        match self.admit(&request, &mut warnings).await {
            Ok(None) => {}
            Ok(Some(Pod { spec, metadata, .. })) => {
                let parts = [("/spec", spec), ("/metadata", json!(metadata))];
                let patch =
                    parts.map(|(path, it)| json!({ "op": "add", "path": path, "value": it }));
                response = response.with_patch(serde_json::from_value(json!(patch))?)?;
            }
            Err(error) => response = response.deny(error),
        }
        response.warnings = Some(warnings);
        Ok(json!(response.into_review()))
    }
}

impl Webhook {
    /// What the pod becomes, unless it passes as it is.
    async fn admit(
        &self,
        request: &AdmissionRequest<Pod>,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Pod>> {
        let pod = request.object.as_ref().context("the request has no pod")?;
        if request.operation != Operation::Create {
            for key in RESERVED.into_iter().chain([DPU_CONTAINERS, INTERCEPT]) {
                let is_kept = pod.annotation(key)
                    == request.old_object.as_ref().and_then(|it| it.annotation(key));
                ensure!(is_kept, "{key} is fixed when a pod is created; replace the pod");
            }
            return Ok(None);
        }
        if request.user_info.username.as_ref() == Some(&self.controller) {
            return Ok(None);
        }
        if let Some(key) = RESERVED.iter().find(|key| pod.annotation(key).is_some()) {
            bail!("only HeteroK8s may set {key}; create the pod from its original manifest");
        }
        if pod.annotation(DPU_CONTAINERS).is_none() {
            let is_idle = pod.annotation(INTERCEPT).is_none();
            ensure!(is_idle, "{INTERCEPT} is for a split pod; name its proxy in {DPU_CONTAINERS}");
            return Ok(None);
        }
        pod.annotation(INTERCEPT).map_or(Ok(()), check_intercept)?;
        let mut host = pod.clone();
        let mut offload = Offload::take_from(&mut host)?;
        self.check_images(pod, &mut offload, warnings).await?;
        if let Err(cause) = self.steer(&mut host, &mut offload) {
            warnings.push(format!("the whole pod runs on a host, because {cause}"));
            let mut whole = pod.clone();
            keep_whole(&mut whole, &cause);
            return Ok(Some(whole));
        }
        offload.leave_with(&mut host);
        Ok(Some(host))
    }

    /// Keeps `host` to the nodes whose DPUs can take `offload` now, or says why there is none.
    fn steer(&self, host: &mut Pod, offload: &mut Offload) -> Result<(), String> {
        if let Some((when, cause)) = self.setbacks.borrow().get(host.owner().unwrap_or_default())
            && when.elapsed() < CAUTION
        {
            return Err(cause.clone());
        }
        let nodes = Node::all(&self.nodes);
        let mut taken: HashMap<String, Resources> = HashMap::new();
        for pod in self.pods.state_filter(|it| !it.has_ended()) {
            let wanted = Resources::wanted_by(lasting_containers(&pod.spec));
            *taken.entry(pod.node().unwrap_or_default().into()).or_default() += wanted;
        }
        let check = |node: &Node| {
            let Node { name, is_cordoned, allocatable, .. } =
                working_dpu(&nodes, &node.name, offload)?;
            let mut wanted = Resources::wanted_by(offload.moved());
            wanted += taken.get(name.as_str()).copied().unwrap_or_default();
            match (is_cordoned, allocatable.holds(wanted)) {
                (true, _) => Err(format!("{name} is cordoned")),
                (_, false) => Err(format!("{name} is full")),
                _ => Ok(node.labels.get(HOSTNAME).cloned().unwrap_or_default()),
            }
        };
        let mut hosts = hosts_for(host, &nodes);
        // The cause that is given is then that of a host with a DPU, if there is one.
        hosts.sort_by_key(|it| dpu_of(&nodes, &it.name).is_none());
        let verdicts = Vec::from_iter(hosts.into_iter().map(check));
        let able = Vec::from_iter(verdicts.iter().flatten());
        if able.is_empty() {
            let cause = verdicts.iter().find_map(|it| it.clone().err());
            return Err(cause.unwrap_or("no host fits its nodeName and nodeSelector".into()));
        }
        offload.is_confined = able.len() < verdicts.len();
        if offload.is_confined {
            require(host, &json!({ "key": HOSTNAME, "operator": "In", "values": able }));
        }
        Ok(())
    }

    fn dpu_architectures(&self, pod: &Pod) -> Result<BTreeSet<String>> {
        let (nodes, named) = (Node::all(&self.nodes), pod.node().unwrap_or_default());
        let is_dpu = nodes.get(named).is_some_and(Node::is_dpu);
        ensure!(!is_dpu, "nodeName is the DPU `{named}`; name its host instead");
        let dpus = hosts_for(pod, &nodes).into_iter().filter_map(|it| dpu_of(&nodes, &it.name));
        Ok(dpus.map(|it| it.architecture.clone()).collect())
    }

    async fn check_images(
        &self,
        pod: &Pod,
        offload: &mut Offload,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let dpus = self.dpu_architectures(pod)?;
        let give_up = Instant::now() + REGISTRY_TIME_LIMIT;
        let list = |set: &BTreeSet<String>| Vec::from_iter(set.iter().cloned()).join(" and ");
        for container in Vec::from_iter(offload.moved().cloned()) {
            let (name, image) = (container["name"].text(), container["image"].text());
            let asked = timeout_at(give_up, self.registries.architectures(image)).await;
            match asked.unwrap_or_else(|_| Err(anyhow!("its registry is silent"))) {
                Ok(found) if !dpus.is_empty() && found.is_disjoint(&dpus) => bail!(
                    "the image {image} of container `{name}` is only for {}, but the DPU is {}; \
                     build a multi-arch image, or leave `{name}` out of {DPU_CONTAINERS}",
                    if found.is_empty() { "other systems".into() } else { list(&found) },
                    list(&dpus)
                ),
                Ok(found) => {
                    let so_far = offload.architectures.as_ref().unwrap_or(&found);
                    offload.architectures = Some(so_far & &found);
                }
                Err(error) => {
                    warnings.push(format!("cannot tell whether {image} runs on a DPU: {error}"));
                }
            }
        }
        Ok(())
    }
}
