//! Asks a registry which architectures an image is built for.
//!
//! A pod's author chooses the registry, so each answer has a size limit. The crate `oci-client`
//! (0.18) reads a manifest of any size into memory, and would add 57 crates to this one's 203.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use http_body_util::Empty;
use hyper::body::{Bytes, Incoming};
use hyper::header::{ACCEPT, AUTHORIZATION, LOCATION, USER_AGENT, WWW_AUTHENTICATE};
use hyper::http::request::Builder;
use hyper::{Request, Response, StatusCode, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use serde_json::Value;

use crate::image::Reference;
use crate::json::{self, Json};

const FORMATS: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const MAX_DOCUMENT: usize = 4 << 20;
const MAX_REDIRECTS: usize = 4;
/// Spares a registry one question for each replica. Only for so long, as a tag can move.
const MEMORY: Duration = Duration::from_secs(30);

pub type Architectures = BTreeSet<String>;

/// `[NAME=]URL`: where to ask about the images of the registry `NAME`, or about those with none.
#[derive(Clone)]
pub struct Endpoint {
    name: Option<String>,
    url: String,
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (name, url) = text.split_once('=').map_or((None, text), |it| (Some(it.0), it.1));
        let parsed = url.parse::<Uri>().unwrap_or_default();
        if !matches!(parsed.scheme_str(), Some("http" | "https")) {
            return Err("write NAME=URL or URL, where URL starts with https:// or http://");
        }
        Ok(Self { name: name.map(Into::into), url: url.trim_end_matches('/').into() })
    }
}

pub struct Registries {
    client: Client<HttpsConnector<HttpConnector>, Empty<Bytes>>,
    endpoints: Vec<Endpoint>,
    known: RefCell<HashMap<String, (Instant, Architectures)>>,
}

/// The URL that gives an anonymous token, from a `WWW-Authenticate` header.
fn token_url(challenge: &str) -> Option<String> {
    let parameter = |name| challenge.split_once(&format!("{name}=\""))?.1.split('"').next();
    let realm = parameter("realm").filter(|_| challenge.starts_with("Bearer "))?;
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.extend_pairs(["service", "scope"].iter().filter_map(|it| Some((it, parameter(it)?))));
    Some(format!("{realm}{}{}", if realm.contains('?') { '&' } else { '?' }, query.finish()))
}

impl Registries {
    pub fn new(endpoints: Vec<Endpoint>, authorities: &Path) -> Result<Self> {
        let found = CertificateDer::pem_file_iter(authorities)
            .with_context(|| format!("cannot read certificates from {}", authorities.display()))?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(found.flatten());
        let tls = ClientConfig::builder_with_provider(crate::cryptography())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let connector =
            HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1();
        let client = Client::builder(TokioExecutor::new())
            .pool_max_idle_per_host(0)
            .build(connector.build());
        Ok(Self { client, endpoints, known: RefCell::default() })
    }

    async fn send(&self, request: Builder) -> Result<Response<Incoming>> {
        let request = request.header(USER_AGENT, "offpath-k8s").body(Empty::new())?;
        let unreachable =
            format!("cannot reach {}", request.uri().authority().context("a URL has no host")?);
        self.client.request(request).await.context(unreachable)
    }

    pub async fn architectures(&self, image: &str) -> Result<Architectures> {
        self.known.borrow_mut().retain(|_, (when, _)| when.elapsed() < MEMORY);
        if let Some((_, known)) = self.known.borrow().get(image) {
            return Ok(known.clone());
        }
        let found = self.ask(image).await?;
        self.known.borrow_mut().insert(image.into(), (Instant::now(), found.clone()));
        Ok(found)
    }

    async fn ask(&self, image: &str) -> Result<Architectures> {
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "._-/:@[]".contains(it);
        ensure!(image.chars().all(is_plain) && !image.contains(".."), "that is no image's name");
        let Reference { registry, repository, version } = Reference::parse(image);
        let origin = match self.endpoints.iter().find(|it| it.name.as_deref() == registry) {
            Some(endpoint) => endpoint.url.clone(),
            None => format!("https://{}", registry.context("its name has no registry")?),
        };
        let mut token = None;
        let mut fetch = async |path: String| {
            self.fetch(&origin, &format!("/v2/{repository}/{path}"), &mut token).await
        };
        let manifest = fetch(format!("manifests/{version}")).await?;
        let platforms = match manifest["config"]["digest"].as_str() {
            Some(digest) => vec![fetch(format!("blobs/{digest}")).await?],
            None => manifest["manifests"].items().iter().map(|it| it["platform"].clone()).collect(),
        };
        ensure!(platforms.iter().any(|it| it["os"].is_string()), "its manifest names no platform");
        let linux = platforms.iter().filter(|it| it["os"] == "linux");
        Ok(linux.map(|it| it["architecture"].text().into()).collect())
    }

    async fn fetch(&self, origin: &str, path: &str, token: &mut Option<String>) -> Result<Value> {
        let mut url = format!("{origin}{path}");
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::get(&url).header(ACCEPT, FORMATS);
            // Blobs are often elsewhere, in a store that must not see the token.
            if let Some(token) = token.as_ref().filter(|_| url.starts_with(&format!("{origin}/"))) {
                request = request.header(AUTHORIZATION, format!("Bearer {token}"));
            }
            let (head, body) = self.send(request).await?.into_parts();
            let header = |name| head.headers.get(name).and_then(|it| it.to_str().ok());
            match (head.status, header(LOCATION), header(WWW_AUTHENTICATE).and_then(token_url)) {
                (StatusCode::OK, ..) => return json::read(body, MAX_DOCUMENT).await,
                (StatusCode::UNAUTHORIZED, _, Some(issuer)) if token.is_none() => {
                    let answer = self.send(Request::get(issuer)).await?;
                    let said = json::read(answer.into_body(), MAX_DOCUMENT).await?;
                    *token = Some(said.get("token").unwrap_or(&said["access_token"]).text().into());
                }
                (status, Some(next), _) if status.is_redirection() => {
                    url = format!("{}{next}", if next.starts_with('/') { origin } else { "" });
                }
                (status, ..) => bail!("its registry answers {status}"),
            }
        }
        bail!("its registry redirects more than {MAX_REDIRECTS} times")
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    /// Answers each request's head with a status line and headers, and a body.
    fn serve(answer: impl Fn(&str, &str) -> (String, &'static str) + Send + 'static) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let origin = format!("http://{}", listener.local_addr().unwrap());
        let own = origin.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let request = Vec::from_iter(lines.take_while(|it| !it.is_empty())).join("\n");
                let (head, body) = answer(&own, &request);
                let length = body.len();
                write!(stream, "HTTP/1.1 {head}\r\ncontent-length: {length}\r\n\r\n{body}")
                    .unwrap();
            }
        });
        origin
    }

    #[test]
    fn an_anonymous_token_goes_to_the_registry_and_not_to_its_store() {
        let store = serve(|_, request| match request.contains("authorization") {
            true => ("400 Bad".into(), ""),
            false => ("200 OK".into(), r#"{"os": "linux", "architecture": "amd64"}"#),
        });
        let registry = serve(move |own, request| {
            if request.starts_with("GET /token?service=s&scope=a%3Ab%2Cc ") {
                ("200 OK".into(), r#"{"token": "t"}"#)
            } else if !request.contains("authorization: Bearer t") {
                let challenge = format!(r#"Bearer realm="{own}/token",service="s",scope="a:b,c""#);
                (format!("401 No\r\nwww-authenticate: {challenge}"), "")
            } else if request.starts_with("GET /v2/library/proxy/manifests/1 ") {
                ("200 OK".into(), r#"{"config": {"digest": "sha256:ab"}}"#)
            } else if request.starts_with("GET /v2/library/proxy/blobs/sha256:ab ") {
                (format!("307 Moved\r\nlocation: {store}/ab"), "")
            } else {
                ("404 Not Found".into(), "")
            }
        });
        let registries = Registries::new(vec![registry.parse().unwrap()], "/dev/null".as_ref());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        tokio::task::LocalSet::new().block_on(&runtime, async {
            let registries = registries.unwrap();
            assert_eq!(registries.architectures("proxy:1").await.unwrap(), ["amd64".into()].into());
            let missing = registries.architectures("proxy:2").await.unwrap_err();
            assert_eq!(missing.to_string(), "its registry answers 404 Not Found");
        });
    }
}
