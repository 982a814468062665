//! Functions that are ordinary web services: an ASGI or WSGI application, or any HTTP server.

use serde::{Deserialize, Serialize};

use crate::handler::is_identifier;
use crate::{Function, Problem, Start};

const SERVER: [&str; 3] = ["python3", "-m", "offpath.function.web"];

/// How a function's `command` takes its requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    /// Through the function library.
    #[default]
    Offpath,
    /// It listens on `$PORT`.
    Http,
}

impl Protocol {
    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl Function {
    /// The key that is given, and its value.
    fn application(&self) -> Option<(&'static str, &str)> {
        self.asgi.as_deref().map(|it| ("asgi", it)).or(self.wsgi.as_deref().map(|it| ("wsgi", it)))
    }

    pub(crate) fn web_command(&self) -> Option<Vec<String>> {
        let (interface, name) = self.application()?;
        Some(SERVER.into_iter().chain([interface, name]).map(Into::into).collect())
    }

    pub(crate) fn check_web(&self, name: &str, keeps_tenants_apart: bool) -> Result<(), Problem> {
        let refuse = |key, cause: &str| Err(Problem::at(&["functions", name, key], cause));
        let is_http = self.protocol == Protocol::Http;
        let kinds = [self.asgi.is_some(), self.wsgi.is_some(), self.handler.is_some(), is_http];
        if kinds.into_iter().filter(|it| *it).count() > 1 {
            let key = self.application().map_or("protocol", |it| it.0);
            return refuse(key, "give only one of `asgi`, `wsgi`, `handler` and `protocol`");
        }
        if is_http && self.start == Start::Fork {
            return refuse("start", "an HTTP server cannot be forked; use `warm`");
        }
        if is_http && keeps_tenants_apart {
            return refuse(
                "protocol",
                "other tenants could reach this server's port; use `asgi` or `wsgi`, or set `tenants_trust_each_other = true`",
            );
        }
        let Some((key, value)) = self.application() else { return Ok(()) };
        let (module, object) = value.split_once(':').unwrap_or_default();
        let object = object.strip_suffix("()").unwrap_or(object);
        if !module.split('.').chain(object.split('.')).all(is_identifier) {
            return refuse(key, &format!("{value:?} is not MODULE:OBJECT, such as \"main:app\""));
        }
        // What `offpath check` prints has both, and is a manifest too.
        if self.web_command().as_ref() != Some(&self.command) {
            return refuse("command", &format!("give `command` or `{key}`, not both"));
        }
        Ok(())
    }
}
