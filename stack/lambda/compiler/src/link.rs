//! From sources to the naive program, in which each lambda has its own copy of all that it uses,
//! and a parser for every header.

use std::collections::HashMap;
use std::num::NonZero;
use std::path::Path;
use std::thread;

use offpath_lambda_abi::Header;

use crate::clang::{Clang, Output};
use crate::object::{Exports, ObjectFile};
use crate::program::{Lambda, Program, Signature, Target};
use crate::{Error, Source};

const SIGNATURE: &str = "int NAME(EXTRACTED_HEADERS_T *headers, MATCH_DATA_T *match_data)";
/// What `LAMBDA_IDEMPOTENT` defines.
const IDEMPOTENT: &str = "offpath_idempotent";
const MAX_GLOBALS: u64 = 128 << 20;

/// Also gives clang's warnings.
pub(crate) fn link(sources: &[Source]) -> Result<(Program, String), Error> {
    if sources.is_empty() {
        return Err(Error::Input("a program needs at least one C file".into()));
    }
    let texts = sources.iter().map(|source| read_c(&source.path)).collect::<Result<Vec<_>, _>>()?;
    let clang = Clang::new()?;
    let (support, outputs) = compile_all(&clang, sources)?;
    let support = ObjectFile::parse(support).map_err(|error| {
        Error::Failed(format!("cannot link what this version of clang makes: {error}"))
    })?;

    let mut program = Program::default();
    let mut homes = HashMap::new();
    for ((source, text), output) in sources.iter().zip(&texts).zip(&outputs) {
        let path = &source.path;
        let unlinkable = |error| Error::in_file(path, format_args!("cannot be linked: {error}"));
        let file = ObjectFile::parse(&output.bytes).map_err(unlinkable)?;
        let copy_into = |program: &mut Program| {
            let library = support.append_to(program, &Exports::default()).map_err(unlinkable)?;
            let own = file.append_to(program, &library).map_err(unlinkable)?;
            Ok::<_, Error>((library, own))
        };
        let mut trial = Program::default();
        let (_, own) = copy_into(&mut trial)?;
        for name in find_lambdas(&clang, source, text, &trial, own)? {
            if let Some(other) = homes.insert(name.clone(), path) {
                let other = other.display();
                let cause = format!("{other} also has a lambda named {name}; rename one");
                return Err(Error::in_file(path, cause));
            }
            let (library, own) = copy_into(&mut program)?;
            let lambda = describe(name, &program, &library, own);
            program.lambdas.push(lambda.map_err(|cause| Error::in_file(path, cause))?);
        }
    }
    Ok((program, outputs.into_iter().map(|output| output.warnings).collect()))
}

fn read_c(path: &Path) -> Result<Vec<u8>, Error> {
    let text = crate::read(path)?;
    if !crate::is_c(path) {
        return Err(Error::in_file(path, "is not a C file; its name must end in .c"));
    }
    Ok(text)
}

fn compile_all(clang: &Clang, sources: &[Source]) -> Result<(&'static [u8], Vec<Output>), Error> {
    let share = sources.len().div_ceil(thread::available_parallelism().map_or(1, NonZero::get));
    thread::scope(|scope| {
        let workers = Vec::from_iter(sources.chunks(share).map(|sources| {
            scope.spawn(move || {
                sources.iter().map(|it| clang.compile(it)).collect::<Result<Vec<_>, _>>()
            })
        }));
        let support = clang.support()?;
        let mut outputs = Vec::new();
        for worker in workers {
            outputs.extend(worker.join().expect("compiling does not panic")?);
        }
        Ok((support, outputs))
    })
}

/// To WebAssembly a pointer is a number like any other, so only the text tells a lambda from some
/// other function of two numbers.
fn find_lambdas(
    clang: &Clang,
    source: &Source,
    text: &[u8],
    program: &Program,
    exports: Exports,
) -> Result<Vec<String>, Error> {
    let signature = Signature::of_i32(2, 1);
    let fitting =
        exports.functions.into_iter().filter(|it| program.functions[it.1].signature == signature);
    let mut names = Vec::from_iter(fitting.map(|(name, _)| name));
    let text = String::from_utf8_lossy(text);
    if !names.iter().all(|name| takes_headers(name, &text)) {
        let expanded = clang.preprocess(source)?.bytes;
        let expanded = String::from_utf8_lossy(&expanded);
        names.retain(|name| takes_headers(name, &expanded));
    }
    if names.is_empty() {
        let cause = format!("it has no lambda; define one, not static, as `{SIGNATURE}`");
        return Err(Error::in_file(&source.path, cause));
    }
    Ok(names)
}

fn takes_headers(name: &str, text: &str) -> bool {
    let is_word = |it: char| it.is_alphanumeric() || it == '_';
    text.match_indices(name).filter(|(at, _)| !text[..*at].ends_with(is_word)).any(|(at, _)| {
        let Some(parameters) = text[at + name.len()..].trim_start().strip_prefix('(') else {
            return false;
        };
        let first = parameters.split([',', ';']).next().unwrap_or_default();
        first
            .split(|it| !is_word(it))
            .any(|it| matches!(it, "EXTRACTED_HEADERS_T" | "extracted_headers"))
    })
}

fn describe(
    name: String,
    program: &Program,
    library: &Exports,
    own: Exports,
) -> Result<Lambda, String> {
    let function = |exports: &Exports, name: &str| match exports.symbols[name].target {
        Target::Function(id) => id,
        _ => unreachable!("{name} is a function"),
    };
    let entry = function(&own, &name);
    let reach = program.reach(own.constructors.iter().copied().chain([entry]));
    if !reach.undefined.is_empty() {
        return Err(format!(
            "{name} uses what nothing defines: {}; a lambda's only library is offpath_lambda.h",
            Vec::from_iter(reach.undefined).join(", ")
        ));
    }
    let sizes = reach.objects.iter().map(|id| &program.objects[*id]).map(|it| it.size + it.align);
    if sizes.map(u64::from).sum::<u64>() > MAX_GLOBALS {
        return Err(format!("the globals of {name}, with their alignment, are over 128 MiB"));
    }
    let state = |header: Header| function(library, &format!("offpath_parse_{}", header.name()));
    // clang's own names, such as those of strings, begin with a dot.
    let globals = reach.objects.iter().map(|id| (program.objects[*id].name.clone(), *id));
    Ok(Lambda {
        globals: globals.filter(|(name, _)| !name.starts_with('.')).collect(),
        name,
        entry,
        parser: Header::ALL.map(|header| (header, state(header))).into(),
        headers: Vec::from_iter(reach.headers),
        idempotent: own.symbols.contains_key(IDEMPOTENT),
        constructors: own.constructors,
    })
}
