//! Files that our compiler did not make.

use offpath_lambda_abi::{LambdaInfo, Metadata};
use wasm_encoder::{CustomSection, EntityType, ImportSection, Module, TypeSection};

use super::*;

fn refusal(wasm: &[u8]) -> String {
    let started = SANDBOX.load(wasm).and_then(|it| it.instantiate("a", Limits::default()));
    started.err().expect("it should be refused").to_string()
}

fn labelled(mut module: Module, version: u32) -> Vec<u8> {
    let lambda =
        LambdaInfo { name: "a".into(), headers: vec![], idempotent: false, globals_end: 0 };
    let data = Metadata { version, lambdas: vec![lambda] }.to_section().into();
    module.section(&CustomSection { name: Metadata::SECTION.into(), data });
    module.finish()
}

#[test]
fn what_is_no_program_is_refused_with_the_reason() {
    let (mut types, mut imports) = (TypeSection::new(), ImportSection::new());
    types.ty().function([], []);
    imports.import("wasi", "fd_write", EntityType::Function(0));
    let mut importer = Module::new();
    importer.section(&types).section(&imports);
    for (wasm, reason) in [
        (b"\x7fELF".into(), "not WebAssembly"),
        (Module::new().finish(), "offpath lambda build"),
        (labelled(Module::new(), Metadata::VERSION + 1), "build it again"),
        (labelled(Module::new(), Metadata::VERSION), "`memory` is missing"),
        (labelled(importer, Metadata::VERSION), "imports \"fd_write\""),
    ] {
        assert!(refusal(&wasm).contains(reason), "{}", refusal(&wasm));
    }
}

#[test]
fn a_damaged_program_is_refused_or_runs_within_its_limits() {
    let wasm = build(&examples()[..1], &Pass::ALL).unwrap().wasm;
    let limits = Limits { cycles: 100_000, memory: 1 << 20 };
    let mut random = fastrand::Rng::with_seed(5);
    let mut started = 0;
    for _ in 0..300 {
        let mut wasm = wasm.clone();
        let place = random.usize(..wasm.len());
        wasm[place] ^= 1 << random.u8(..8);
        assert!(SANDBOX.load(&wasm[..place]).is_err());
        if let Ok(mut lambda) =
            SANDBOX.load(&wasm).and_then(|it| it.instantiate("web_server", limits))
        {
            started += 1;
            for payload in ["1", "served", "other"] {
                assert!(lambda.run(&Request::new(payload.as_bytes())).cycles <= limits.cycles);
            }
        }
    }
    assert!(started > 30, "only {started} started");
}
