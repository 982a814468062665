//! An HTTP and HTTPS client, with a connection for each request.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{HOST, HeaderValue, USER_AGENT};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

pub type Body = Full<Bytes>;

#[derive(Clone)]
pub struct Client(TlsConnector);

/// The same as the gateway's.
pub fn cryptography() -> Arc<CryptoProvider> {
    #[allow(deprecated)]
    Arc::new(rustls::crypto::ring::default_provider())
}

impl Client {
    /// One that trusts the certificates in the PEM file `authorities`.
    pub fn new(authorities: &Path) -> Result<Self> {
        let found = CertificateDer::pem_file_iter(authorities)
            .with_context(|| format!("cannot read certificates from {}", authorities.display()))?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(found.flatten());
        let config = ClientConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self(Arc::new(config).into()))
    }

    /// `request` has a whole URL.
    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<Incoming>> {
        let url = request.uri().clone();
        let (is_secure, authority) = match (url.scheme_str(), url.authority()) {
            (Some("https"), Some(authority)) => (true, authority),
            (Some("http"), Some(authority)) => (false, authority),
            _ => bail!("`{url}` does not start with https:// or http://"),
        };
        *request.uri_mut() = url.path_and_query().map_or("/", |it| it.as_str()).parse()?;
        request.headers_mut().insert(HOST, authority.as_str().parse()?);
        request.headers_mut().insert(USER_AGENT, HeaderValue::from_static("offpath-k8s"));

        let host = authority.host().trim_matches(['[', ']']);
        let port = authority.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
        let unreachable = || format!("cannot reach {authority}");
        let stream = TcpStream::connect((host, port)).await.with_context(unreachable)?;
        stream.set_nodelay(true)?;
        if !is_secure {
            return exchange(stream, request).await;
        }
        let stream = self.0.connect(ServerName::try_from(host.to_owned())?, stream).await;
        exchange(stream.with_context(unreachable)?, request).await
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    request: Request<Body>,
) -> Result<Response<Incoming>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::task::spawn_local(connection);
    Ok(sender.send_request(request).await?)
}

/// A body of at most `limit` bytes.
pub async fn read_json(body: Incoming, limit: usize) -> Result<Value> {
    let bytes = Limited::new(body, limit).collect().await.map_err(|error| anyhow!(error))?;
    serde_json::from_slice(&bytes.to_bytes()).context("the body is not JSON")
}
