//! The gateway's TLS key and bearer tokens: reading their files, and checking them.
//!
//! The supervisor [`read`]s the files, at the start and at each reload, and hands their text to the
//! gateway's workers. So a worker that starts later never meets a file that has since gone bad.
//! No error quotes a file.
#![forbid(unsafe_code)]

mod tls;
mod tokens;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use offpath_control::control_socket::Secrets;
use offpath_manifest::{Bytes, Diagnostic, Plan};
use rustls::ServerConfig;
pub use tokens::Tokens;

const MAX_FILE: Bytes = Bytes(1 << 20);

/// What a plan's files hold, ready for use.
pub struct Credentials {
    pub tls: Option<Arc<ServerConfig>>,
    /// By file.
    pub tokens: BTreeMap<PathBuf, Arc<Tokens>>,
}

impl Credentials {
    pub fn new(plan: &Plan, secrets: &Secrets) -> Result<Self, Diagnostic> {
        let text = |file: &Path| secrets.0.get(file).map_or("", String::as_str);
        let mut tokens = BTreeMap::new();
        for file in plan.routes.iter().filter_map(|route| route.tokens.as_ref()) {
            if !tokens.contains_key(file) {
                let parsed = Tokens::parse(text(file));
                let parsed = parsed.map_err(|cause| Diagnostic::of_file(file, cause))?;
                tokens.insert(file.clone(), Arc::new(parsed));
            }
        }
        let tls = plan.gateway.tls.as_ref();
        let tls =
            tls.map(|files| tls::configure(files, text(&files.certificate), text(&files.key)));
        Ok(Self { tls: tls.transpose()?, tokens })
    }
}

/// Reads every file that `plan` names for TLS and tokens, and checks that it can be used.
pub fn read(plan: &Plan) -> Result<Secrets, Diagnostic> {
    let certificate = plan.gateway.tls.as_ref().map(|tls| &*tls.certificate);
    let mut secrets = Secrets::default();
    for file in certificate.into_iter().chain(plan.secret_files()) {
        let text = read_text(file).map_err(|cause| Diagnostic::of_file(file, cause))?;
        secrets.0.insert(file.into(), text);
    }
    Credentials::new(plan, &secrets).map(|_| secrets)
}

fn read_text(file: &Path) -> Result<String, String> {
    let unreadable = |error| {
        format!("cannot be read: {error}; the user who runs the gateway must be able to read it")
    };
    // Opening a pipe could hold up the supervisor for ever.
    if !fs::metadata(file).map_err(unreadable)?.is_file() {
        return Err("is not a regular file; name the file itself".into());
    }
    let text = File::open(file).and_then(|it| offpath_os::text::read(it, MAX_FILE.0));
    text.map_err(|error| match error.kind() {
        ErrorKind::FileTooLarge => format!("is longer than {MAX_FILE}; is it the right file?"),
        ErrorKind::InvalidData => {
            "is not UTF-8 text; save tokens as UTF-8, and convert DER or PKCS #12 \
                                   to PEM with `openssl`"
                .into()
        }
        _ => unreadable(error),
    })
}
