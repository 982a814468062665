//! The thread behind one row of the tables: it makes a QP set, serves its child, and starts again.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use offpath_os::socket::Connection;
use offpath_verbs::Registered;
use serde::Serialize;

use crate::lease::{Errand, Offer};
use crate::pool::{Nic, Shared};
use crate::qp_set::{QpSet, Region, register};
use crate::ready;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(crate) fn keep(pool: &Arc<Shared>, row: usize) {
    let nic = pool.nic.get().expect("workers start once the device is open");
    let mut pause = FIRST_PAUSE;
    while !pool.state().is_closed {
        match QpSet::new(&nic.device, &nic.peers, &nic.key)
            .and_then(|qp_set| lend(pool, nic, row, qp_set))
        {
            Ok(()) => pause = FIRST_PAUSE,
            Err(error) => {
                pool.state().trouble = Some(error.to_string());
                thread::sleep(pause);
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }
}

/// Offers `qp_set`, and returns once it has been used or has lost a peer.
fn lend(pool: &Arc<Shared>, nic: &Nic, row: usize, qp_set: QpSet) -> io::Result<()> {
    // Regions that the child has asked for, which must outlive the QP set's pairs.
    let mut pinned = Vec::new();
    let ((line, theirs), qp_set) = (Connection::pair()?, Arc::new(qp_set));
    {
        let mut state = pool.state();
        if state.is_closed {
            return Ok(());
        }
        state.tables.offer(row, Offer { qp_set: qp_set.clone(), line: theirs });
        state.trouble = None;
    }
    pool.ring();
    pool.refill(0);

    let mut watched = vec![line.as_fd()];
    watched.extend(qp_set.links.iter().map(|link| link.connection.as_fd()));
    if !ready(&watched, None).is_ok_and(|fds| fds[0]) && pool.state().tables.withdraw(row).is_some()
    {
        return Err(io::Error::other("an RDMA peer has hung up"));
    }
    while serve(nic, &qp_set, &line, &mut pinned).is_ok() {}
    // A child that has broken its line gets errors, not silence.
    let _ = rustix::net::shutdown(&line, rustix::net::Shutdown::Both);
    drop(pool.released.wait_while(pool.state(), |state| state.tables.is_held(row)));
    Ok(())
}

/// Runs one errand. It fails once the lease has ended.
fn serve(
    nic: &Nic,
    qp_set: &QpSet,
    line: &Connection,
    pinned: &mut Vec<(Registered, Region)>,
) -> io::Result<()> {
    match line.recv()? {
        (Errand::Post(index, work), _) => {
            // Other children's regions are in the same protection domain.
            let mut own = pinned.iter().map(|it| &it.1).chain([&qp_set.region]);
            let link = match own.any(|region| region.covers(&work)) {
                true => qp_set.link(index),
                false => Err(io::Error::other("that is outside this handler's regions")),
            };
            answer(line, link.and_then(|it| it.post(work)))
        }
        (Errand::Wait(index, timeout), _) => {
            answer(line, qp_set.link(index).and_then(|link| link.wait(timeout, Some(line.as_fd()))))
        }
        (Errand::Register(length), fds) => {
            let memory = fds.first().ok_or_else(|| io::Error::other("INIT is out of descriptors"));
            let made = memory.and_then(|memory| register(&nic.device, memory, length));
            let region = made.map(|(memory, region)| {
                pinned.push((memory, region));
                region
            });
            answer(line, region)
        }
    }
}

fn answer(line: &Connection, outcome: io::Result<impl Serialize>) -> io::Result<()> {
    line.try_send(&outcome.map_err(|error| error.to_string()), &[])
}
