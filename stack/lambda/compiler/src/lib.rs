//! From C to a Match+Lambda program in WebAssembly.
//!
//! ```
//! use offpath_lambda_compiler::{Pass, Source, build};
//!
//! let sources = ["kv_get.c", "kv_set.c"].map(|it| Source::new(format!("../../../examples/lambda/{it}")));
//! let built = build(&sources, &Pass::ALL)?;
//! assert_eq!(built.lambdas[1].name, "kv_set");
//! assert!(built.steps[3].instructions < built.steps[0].instructions);
//! # Ok::<(), offpath_lambda_compiler::Error>(())
//! ```
//!
//! clang compiles each file on its own. The passes work across lambdas and need to know which
//! numbers are addresses, so this crate is the linker: it reads clang's object files, transforms
//! them, lays out one memory for each lambda, and adds the match stage.
#![forbid(unsafe_code)]

mod clang;
mod emit;
mod error;
mod layout;
mod link;
mod object;
mod passes;
mod program;
mod stage;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use offpath_lambda_abi::{LambdaInfo, MAX_PROGRAM, Metadata};
use serde::Serialize;

pub use crate::error::Error;
pub use crate::layout::{Global, Place};
pub use crate::passes::Pass;

/// A C file with one or more lambdas.
#[derive(Clone, Debug)]
pub struct Source {
    pub path: PathBuf,
    /// Macros, each `NAME` or `NAME=VALUE`.
    pub defines: Vec<String>,
}

impl Source {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), defines: Vec::new() }
    }
}

#[derive(Debug, Serialize)]
pub struct Built {
    #[serde(skip)]
    pub wasm: Vec<u8>,
    /// As clang wrote them.
    #[serde(skip)]
    pub warnings: String,
    pub lambdas: Vec<LambdaInfo>,
    pub globals: Vec<Global>,
    /// The program before the passes, and after each.
    pub steps: Vec<Step>,
}

/// The size of a whole program, counted in its binary.
#[derive(Debug, Serialize)]
pub struct Step {
    pub name: &'static str,
    pub instructions: usize,
    pub functions: usize,
    pub bytes: usize,
}

/// Makes one program of all the lambdas in `sources`. Passes run in the order of [`Pass::ALL`].
pub fn build(sources: &[Source], passes: &[Pass]) -> Result<Built, Error> {
    let (mut program, warnings) = link::link(sources)?;
    let mut binary = emit::emit(&program);
    let mut steps = vec![binary.measure("naive")?];
    for pass in Pass::ALL.into_iter().filter(|pass| passes.contains(pass)) {
        pass.apply(&mut program);
        binary = emit::emit(&program);
        steps.push(binary.measure(pass.name())?);
    }
    if binary.wasm.len() > MAX_PROGRAM {
        return Err(Error::Input(format!(
            "the program would have {} bytes, and the limit is 16 MiB; give it less initialised data",
            binary.wasm.len()
        )));
    }
    let emit::Binary { wasm, lambdas, globals } = binary;
    Ok(Built { wasm, warnings, lambdas, globals, steps })
}

/// The program in a `.c` file, compiled with every pass, or in a file that was built before.
pub fn load(path: &Path, defines: &[String]) -> Result<Vec<u8>, Error> {
    if is_c(path) {
        let source = Source { path: path.into(), defines: defines.into() };
        return Ok(build(&[source], &Pass::ALL)?.wasm);
    }
    let wasm = read(path)?;
    Metadata::read(&wasm).map_err(|error| Error::in_file(path, error))?;
    Ok(wasm)
}

fn is_c(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("c"))
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let unreadable = |error| Error::in_file(path, format_args!("cannot be read: {error}"));
    // Opening a FIFO would wait for its writer.
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        return Err(Error::in_file(path, "is not a regular file"));
    }
    let mut bytes = Vec::new();
    let file = File::open(path).map_err(unreadable)?;
    file.take(MAX_PROGRAM as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() > MAX_PROGRAM {
        return Err(Error::in_file(path, "is over the limit of 16 MiB"));
    }
    Ok(bytes)
}
