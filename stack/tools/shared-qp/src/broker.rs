//! Connects the shared queue pairs, and spreads clients over them.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::sync::mpsc;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use offpath_os::poll::{Alarm, Events, Interest, Poller, Token};
use offpath_os::socket::{Connection, Listener};
use offpath_verbs::{Device, Port};

use crate::link::Link;
use crate::protocol::{Hello, MOST_IN_BATCH};
use crate::worker::{Inbox, MOST_CLIENTS, Worker};

pub const MOST_PAIRS: usize = 8;

#[derive(clap::Args)]
pub struct Options {
    /// A path, or @NAME in the abstract namespace. Only root and this user are served.
    #[arg(long)]
    socket: String,
    #[arg(long, value_name = "IP:PORT")]
    peer: SocketAddr,
    /// Keep room for at least so many at a time. There is a queue pair, with a thread, for every
    /// two CPUs or every 16 clients, whichever gives more.
    #[arg(long, default_value_t = MOST_CLIENTS as u8)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=(MOST_PAIRS * MOST_CLIENTS) as i64))]
    clients: u8,
}

/// Takes the place of a broker that has died.
fn listen(address: &str) -> Result<Listener> {
    ensure!(address.parse::<SocketAddr>().is_err(), "--socket is a path or @NAME, not {address}");
    let is_socket = fs::symlink_metadata(address).is_ok_and(|it| it.file_type().is_socket());
    if is_socket
        && Connection::connect(address).is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
    {
        fs::remove_file(address)?;
    }
    Listener::bind(address).with_context(|| format!("cannot listen on {address}"))
}

fn direct(socket: Connection, inboxs: &[Inbox]) {
    let inbox = inboxs.iter().min_by_key(|it| it.clients()).expect("there is at least one pair");
    let ourselves = rustix::process::geteuid().as_raw();
    let refusal = if !socket.peer_user().is_ok_and(|user| user == 0 || user == ourselves) {
        "the broker serves only root and its own user".into()
    } else if inbox.clients() >= MOST_CLIENTS {
        format!("each queue pair has {MOST_CLIENTS} clients already; raise --clients")
    } else {
        return inbox.admit(socket);
    };
    let _ = socket.try_send(&Hello::Refused(refusal), &[]);
}

/// Returns only if it fails.
pub fn serve(options: &Options) -> Result<()> {
    let (listener, poller) = (listen(&options.socket)?, Poller::new()?);
    poller.add(&listener, Token::new(0, 0), Interest::Input)?;
    let device = Device::open(Port::find(None, None)?)?;
    let by_cpus = thread::available_parallelism().map_or(1, |it| it.get() / 2).clamp(1, MOST_PAIRS);
    let (mut inboxs, (report, outcomes)) = (Vec::new(), mpsc::channel());
    for _ in 0..by_cpus.max(usize::from(options.clients).div_ceil(MOST_CLIENTS)) {
        let link = Link::connect(&device, options.peer, MOST_CLIENTS * MOST_IN_BATCH)?;
        let (worker, inbox) = Worker::new(&device, link)?;
        let (report, alarm) = (report.clone(), Alarm::new(&poller, Token::new(0, 0))?);
        thread::spawn(move || {
            let _ = report.send(worker.run());
            alarm.ring();
            // Closing the alarm would take its ring back.
            std::mem::forget(alarm);
        });
        inboxs.push(inbox);
    }
    println!("ready");
    let mut events = Events::default();
    loop {
        poller.wait(&mut events, None)?;
        if let Ok(outcome) = outcomes.try_recv() {
            return outcome;
        }
        while let Ok(socket) = listener.accept() {
            direct(socket, &inboxs);
        }
    }
}
