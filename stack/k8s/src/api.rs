//! The API server, as a pod's service account reaches it.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;
use std::{env, fmt, fs};

use anyhow::{Context, Result};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE};
use hyper::{Method, Request, StatusCode};
use serde_json::Value;
use tokio::time::timeout;

use crate::client::{Client, read_json};
use crate::object::Object;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_ANSWER: usize = 256 << 20;

#[derive(Clone)]
pub struct Api {
    client: Client,
    url: String,
}

/// The server's answer to a request that it did not carry out.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    message: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

impl Api {
    pub fn of_this_pod() -> Result<Self> {
        let variable = |name| {
            let cure = "this runs in a pod, which `kubectl apply -f kubernetes/` starts";
            env::var(name).ok().with_context(|| format!("{name} is not set; {cure}"))
        };
        let host = variable("KUBERNETES_SERVICE_HOST")?;
        let port = variable("KUBERNETES_SERVICE_PORT")?.parse()?;
        let url = match host.parse::<IpAddr>() {
            Ok(ip) => format!("https://{}", SocketAddr::new(ip, port)),
            Err(_) => format!("https://{host}:{port}"),
        };
        Ok(Self { client: Client::new(&Path::new(ACCOUNT).join("ca.crt"))?, url })
    }

    /// The namespace that this pod is in.
    pub fn namespace() -> Result<String> {
        Ok(fs::read_to_string(Path::new(ACCOUNT).join("namespace"))?.trim().into())
    }

    /// The answer's body, still to be read. A `PATCH` is a strategic merge.
    pub async fn open(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Incoming> {
        // The kubelet replaces it before it expires.
        let token = fs::read_to_string(Path::new(ACCOUNT).join("token")).context("no token")?;
        let format = match method {
            Method::PATCH => "application/strategic-merge-patch+json",
            _ => "application/json",
        };
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url))
            .header(AUTHORIZATION, format!("Bearer {}", token.trim()))
            .header(CONTENT_TYPE, format)
            .body(body.map(Value::to_string).unwrap_or_default().into())?;
        let answer = async {
            let (head, body) = self.client.send(request).await?.into_parts();
            if head.status.is_success() {
                return Ok(body);
            }
            let said = read_json(body, MAX_ANSWER).await.unwrap_or_default();
            let message = said["message"].as_str().map_or(head.status.to_string(), Into::into);
            Err(Refusal { status: head.status, message }.into())
        };
        timeout(PATIENCE, answer).await.context("the API server is silent")?
    }

    pub async fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        let answer = read_json(self.open(method, path, body).await?, MAX_ANSWER);
        timeout(PATIENCE, answer).await.context("the API server is silent")?
    }
}

/// The path of the pods in `pod`'s namespace.
pub fn pods_beside(pod: &Value) -> String {
    format!("/api/v1/namespaces/{}/pods", pod.namespace())
}
