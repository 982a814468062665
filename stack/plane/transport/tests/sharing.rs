//! The transport over a link that carries one message in each step, and so is always the
//! bottleneck.

use std::cell::RefCell;
use std::rc::Rc;

use offpath_fabric::{Completion, Fabric, Span};
use offpath_os::clock::{NEVER, SECOND};
use offpath_os::poll::Event;
use offpath_transport::{Arrival, Transport};
use offpath_wire::{Address, BufferRef, Header, Kind, NodeId, TenantId};

#[derive(Default)]
struct Port {
    completions: Vec<Completion>,
    posted: Vec<Span>,
}

struct Narrow {
    node: NodeId,
    ports: Rc<RefCell<[Port; 2]>>,
    is_busy: bool,
}

impl Fabric for Narrow {
    fn post_receive(&mut self, span: Span) {
        self.ports.borrow_mut()[usize::from(self.node)].posted.push(span);
    }

    fn has_room(&self, _peer: NodeId) -> bool {
        !self.is_busy
    }

    fn send(&mut self, peer: NodeId, header: &Header, payload: Option<Span>) {
        self.is_busy = true;
        let port = &mut self.ports.borrow_mut()[usize::from(peer)];
        let into = payload.map(|_| {
            let found = port.posted.iter().position(|it| it.region == header.destination.tenant);
            port.posted.swap_remove(found.expect("a payload was sent without a credit"))
        });
        port.completions.push(Completion::Received { peer: self.node, header: *header, into });
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        self.is_busy = false;
        completions.append(&mut self.ports.borrow_mut()[usize::from(self.node)].completions);
    }

    fn flush(&mut self) {}
    fn disarm(&mut self) {}
    fn notify(&mut self, _event: Event) {}

    fn has_quiet_sends(&self) -> bool {
        false
    }

    fn arm(&mut self, _on_sent: bool) -> bool {
        true
    }

    fn is_on_sockets(&self) -> bool {
        false
    }
}

/// Three tenants weighted 6:1:2, each with functions on both nodes.
fn pair(scheduler: &str) -> [Transport; 2] {
    let mut text = format!("nodes = ['a', 'b']\nnetwork.scheduler = '{scheduler}'\n");
    for (tenant, weight) in [("t0", 6), ("t1", 1), ("t2", 2)] {
        text += &format!("tenants.{tenant}.weight = {weight}\n");
        for node in ["a", "b"] {
            let place = format!("tenant = '{tenant}', node = '{node}'");
            text += &format!("functions.{tenant}{node} = {{ {place}, command = ['true'] }}\n");
        }
    }
    let plan = offpath_manifest::parse(&text, "app.toml".as_ref()).unwrap().plan().unwrap();
    let ports = Rc::new(RefCell::new(<[Port; 2]>::default()));
    [0, 1].map(|node| {
        ports.borrow_mut()[usize::from(node)].completions.push(Completion::Connected(1 - node));
        let fabric = Narrow { node, ports: ports.clone(), is_busy: false };
        let mut transport = Transport::new(&plan, node, vec![Box::new(fabric)]);
        for tenant in 0..3 {
            while transport.stock(tenant).is_short() {
                transport.post(tenant, BufferRef::default());
            }
        }
        transport.poll(0, &mut Vec::new());
        transport
    })
}

fn queue(sender: &mut Transport, kind: Kind, tenant: TenantId, len: u32, deadline: u64) {
    let address = Address { tenant, ..Address::default() };
    sender.send(1, Header { len, ..Header::new(kind, address, address, 0) }, deadline).unwrap();
}

/// What arrives in `steps` steps. Buffers are posted again only for the tenants in `receiving`.
fn run(
    [sender, receiver]: &mut [Transport; 2],
    steps: usize,
    receiving: &[TenantId],
) -> Vec<Header> {
    let mut headers = Vec::new();
    for _ in 0..steps {
        let mut arrivals = Vec::new();
        sender.poll(1, &mut Vec::new());
        sender.flush(1);
        receiver.poll(1, &mut arrivals);
        for arrival in arrivals {
            let Arrival::Message { header, .. } = arrival else { panic!("{arrival:?}") };
            if receiving.contains(&header.destination.tenant) {
                receiver.post(header.destination.tenant, header.buffer);
            }
            headers.push(header);
        }
        receiver.flush(1);
    }
    headers
}

/// Each tenant's percentage of the bytes on the link, with all three backlogged.
fn shares(scheduler: &str, sizes: [u32; 3]) -> [u64; 3] {
    let mut nodes = pair(scheduler);
    for tenant in [0, 1, 2].repeat(20_000) {
        queue(&mut nodes[0], Kind::Request, tenant, sizes[usize::from(tenant)], NEVER);
    }
    let mut bytes = [0; 3];
    for header in run(&mut nodes, 20_000, &[0, 1, 2]) {
        bytes[usize::from(header.source.tenant)] += u64::from(header.len) + Header::SIZE as u64;
    }
    bytes.map(|own| (100.0 * own as f64 / bytes.iter().sum::<u64>() as f64).round() as u64)
}

#[test]
fn dwrr_shares_bytes_by_weight_and_fcfs_favours_large_messages() {
    assert_eq!(shares("dwrr", [1000, 8000, 300]), [67, 11, 22]);
    assert!(shares("fcfs", [1000, 8000, 300])[1] > 80);
}

#[test]
fn a_tenant_that_stops_receiving_holds_up_neither_others_nor_its_own_replies() {
    let mut nodes = pair("fcfs");
    (0..1000).for_each(|_| queue(&mut nodes[0], Kind::Request, 0, 64, SECOND));
    (0..1000).for_each(|_| queue(&mut nodes[0], Kind::Request, 1, 64, NEVER));
    let of =
        |headers: &[Header], tenant| headers.iter().filter(|it| it.source.tenant == tenant).count();
    let arrived = run(&mut nodes, 2000, &[1]);
    assert_eq!((of(&arrived, 0), of(&arrived, 1)), (128, 1000));

    queue(&mut nodes[0], Kind::Reply, 0, 64, NEVER);
    assert_eq!(run(&mut nodes, 10, &[])[0].kind, Kind::Reply);

    let mut returned = Vec::new();
    nodes[0].poll(SECOND, &mut returned);
    assert_eq!(returned.len(), 1000 - 128, "expired payloads give their buffers back");
}
