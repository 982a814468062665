//! A server that answers JSON with JSON, at one path.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::json;

/// A review holds a pod twice, and the API server takes objects of up to 3 MiB.
const MAX_BODY: usize = 8 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// Longer than Go's clients keep an idle connection, so that they are the ones to close it.
const IDLE: Duration = Duration::from_secs(120);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub trait Handler: 'static {
    const PATH: &str;

    /// An error is the caller's fault.
    async fn answer(&self, question: Value) -> Result<Value>;
}

pub async fn serve<H: Handler>(
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    handler: H,
) -> Result<()> {
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!("serving {} on {}", H::PATH, listener.local_addr()?);
    let handler = Rc::new(handler);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let (tls, handler) = (tls.clone(), handler.clone());
        tokio::task::spawn_local(async move {
            let Some(tls) = tls else { return converse(stream, &*handler).await };
            if let Ok(Ok(stream)) = timeout(TIME_LIMIT, tls.accept(stream)).await {
                converse(stream, &*handler).await;
            }
        });
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, handler: &impl Handler) {
    let service = service_fn(|request| async move {
        let (status, body) = route(request, handler).await;
        let mut response = Response::new(Full::<Bytes>::from(body.to_string()));
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Ok::<_, Infallible>(response)
    });
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(IDLE);
    let _ = server.serve_connection(TokioIo::new(stream), service).await;
}

async fn route<H: Handler>(request: Request<Incoming>, handler: &H) -> (StatusCode, Value) {
    match (request.method(), request.uri().path()) {
        (&Method::GET, "/ready") => return (StatusCode::OK, json!({})),
        (&Method::POST, path) if path == H::PATH => {}
        _ => return (StatusCode::NOT_FOUND, json!({ "error": format!("POST to {}", H::PATH) })),
    }
    let answer = async {
        let question = timeout(TIME_LIMIT, json::read(request.into_body(), MAX_BODY)).await??;
        handler.answer(question).await
    };
    match answer.await {
        Ok(answer) => (StatusCode::OK, answer),
        Err(error) => (StatusCode::BAD_REQUEST, json!({ "error": format!("{error:#}") })),
    }
}
