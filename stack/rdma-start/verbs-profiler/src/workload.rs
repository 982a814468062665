//! What the profiler times by default: all that a new process does before it can send.

use std::ffi::OsString;
use std::net::SocketAddr;

use anyhow::Result;
use offpath_os::shm::{self, Mapping};
use offpath_qp_pool::{DEPTH, Greeting, Key, REGION_BYTES, Store};
use offpath_verbs::cm::Dialler;
use offpath_verbs::{Access, CompletionQueue, Device, NoPort, Port, QueuePair, Registered};

use crate::BadInput;

/// The end that each round connects to, on the same device.
pub struct Peer {
    store: Store,
    /// It may be seen in a command line, since this store never holds anything.
    key: Key,
    device: String,
}

impl Peer {
    pub fn open(device: Option<&str>) -> Result<Self> {
        let port = Port::find(device, None).map_err(|problem| match problem {
            NoPort::NoDevice => anyhow::anyhow!(
                "this machine has no RDMA device; load the NIC's driver, or make one with \
                 `rdma link add rxe0 type rxe netdev NIC`"
            ),
            NoPort::Unknown { wanted, known } => {
                BadInput(format!("there is no RDMA device `{wanted}`; use one of {known}")).into()
            }
            other => other.into(),
        })?;
        let key = Key::generate();
        let store = Store::open(Some(&port.device), 0, REGION_BYTES, key.clone())?;
        Ok(Self { store, key, device: port.device })
    }

    /// What runs [`connect`] in a new process.
    pub fn command(&self, seed: u64) -> Result<Vec<OsString>> {
        let (address, seed) = (self.store.address().to_string(), seed.to_string());
        let arguments =
            ["connect", &self.device, &address, &self.key.to_string(), &seed].map(OsString::from);
        Ok([std::env::current_exe()?.into()].into_iter().chain(arguments).collect())
    }
}

/// The steps that do not depend on each other come in an order that `seed` decides, so that a
/// result which depends on the order is not taken for a constant.
pub fn connect(device: &str, peer: SocketAddr, key: &Key, seed: u64) -> Result<()> {
    enum Step {
        Register,
        MakeQueues,
        QueryPort,
    }
    let device = Device::open(Port::find(Some(device), None)?)?;
    let mut steps = [Step::Register, Step::MakeQueues, Step::QueryPort];
    fastrand::Rng::with_seed(seed).shuffle(&mut steps);
    let (mut regions, mut pairs, mut mtu) = (Vec::new(), Vec::new(), 0);
    for step in steps {
        match step {
            Step::Register => {
                let memory = Mapping::new(shm::create("region", REGION_BYTES)?, REGION_BYTES)?;
                regions.push(Registered::new(&device, memory, REGION_BYTES, Access::Remote)?);
            }
            Step::MakeQueues => {
                let completions = CompletionQueue::new(&device, DEPTH)?;
                pairs.push(QueuePair::with_own_receives(&completions, DEPTH)?);
            }
            Step::QueryPort => mtu = device.mtu()?,
        }
    }
    let greeting = Greeting::new(mtu, 0).encode(key, peer);
    Ok(Dialler::new(&device, peer)?.connect(&mut pairs[0], &greeting, mtu)?)
}
