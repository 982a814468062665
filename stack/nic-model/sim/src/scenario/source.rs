//! From a file, or the command line, to a checked [`Scenario`].

use std::fmt::Display;
use std::path::{Path, PathBuf};

use offpath_manifest::{Diagnostic, Document};

use super::Scenario;
use crate::error::Error;

const KIND: &str = "scenario";

impl From<Diagnostic> for Error {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::Input(diagnostic.to_string())
    }
}

pub struct Source(Document);

impl Source {
    pub fn read(file: &Path) -> Result<Self, Error> {
        let objection = |bytes: &[u8]| {
            crate::pcap::is_capture(bytes)
                .then_some("is a capture, not a scenario; give it with --pcap")
        };
        Ok(Self(Document::read_unless(file, KIND, objection)?))
    }

    /// One tenant, with room for any of the built-in kernels on any packet.
    pub fn of_kernel(kernel: &str, has_capture: bool) -> Self {
        let traffic = "traffic = { packets = 10000, size = [64, 1500] }";
        let text = format!(
            "[[tenants]]\nkernel = {}\nl1_memory = '64 KiB'\nl2_memory = '4 MiB'\n{}",
            toml::Value::from(kernel),
            if has_capture { "" } else { traffic },
        );
        Self(Document::new(&text, "".as_ref(), KIND))
    }

    /// Where relative paths start.
    pub fn folder(&self) -> &Path {
        self.0.file().parent().unwrap_or("".as_ref())
    }

    pub fn parse(&self, pcap: Option<PathBuf>) -> Result<Scenario, Error> {
        let mut scenario: Scenario = self.0.deserialize()?;
        scenario.pcap = pcap.or(scenario.pcap.map(|it| self.folder().join(it)));
        scenario.complete(self)?;
        Ok(scenario)
    }

    /// An error at `path`, such as `tenants.0.kernel`, or at the nearest key that is written.
    pub fn blame(&self, path: &str, cause: impl Display) -> Error {
        self.0.blame(path.split('.'), cause).into()
    }
}
