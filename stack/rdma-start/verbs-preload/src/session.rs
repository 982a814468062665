//! This process's session with the cache, which begins when a verb first needs it.

use std::sync::Mutex;

use offpath_verbs_cache::{Folder, Host, Session};

use crate::real::{self, LIBIBVERBS, Symbol};

enum State {
    Unopened,
    Open(Box<Session>),
    Off,
}

/// Nobody waits for it: its holder may have been left behind by a fork, and stock rdma-core's way
/// is always open.
static STATE: Mutex<State> = Mutex::new(State::Unopened);

fn open() -> Option<Session> {
    static ANY_VERB: Symbol = Symbol::new(Some(LIBIBVERBS), "ibv_get_device_list\0");
    let folder = Folder::from_environment()?;
    Some(Session::open(folder, Host::now(&real::file_of(ANY_VERB.address())?)))
}

/// Opens it if need be. `None` if the cache is off, or another thread has it.
pub fn with<T>(action: impl FnOnce(&mut Session) -> T) -> Option<T> {
    let mut state = STATE.try_lock().ok()?;
    if matches!(*state, State::Unopened) {
        *state = open().map_or(State::Off, |session| State::Open(session.into()));
    }
    let State::Open(session) = &mut *state else { return None };
    Some(action(session))
}

pub fn if_open(action: impl FnOnce(&mut Session)) {
    if let Ok(State::Open(session)) = STATE.try_lock().as_deref_mut() {
        action(session);
    }
}

/// Drops the host's cache, and turns this process's off. Says whether it was on.
pub fn abandon() -> bool {
    match STATE.try_lock().map(|mut state| std::mem::replace(&mut *state, State::Off)) {
        Ok(State::Open(session)) => {
            session.abandon();
            true
        }
        _ => false,
    }
}
