//! Runs clang, within bounds of time and output.

use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;
use std::{fs, thread};

use tempfile::TempDir;

use crate::{Error, Source};

const HEADERS: [(&str, &str); 2] = [
    ("offpath_lambda.h", include_str!("../include/offpath_lambda.h")),
    ("string.h", include_str!("../include/string.h")),
];
const SUPPORT: &str = concat!(
    include_str!("../support/libc.c"),
    include_str!("../support/parser.c"),
    include_str!("../support/reply.c")
);
/// The features are spelt out because the default set differs from one clang to the next.
const FLAGS: &str = "--target=wasm32-unknown-unknown -mcpu=mvp -mbulk-memory -msign-ext -msimd128 \
    -mnontrapping-fptoint -std=gnu11 -O2 -nostdlibinc -fno-strict-aliasing -fno-color-diagnostics \
    -fno-crash-diagnostics -Werror=implicit-function-declaration -Werror=return-type";
/// An object file spells out even the globals that start as zeros.
const MAX_OUTPUT: u64 = 128 << 20;
const MAX_MESSAGES: u64 = 64 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(120);

pub(crate) struct Output {
    pub bytes: Vec<u8>,
    pub warnings: String,
}

pub(crate) struct Clang {
    scratch: TempDir,
}

impl Clang {
    pub fn new() -> Result<Self, Error> {
        let scratch = tempfile::tempdir().map_err(no_scratch)?;
        for (name, text) in HEADERS {
            fs::write(scratch.path().join(name), text).map_err(no_scratch)?;
        }
        Ok(Self { scratch })
    }

    /// The object file of the parser and the library, which is compiled once in a process.
    pub fn support(&self) -> Result<&'static [u8], Error> {
        static OBJECT: OnceLock<Vec<u8>> = OnceLock::new();
        if let Some(object) = OBJECT.get() {
            return Ok(object);
        }
        let source = Source::new(self.scratch.path().join("support.c"));
        fs::write(&source.path, SUPPORT).map_err(no_scratch)?;
        match self.compile(&source) {
            Ok(output) => Ok(OBJECT.get_or_init(|| output.bytes)),
            Err(Error::Input(said)) => {
                Err(Error::Failed(format!("{said}\nit takes clang 14 or later, with wasm32")))
            }
            Err(error) => Err(error),
        }
    }

    pub fn compile(&self, source: &Source) -> Result<Output, Error> {
        self.run(source, "-c")
    }

    pub fn preprocess(&self, source: &Source) -> Result<Output, Error> {
        self.run(source, "-E")
    }

    fn run(&self, source: &Source, action: &str) -> Result<Output, Error> {
        let mut messages = tempfile::tempfile().map_err(no_scratch)?;
        let mut clang = Command::new("clang");
        clang.args(FLAGS.split_whitespace()).arg("-isystem").arg(self.scratch.path());
        for define in &source.defines {
            clang.arg(define_flag(define)?);
        }
        clang.args([action, "-o", "-", "-xc"]).arg(as_operand(&source.path));
        clang.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut child =
            clang.stderr(messages.try_clone().map_err(no_scratch)?).spawn().map_err(|it| {
                Error::Failed(format!(
                    "cannot run clang: {it}; install clang, or run `offpath setup clang`"
                ))
            })?;

        let mut stdout = child.stdout.take().expect("it is piped").take(MAX_OUTPUT + 1);
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            let mut bytes = Vec::new();
            let _ = sender.send(stdout.read_to_end(&mut bytes).map(|_| bytes));
        });
        let refuse = |cause| Err(Error::in_file(&source.path, cause));
        let bytes = match receiver.recv_timeout(TIME_LIMIT) {
            Ok(Ok(bytes)) if bytes.len() as u64 <= MAX_OUTPUT => Ok(bytes),
            Ok(Ok(_)) => refuse("its code and globals are over the limit of 128 MiB"),
            Ok(Err(error)) => Err(lost(error)),
            Err(_) => refuse("clang did not finish with it in two minutes"),
        };
        if bytes.is_err() {
            let _ = child.kill();
        }
        let status = child.wait().map_err(lost)?;
        let bytes = bytes?;

        let mut said = Vec::new();
        messages
            .rewind()
            .and_then(|()| messages.take(MAX_MESSAGES).read_to_end(&mut said))
            .map_err(lost)?;
        let scratch = format!("{}/", self.scratch.path().display());
        let said = String::from_utf8_lossy(&said).replace(&scratch, "");
        let name = source.path.display();
        match status.code() {
            Some(0) => Ok(Output { bytes, warnings: said }),
            Some(_) => Err(Error::Input(format!("{name} does not compile:\n{}", said.trim_end()))),
            None => Err(Error::Failed(format!("clang ended on {name} with {status}\n{said}"))),
        }
    }
}

fn define_flag(define: &str) -> Result<String, Error> {
    let name = define.split_once('=').map_or(define, |(name, _)| name);
    let is_name = name.starts_with(|it: char| !it.is_ascii_digit())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
    if !is_name || define.contains(['\n', '\r', '\0']) {
        return Err(Error::Input(format!("cannot define {define:?}; write NAME or NAME=VALUE")));
    }
    Ok(format!("-D{define}"))
}

/// So that no name reads as an option, or as a file of options.
fn as_operand(path: &Path) -> PathBuf {
    match path.as_os_str().as_encoded_bytes() {
        [b'-' | b'@', ..] => Path::new(".").join(path),
        _ => path.into(),
    }
}

fn no_scratch(error: io::Error) -> Error {
    Error::Failed(format!(
        "cannot write temporary files: {error}; set TMPDIR to a folder with room"
    ))
}

fn lost(error: io::Error) -> Error {
    Error::Failed(format!("cannot read what clang wrote: {error}"))
}
