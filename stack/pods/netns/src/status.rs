//! What a daemon says of itself: as JSON, as text and as metrics.

use std::fmt;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use offpath_metrics::{Metric, Page};
use serde::{Deserialize, Serialize};

use crate::ports::Ports;
use crate::values::{Pair, Side};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Waiting,
    /// This side's rules are in place, but the other daemon has not said that its own are.
    Unconfirmed,
    Joined,
}

impl State {
    pub fn name(self) -> &'static str {
        ["waiting", "unconfirmed", "joined"][self as usize]
    }
}

#[derive(Serialize, Deserialize)]
pub struct PairStatus {
    pub pair: Pair,
    pub state: State,
    pub netns: PathBuf,
    pub address: Option<Ipv4Addr>,
    pub local: Ports,
    pub remote: Ports,
    pub conflicts: Ports,
    pub error: Option<String>,
}

/// Since the daemon started.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Counts {
    pub conflicts: u64,
    pub disconnects: u64,
    pub failures: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub side: Side,
    pub linked: bool,
    pub counts: Counts,
    pub pairs: Vec<PairStatus>,
}

impl Status {
    pub fn metrics(&self, node: &str) -> Page {
        let mut page = Page::on(node).with("side", &self.side.to_string());
        page.add(Metric::NetnsLinkUp, &[], u8::from(self.linked));
        page.add(Metric::NetnsDisconnects, &[], self.counts.disconnects);
        page.add(Metric::NetnsConflicts, &[], self.counts.conflicts);
        page.add(Metric::NetnsFailures, &[], self.counts.failures);
        for state in [State::Waiting, State::Unconfirmed, State::Joined] {
            let count = self.pairs.iter().filter(|it| it.state == state).count();
            page.add(Metric::NetnsPairs, &[("state", state.name())], count);
        }
        for it in &self.pairs {
            let pair = it.pair.to_string();
            for (held, ports) in
                [("local", &it.local), ("remote", &it.remote), ("both", &it.conflicts)]
            {
                page.add(Metric::NetnsPorts, &[("pair", &pair), ("held", held)], ports.len());
            }
        }
        page
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let link = if self.linked { "linked" } else { "not linked" };
        writeln!(f, "{} daemon, {link} to the {} daemon", self.side, self.side.other())?;
        for it in &self.pairs {
            writeln!(f, "{}: {}, {}", it.pair, it.state.name(), it.netns.display())?;
            let lists =
                [("local", &it.local), ("remote", &it.remote), ("conflicts", &it.conflicts)];
            for (name, ports) in lists.into_iter().filter(|it| !it.1.is_empty()) {
                let ports = Vec::from_iter(ports.iter().map(ToString::to_string));
                writeln!(f, "  {name}: {}", ports.join(" "))?;
            }
            it.error.iter().try_for_each(|error| writeln!(f, "  error: {error}"))?;
        }
        Ok(())
    }
}
