use std::collections::BTreeMap;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use offpath_control::control_socket::{
    Addresses, Boot, ControlSocket, Directive, InheritedFd, Report, Snapshot,
};
use offpath_control::{ClusterKey, Token};
use offpath_function::{Buffer, Function, Request, Result};
use offpath_manifest::{FabricKind, Manifest, Plan};
use offpath_os::socket::{Connection, Listener};

struct Daemon {
    control_socket: Arc<Connection>,
    censuses: Mutex<Receiver<Snapshot>>,
}

impl Daemon {
    fn start(
        run: fn(ControlSocket, Boot<Manifest>) -> io::Result<()>,
        boot: &Boot<Manifest>,
        kept: BTreeMap<InheritedFd, OwnedFd>,
    ) -> Self {
        let (ours, theirs) = Connection::pair().unwrap();
        ControlSocket::brief(&ours, boot, &kept).unwrap();
        thread::spawn(move || {
            ControlSocket::open(theirs).and_then(|(control_socket, boot)| run(control_socket, boot))
        });
        let (control_socket, (sender, censuses)) = (Arc::new(ours), channel());
        let reports = control_socket.clone();
        thread::spawn(move || {
            while let Ok((report, _)) = reports.recv() {
                if let Report::Snapshot(_, snapshot) = report {
                    sender.send(snapshot).unwrap();
                }
            }
        });
        Self { control_socket, censuses: Mutex::new(censuses) }
    }

    fn snapshot(&self) -> Snapshot {
        self.control_socket.send(&Directive::Count(0), &[]).unwrap();
        self.censuses.lock().unwrap().recv_timeout(Duration::from_secs(20)).expect("a daemon hangs")
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        rustix::net::shutdown(&*self.control_socket, rustix::net::Shutdown::Both).unwrap();
    }
}

pub struct Cluster {
    pub plan: Plan,
    pub addresses: Vec<Addresses>,
    key: ClusterKey,
    daemons: Vec<Daemon>,
}

fn listen() -> (String, OwnedFd) {
    let name = format!("@offpath-test/{:?}", offpath_os::random::<8>());
    (name.clone(), Listener::bind(&name).unwrap().into())
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let give_up = Instant::now() + Duration::from_secs(20);
    while !holds() {
        assert!(Instant::now() < give_up, "never came true: {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

impl Cluster {
    /// `functions` are `NAME TENANT NODE`, on the nodes `a` and `b`. `settings` is the rest of the
    /// manifest.
    pub fn start(settings: &str, functions: &[&str]) -> Self {
        let mut text = format!("nodes = ['a', 'b']\n{settings}\n");
        for function in functions {
            let [name, tenant, node] = *Vec::from_iter(function.split(' ')) else { panic!() };
            let place = format!("tenant = '{tenant}', node = '{node}'");
            text += &format!("functions.{name} = {{ {place}, command = ['true'] }}\n");
        }
        let manifest = offpath_manifest::parse(&text, "app.toml".as_ref()).unwrap();
        let (plan, key) = (manifest.plan().unwrap(), ClusterKey::generate());
        let (mut addresses, mut sockets) = (Vec::new(), Vec::new());
        for _ in 0..2 {
            let [agent, engine, mut fabric] = [listen(), listen(), listen()];
            if plan.network.fabric == FabricKind::Tcp {
                let listener = TcpListener::bind("127.0.0.1:0").unwrap();
                fabric = (listener.local_addr().unwrap().to_string(), listener.into());
            }
            addresses.push(Addresses { agent: agent.0, engine: engine.0, fabric: fabric.0 });
            sockets.push((agent.1, engine.1, fabric.1));
        }
        let boot = Boot {
            manifest,
            node: 0,
            key: key.clone(),
            has_spare_core: false,
            addresses: addresses.clone(),
            windows: BTreeMap::new(),
            is_dpu: false,
            worker: 0,
            serving: 1,
            reloaded: None,
            secrets: Default::default(),
        };
        let mut daemons = Vec::new();
        for (node, (agent, engine, fabric)) in (0..).zip(sockets) {
            let boot = Boot { node, ..boot.clone() };
            daemons.push(Daemon::start(
                offpath_agent::run,
                &boot,
                [(InheritedFd::Listener, agent)].into(),
            ));
            let kept = [(InheritedFd::Listener, engine), (InheritedFd::FabricListener, fabric)];
            daemons.push(Daemon::start(offpath_engine::run, &boot, kept.into()));
        }
        eventually("the links are up", || daemons.iter().all(|daemon| daemon.snapshot().ready));
        Self { plan, addresses, key, daemons }
    }

    /// The agent's address and the token for a function.
    pub fn credentials(&self, name: &str) -> (String, Token) {
        let (id, function) = (0..).zip(&self.plan.functions).find(|it| it.1.name == name).unwrap();
        let agent = self.addresses[usize::from(function.nodes[0])].agent.clone();
        (agent, self.key.token(function.nodes[0], function.tenant, id))
    }

    pub fn attach(&self, name: &str) -> Function {
        let (agent, token) = self.credentials(name);
        Function::attach_to(&agent, &token.to_string()).unwrap()
    }

    /// Runs `main` as an instance of the function, and returns once it has attached.
    pub fn spawn(&self, name: &str, main: impl FnOnce(Function) + Send + 'static) {
        let ((agent, token), (attached, wait)) = (self.credentials(name), channel());
        thread::spawn(move || {
            let function = Function::attach_to(&agent, &token.to_string()).unwrap();
            attached.send(()).unwrap();
            main(function);
        });
        wait.recv().unwrap();
    }

    pub fn serve(
        &self,
        name: &str,
        handler: impl AsyncFn(&Function, Request) -> Result<Buffer> + Send + 'static,
    ) {
        self.spawn(name, move |function| {
            function.serve(async |request| handler(&function, request).await);
        });
    }

    pub fn echo(&self, name: &str) {
        self.serve(name, async |_, request| Ok(request.payload));
    }

    /// Waits until every buffer of the tenant, or of all tenants, is free or posted.
    pub fn assert_no_leak(&self, tenant: Option<u16>) {
        eventually("no buffer is in use", || {
            let censuses: Vec<_> = self.daemons.iter().map(Daemon::snapshot).collect();
            censuses.chunks(2).all(|node| {
                let mut pools = node[0].taken.iter().zip(&node[1].posted);
                pools.all(|(taken, posted)| {
                    taken == posted || tenant.is_some_and(|it| it != taken.0)
                })
            })
        });
    }
}

/// Calls by name, and copies the reply out.
pub fn ask(function: &Function, name: &str, payload: &[u8]) -> Result<Vec<u8>> {
    let call = function.call(function.resolve(name)?, function.buffer_with(payload)?);
    call.wait().map(|reply| reply.to_vec())
}
