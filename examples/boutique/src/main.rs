//! Any of the ten services, as the Offpath function of the same name.
#![forbid(unsafe_code)]

use anyhow::Context;
use offpath_boutique::frontend::{self, Visit};
use offpath_boutique::services::Backends;
use offpath_boutique::{Mesh, Service};
use offpath_function::{Buffer, Error, Function, Request, Result, Target, http};

struct Offpath {
    function: Function,
    /// By service.
    targets: Vec<Target>,
}

impl Mesh for Offpath {
    type Payload = Buffer;

    fn alloc(&self) -> Result<Buffer> {
        self.function.alloc()
    }

    fn call(&self, service: Service, request: Buffer) -> impl Future<Output = Result<Buffer>> {
        self.function.call(self.targets[service as usize], request)
    }
}

async fn serve_page(mesh: &Offpath, request: Request) -> Result<Buffer> {
    let request = http::Request::parse(&request.payload).ok_or(Error::Failed)?;
    let cookies = request.headers.get("cookie").unwrap_or_default();
    let visit = Visit { method: request.method, path: request.path(), cookies, body: request.body };
    frontend::handle(mesh, visit).await?.finish(http::respond)
}

fn main() -> anyhow::Result<()> {
    let function = Function::attach()?;
    let service =
        Service::named(function.name()).context("the shop has no service of this name")?;
    let resolve = |(_, name)| function.resolve(name).with_context(|| format!("function {name}"));
    let targets = Service::ALL.into_iter().map(resolve).collect::<Result<_, _>>()?;
    let (mesh, backends) = (Offpath { function: function.clone(), targets }, Backends::default());
    let stopped = match service {
        Service::Frontend => function.serve(async |request| serve_page(&mesh, request).await),
        _ => function.serve(async |it: Request| backends.handle(service, &mesh, it.payload).await),
    };
    Err(stopped.into())
}
