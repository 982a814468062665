//! Any of the ten services as a plain HTTP server: the baseline of today's microservices.
//!
//! Takes the service's name, then `NAME=HOST:PORT` for all ten. Like a function it is one thread
//! with many requests in flight, and it keeps its connections to the other services open.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{COOKIE, HOST, HeaderValue};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use offpath_boutique::frontend::{self, Visit};
use offpath_boutique::services::Backends;
use offpath_boutique::{Mesh, Service};
use offpath_function::Error;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{LocalSet, spawn_local};

const MAX_BODY: usize = 32 << 10;

type Body = Full<Bytes>;

struct Peer {
    address: SocketAddr,
    idle: RefCell<Vec<SendRequest<Body>>>,
}

impl Peer {
    async fn connection(&self) -> Result<SendRequest<Body>> {
        let idle = self.idle.borrow_mut().pop();
        if let Some(mut idle) = idle
            && idle.ready().await.is_ok()
        {
            return Ok(idle);
        }
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = handshake(TokioIo::new(stream)).await?;
        spawn_local(connection);
        Ok(sender)
    }

    async fn post(&self, payload: Vec<u8>) -> Result<Vec<u8>> {
        let mut connection = self.connection().await?;
        let request = Request::post("/").header(HOST, HeaderValue::from_static("boutique"));
        let response = connection.send_request(request.body(payload.into())?).await?;
        anyhow::ensure!(response.status().is_success());
        let reply = response.collect().await?.to_bytes().into();
        self.idle.borrow_mut().push(connection);
        Ok(reply)
    }
}

struct Server {
    service: Service,
    /// By service.
    peers: Vec<Peer>,
    backends: Backends,
}

impl Mesh for Server {
    type Payload = Vec<u8>;

    fn alloc(&self) -> Result<Vec<u8>, Error> {
        Ok(Vec::with_capacity(1024))
    }

    async fn call(&self, service: Service, request: Vec<u8>) -> Result<Vec<u8>, Error> {
        self.peers[service as usize].post(request).await.map_err(|_| Error::Lost)
    }
}

impl Server {
    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let body = Limited::new(body, MAX_BODY).collect().await;
        let body = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
        if self.service != Service::Frontend {
            return Ok(Response::new(
                self.backends.handle(self.service, self, body.into()).await?.into(),
            ));
        }
        let cookies = head.headers.get(COOKIE).and_then(|it| it.to_str().ok()).unwrap_or_default();
        let visit =
            Visit { method: head.method.as_str(), path: head.uri.path(), cookies, body: &body };
        frontend::handle(self, visit).await?.finish(|body, status, headers| {
            let response = Response::builder().status(status);
            let response =
                headers.iter().fold(response, |it, (name, value)| it.header(*name, *value));
            Ok(response.body(body.into())?)
        })
    }

    async fn run(&'static self) -> Result<()> {
        let listener = TcpListener::bind(self.peers[self.service as usize].address).await?;
        loop {
            let (stream, _) = listener.accept().await?;
            stream.set_nodelay(true)?;
            let http = hyper::server::conn::http1::Builder::new();
            spawn_local(
                http.serve_connection(TokioIo::new(stream), service_fn(|it| self.answer(it))),
            );
        }
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let service = arguments.first().and_then(|name| Service::named(name));
    let service = service.context("usage: offpath-boutique-http SERVICE NAME=HOST:PORT...")?;
    let peer = |(_, name): (Service, &str)| {
        let address = arguments.iter().find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        let address = address.with_context(|| format!("give {name}=HOST:PORT"))?.parse()?;
        Ok(Peer { address, idle: RefCell::default() })
    };
    let peers = Service::ALL.into_iter().map(peer).collect::<Result<_>>()?;
    let server = Box::leak(Box::new(Server { service, peers, backends: Backends::default() }));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    LocalSet::new().block_on(&runtime, server.run())
}
