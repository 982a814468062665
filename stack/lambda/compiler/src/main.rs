//! `offpath lambda build`.

use std::fmt::Write as _;
use std::io::{self, Write as _};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, process};

use clap::Parser;
use offpath_lambda_compiler::{Built, Error, Pass, Source, build};

/// Compile lambdas in C to one Match+Lambda program, which runs on any architecture.
#[derive(Parser)]
#[command(version, bin_name = "offpath lambda build")]
struct Options {
    /// Each has one or more lambdas
    #[arg(required = true, value_name = "FILE.c")]
    files: Vec<PathBuf>,
    /// The program [default: the first file's name with .wasm, in the current folder]
    #[arg(short, long, value_name = "FILE.wasm")]
    output: Option<PathBuf>,
    /// Define a macro in every file
    #[arg(short = 'D', long = "define", value_name = "NAME[=VALUE]")]
    defines: Vec<String>,
    /// Leave a pass out
    #[arg(long, value_name = "PASS", value_delimiter = ',', ignore_case = true)]
    skip: Vec<Pass>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "offpath: {error}");
            ExitCode::from(if error.is_input() { 2 } else { 1 })
        }
    }
}

fn run(options: &Options) -> Result<(), Error> {
    let source = |path: &PathBuf| Source { path: path.clone(), defines: options.defines.clone() };
    let sources = Vec::from_iter(options.files.iter().map(source));
    let passes = Vec::from_iter(Pass::ALL.into_iter().filter(|pass| !options.skip.contains(pass)));
    let built = build(&sources, &passes)?;
    let _ = io::stderr().write_all(built.warnings.as_bytes());

    let named_after_first =
        || Path::new(options.files[0].file_name().unwrap_or_default()).with_extension("wasm");
    let output = options.output.clone().unwrap_or_else(named_after_first);
    let cannot_write = |cause| Error::Input(format!("cannot write {}: {cause}", output.display()));
    let real = fs::canonicalize(&output).ok();
    if real.is_some() && options.files.iter().any(|file| fs::canonicalize(file).ok() == real) {
        return Err(cannot_write("it is a source; choose another name with -o".into()));
    }
    replace(real.as_ref().unwrap_or(&output), &built.wasm)
        .map_err(|it| cannot_write(it.to_string()))?;

    let report = if options.json {
        serde_json::to_string_pretty(&built).expect("it has only strings and numbers") + "\n"
    } else {
        describe(&built, &output)
    };
    match io::stdout().write_all(report.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::Failed(format!("cannot print the report: {error}")))
        }
        _ => Ok(()),
    }
}

/// In one step, so that a runtime that swaps meanwhile never reads half a program.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return fs::write(path, bytes);
    }
    let draft = path.with_file_name(format!(".offpath-lambda-build.{}", process::id()));
    fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, path)).inspect_err(|_| {
        let _ = fs::remove_file(&draft);
    })
}

fn describe(built: &Built, output: &Path) -> String {
    let mut text = format!("wrote {}\n\n", output.display());
    let lambdas = built.lambdas.iter().map(|lambda| {
        let headers = lambda.headers.iter().map(|header| header.name().into());
        let globals = built.globals.iter().filter(|global| global.lambda == lambda.name);
        let globals = globals.map(|global| format!("{} ({})", global.name, global.place.name()));
        let idempotent = if lambda.idempotent { "yes" } else { "no" };
        [lambda.name.clone(), idempotent.into(), list(headers), list(globals)]
    });
    table(&mut text, ["lambda", "idempotent", "headers", "globals"], lambdas);
    text.push('\n');
    let steps = built.steps.iter().map(|step| {
        let [instructions, functions, bytes] =
            [step.instructions, step.functions, step.bytes].map(|it| it.to_string());
        [step.name.into(), instructions, functions, bytes]
    });
    table(&mut text, ["step", "instructions", "functions", "bytes"], steps);
    text
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.reduce(|list, item| list + ", " + &item).unwrap_or_else(|| "-".into())
}

fn table(text: &mut String, header: [&str; 4], rows: impl Iterator<Item = [String; 4]>) {
    let rows = Vec::from_iter([header.map(String::from)].into_iter().chain(rows));
    let [a, b, c] =
        [0, 1, 2].map(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    for [first, second, third, last] in rows {
        let _ = writeln!(text, "{first:a$}  {second:b$}  {third:c$}  {last}");
    }
}
