//! `nix-format [--check] FILE…` formats Nix files as `nix fmt` does, or names those that need it.

use std::env;
use std::process::ExitCode;

use alejandra::format::{Status, in_fs};

fn main() -> ExitCode {
    let mut files = env::args().skip(1).peekable();
    let check = files.next_if_eq("--check").is_some();
    let mut code = ExitCode::SUCCESS;
    for file in files {
        match in_fs(file.clone(), !check) {
            Status::Error(cause) => eprintln!("{file}: {cause}"),
            Status::Changed(true) if check => {
                eprintln!("{file} is not formatted; run `nix fmt` or target/tools/bin/nix-format");
            }
            Status::Changed(_) => continue,
        }
        code = ExitCode::FAILURE;
    }
    code
}
