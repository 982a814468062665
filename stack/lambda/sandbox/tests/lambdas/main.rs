//! From C to answers. These are one binary, since linking wasmtime takes longer than running them.

mod faults;
mod foreign;
mod headers;
mod passes;
mod workloads;

use std::fs;
use std::sync::LazyLock;

use offpath_lambda_abi::{Fault, Lambda, Limits, Loader, Program, Request, Verdict};
use offpath_lambda_compiler::{Built, Pass, Source, build};
use offpath_lambda_sandbox::Sandbox;

static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| Sandbox::new().unwrap());

fn examples() -> [Source; 4] {
    ["web", "kv_get", "kv_set", "grey"]
        .map(|it| Source::new(format!("../../../examples/lambda/{it}.c")))
}

/// In `text`, `LAMBDA(name)` stands for a lambda's signature.
fn compile(text: &str) -> Built {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("test.c");
    let head = "#include <offpath_lambda.h>\n\
        #define LAMBDA(name) int name(EXTRACTED_HEADERS_T *headers, MATCH_DATA_T *data)\n";
    fs::write(&path, format!("{head}{text}")).unwrap();
    build(&[Source::new(path)], &Pass::ALL).unwrap_or_else(|error| panic!("{error}"))
}

fn load(built: &Built) -> Box<dyn Program> {
    SANDBOX.load(&built.wasm).unwrap()
}

fn start(program: &dyn Program, name: &str) -> Box<dyn Lambda> {
    program.instantiate(name, Limits::default()).unwrap()
}

fn reply(lambda: &mut dyn Lambda, request: Request<'_>) -> Result<(u16, Vec<u8>), Fault> {
    match lambda.run(&request).verdict? {
        Verdict::Reply(reply) => Ok((reply.status, reply.body.into())),
        other => panic!("{other:?} is no reply"),
    }
}

fn text(lambda: &mut dyn Lambda, payload: &str) -> Result<String, Fault> {
    Ok(String::from_utf8(reply(lambda, Request::new(payload.as_bytes()))?.1).unwrap())
}
