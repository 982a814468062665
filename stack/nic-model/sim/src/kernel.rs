//! From C to a RISC-V image, with clang and lld.

use std::fs;
use std::io::{self, Read};
use std::path::Path;
use std::process::Command;

use offpath_riscv::Program;

use crate::error::Error;
use crate::memory::L2;

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

const SUPPORT: [(&str, &str); 3] = sources!("offpath_kernel.h", "runtime.c", "kernel.ld");
const BUILT_IN: [(&str, &str); 9] = sources!(
    "aggregate.c",
    "reduce.c",
    "histogram.c",
    "filter.c",
    "io-read.c",
    "io-write.c",
    "spin.c",
    "transfer.c",
    "switch.c"
);
const FLAGS: &str = "--target=riscv32-unknown-elf -march=rv32ima -mabi=ilp32 -mno-relax -std=gnu11 \
    -O2 -fno-strict-aliasing -Werror=implicit-function-declaration -ffreestanding -nostdlib \
    -ffunction-sections -fuse-ld=lld -Wl,--gc-sections,--oformat=binary";
const MAGIC: &[u8] = b"OPK1";
/// No segment is larger.
const MAX_IMAGE: u64 = 256 << 20;

pub struct Kernel {
    /// Code and initialised data, behind the header that `kernel.ld` writes.
    pub image: Vec<u8>,
    pub program: Program,
    pub entry: u32,
    pub setup: u32,
    pub code_size: usize,
    /// With the globals that start as zeros.
    pub size: usize,
}

impl Kernel {
    /// `name` is a built-in kernel's, or the path from `folder` of a C file or an image.
    pub fn load(name: &str, folder: &Path) -> Result<Self, Error> {
        let file = folder.join(name);
        let built_in = format!("{}.c", name.to_lowercase());
        let image = if let Some(source) = BUILT_IN.iter().find(|(it, _)| *it == built_in) {
            compile(Some(*source), built_in.as_ref())?
        } else if !file.is_file() {
            let names = BUILT_IN.map(|(name, _)| name.trim_end_matches(".c")).join(", ");
            let cause = format!("there is no such file, and the built-in kernels are {names}");
            return Err(Error::in_file(&file, cause));
        } else if file.extension().is_some_and(|it| it.eq_ignore_ascii_case("c")) {
            compile(None, &file)?
        } else {
            read(&file).map_err(|it| Error::in_file(&file, format!("cannot be read: {it}")))?
        };
        let cause = "is neither a .c file nor an image from `offpath-sim compile`";
        Self::parse(image).ok_or_else(|| Error::in_file(&file, cause))
    }

    fn parse(image: Vec<u8>) -> Option<Self> {
        let header = image.strip_prefix(MAGIC)?.as_chunks().0.first_chunk()?;
        let [entry, setup, code_end, end] = header.map(u32::from_le_bytes);
        let code_size = code_end.checked_sub(L2)? as usize;
        let size = (end.checked_sub(L2)? as usize).max(image.len()).next_multiple_of(8);
        let program = Program::new(L2, image.get(..code_size)?);
        Some(Self { image, program, entry, setup, code_size, size })
    }
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(file)?.take(MAX_IMAGE).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn compile(built_in: Option<(&str, &str)>, file: &Path) -> Result<Vec<u8>, Error> {
    let failed = |it: io::Error| Error::Failed(format!("cannot compile {}: {it}", file.display()));
    let scratch = tempfile::tempdir().map_err(failed)?;
    let inside = |name: &str| scratch.path().join(name);
    for (name, text) in SUPPORT.into_iter().chain(built_in) {
        fs::write(inside(name), text).map_err(failed)?;
    }
    let source = match built_in {
        Some((name, _)) => inside(name),
        // So that no name reads as an option.
        None => Path::new(".").join(file),
    };
    let mut clang = Command::new("clang");
    clang.args(FLAGS.split_whitespace()).arg("-I").arg(scratch.path());
    clang.arg("-T").arg(inside("kernel.ld")).arg("-o").arg(inside("image"));
    let done = clang.arg("-xc").arg(source).arg(inside("runtime.c")).output().map_err(|it| {
        Error::Failed(format!(
            "cannot run clang: {it}; install clang and lld, or run `offpath setup sim`"
        ))
    })?;
    if !done.status.success() {
        let said = String::from_utf8_lossy(&done.stderr);
        let message = format!("{} does not compile:\n{}", file.display(), said.trim_end());
        return Err(match built_in {
            Some(_) => Error::Failed(format!("{message}\nit takes lld, and a clang for RISC-V")),
            None => Error::Input(message),
        });
    }
    read(&inside("image")).map_err(failed)
}
