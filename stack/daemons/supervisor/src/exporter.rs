//! Serves `/metrics`. It has threads of its own, and asks the admin socket like any other client,
//! so that no scraper can hold up a restart.

use std::path::{Path, PathBuf};
use std::{fs, thread};

use anyhow::Result;
use offpath_manifest::Plan;

use crate::admin_socket::{self, Request};
use crate::{process_table, scraper};

pub struct Options {
    pub listen: String,
    /// A file for Prometheus's file-based discovery, and the `app` label in it.
    pub announce: Option<(PathBuf, String)>,
}

/// Withdraws its announcement when it is dropped.
pub(crate) struct Exporter {
    pub url: String,
    announcement: Option<PathBuf>,
}

impl Exporter {
    pub fn start(options: &Options, state_directory: &Path, plan: &Plan) -> Result<Self> {
        let is_private = plan.keeps_tenants_apart;
        // The dashboard asks there for traces. Prometheus drops a label that starts with `__`.
        let state = state_directory.to_str().filter(|_| plan.gateway.trace > 0.0).unwrap_or("");
        let (address, listener) =
            process_table::listen_on_tcp(&options.listen, "choose another with OFFPATH_METRICS")?;
        let (listener, state_directory) = (listener.into(), state_directory.to_owned());
        let page = move || {
            admin_socket::ask(&state_directory, &Request::Metrics)
                .map_err(|error| format!("{error:#}"))
        };
        let admits = move |client: &_| !is_private || scraper::is_no_function(client);
        thread::spawn(move || offpath_metrics::serve_those(&listener, admits, page));
        // An app is worth more than its place on a dashboard.
        let announcement = options.announce.as_ref().and_then(|(file, app)| {
            let labels = serde_json::json!({ "app": app, "__traces": state });
            let group = serde_json::json!([{ "targets": [address], "labels": labels }]);
            let partial = file.with_extension("partial");
            fs::write(&partial, group.to_string())
                .and_then(|()| fs::rename(&partial, file))
                .ok()?;
            Some(file.clone())
        });
        Ok(Self { url: format!("http://{address}/metrics"), announcement })
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.announcement.iter().for_each(|file| drop(fs::remove_file(file)));
    }
}
