//! Runs compiled lambdas on wasmtime, each in a memory of its own and under a cycle limit.
//!
//! ```
//! use offpath_lambda_abi::{Limits, Loader, Request, Verdict};
//! use offpath_lambda_sandbox::Sandbox;
//!
//! let wasm = offpath_lambda_compiler::load("../../../examples/lambda/grey.c".as_ref(), &[])?;
//! let mut grey = Sandbox::new()?.load(&wasm)?.instantiate("to_grey", Limits::default())?;
//! let Verdict::Reply(reply) = grey.run(&Request::new(&[255; 8])).verdict? else { panic!() };
//! assert_eq!(reply.body, [255, 255]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A program need not come from our compiler, so nothing that it says or does is trusted.

mod footprint;
mod instance;

use offpath_lambda_abi::{Lambda, LambdaInfo, Limits, LoadError, Loader, Metadata, Program};
use wasmtime::{Config, Engine, Module, WasmBacktraceDetails};

use crate::instance::Instance;

/// What a lambda's calls may take of the stack of the thread that runs it.
const NATIVE_STACK: usize = 256 << 10;
/// The address space that a memory starts with, which is enough for a small lambda. By default
/// wasmtime reserves 4 GiB and needs no bounds checks, but then each lambda has page tables of its
/// own, and walking them costs more than the checks once hundreds of lambdas take turns.
const FIRST_RESERVATION: u64 = 128 << 10;
/// What a memory gets when it outgrows that. Moving costs no cycles, so it must not happen often.
const LATER_RESERVATION: u64 = 1 << 30;
/// Lets accesses at small offsets from one pointer share a check.
const GUARD: u64 = 4 << 10;

/// One serves a whole process.
pub struct Sandbox {
    engine: Engine,
}

impl Sandbox {
    pub fn new() -> Result<Self, LoadError> {
        let mut config = Config::new();
        config.consume_fuel(true).max_wasm_stack(NATIVE_STACK);
        config.wasm_multi_memory(false).wasm_memory64(false).wasm_relaxed_simd(false);
        config
            .memory_reservation(FIRST_RESERVATION)
            .memory_reservation_for_growth(LATER_RESERVATION);
        config.memory_guard_size(GUARD).guard_before_linear_memory(false);
        // A fault is reported by its kind alone, and all of this would slow faults and loading.
        config
            .wasm_backtrace_max_frames(None)
            .wasm_backtrace_details(WasmBacktraceDetails::Disable);
        config.native_unwind_info(false).generate_address_map(false).debug_symbols(false);
        // Otherwise each program with an active data segment would hold a file descriptor.
        config.memory_init_cow(false);
        let engine =
            Engine::new(&config).map_err(|error| LoadError::Start(format!("{error:#}")))?;
        Ok(Self { engine })
    }
}

impl Loader for Sandbox {
    fn load(&self, wasm: &[u8]) -> Result<Box<dyn Program>, LoadError> {
        let Metadata { lambdas, .. } = Metadata::read(wasm)?;
        let module = Module::from_binary(&self.engine, wasm)
            .map_err(|error| LoadError::Invalid(format!("{error:#}")))?;
        if let Some(import) = module.imports().next() {
            let name = import.name();
            return Err(LoadError::Invalid(format!(
                "it imports {name:?}, and lambdas get nothing"
            )));
        }
        Ok(Box::new(Compiled { module, lambdas }))
    }
}

struct Compiled {
    module: Module,
    lambdas: Vec<LambdaInfo>,
}

impl Program for Compiled {
    fn lambdas(&self) -> &[LambdaInfo] {
        &self.lambdas
    }

    fn instantiate(&self, name: &str, limits: Limits) -> Result<Box<dyn Lambda>, LoadError> {
        let Some(index) = self.lambdas.iter().position(|lambda| lambda.name == name) else {
            let known = Vec::from_iter(self.lambdas.iter().map(|it| it.name.as_str())).join(", ");
            return Err(LoadError::NoSuchLambda { name: name.into(), known });
        };
        Ok(Box::new(Instance::new(&self.module, index as u32, &self.lambdas[index], limits)?))
    }
}
