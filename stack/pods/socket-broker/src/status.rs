//! A broker's counts, as JSON and for Prometheus.

use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, Result, bail};
use offpath_metrics::{Metric, Page};
use offpath_socket_memory::protocol::{Question, Reply, Status};

use crate::exec;

fn of(broker: &str) -> Result<Status> {
    match exec::ask(broker, Question::Status)? {
        Reply::Status(status) => Ok(status),
        _ => bail!("the broker at {broker} gave no status"),
    }
}

pub fn print(broker: &str) -> Result<()> {
    println!("{}", serde_json::to_string_pretty(&of(broker)?)?);
    Ok(())
}

/// Serves `/metrics` from a thread that asks the broker as any program would.
pub fn publish(broker: String, address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen at {address}; choose another with --metrics"))?;
    let page = move || of(&broker).map(|it| page(&it).to_string()).map_err(|it| format!("{it:#}"));
    std::thread::spawn(move || offpath_metrics::serve(&listener, page));
    Ok(())
}

fn page(status: &Status) -> Page {
    let mut page = Page::on(&rustix::system::uname().nodename().to_string_lossy());
    page.add(Metric::SocketConnections, &[], status.connections);
    page.add(Metric::SocketMemory, &[], status.memory);
    page.add(Metric::SocketLent, &[], status.lent);
    page.add(Metric::SocketOverflows, &[], status.overflows);
    if let Some(bytes) = status.bytes {
        page.add(Metric::SocketBytes, &[], bytes);
    }
    if let Some(is_linked) = status.partner {
        page.add(Metric::SocketLinkUp, &[], u8::from(is_linked));
    }
    page
}
