use std::time::Duration;

use offpath_control::ClusterKey;
use offpath_fabric::Completion::{Connected, Disconnected, Received, Sent};
use offpath_wire::{Header, Kind, Layout, NodeId, TenantId};

use crate::rig::{Node, Rig, are_linked, pattern, run_for, run_until};

/// Sends payloads of these sizes to the two tenants in turn, with a bare header after every third,
/// and checks what arrives. Like the transport, it sends only into buffers that it has been told
/// of: all but the half of each pool that is kept for sending.
fn stream(nodes: &mut [Node; 2], from: usize, to: usize, sizes: &[u32]) {
    let half = nodes[0].holders[0].pool().layout().buffers as usize / 2;
    for tenant in [0, 1] {
        while (nodes[to].holders[usize::from(tenant)].pool().taken() as usize) < half {
            nodes[to].post(tenant);
        }
    }
    let with_bare = |three: &[u32]| Vec::from_iter(three.iter().copied().map(Some).chain([None]));
    let script: Vec<_> = sizes.chunks(3).flat_map(with_bare).collect();
    let (mut next, mut arrived, mut unreturned, mut granted, mut allowed) = (0, 0, 0, 0, 0);
    run_until(nodes, |nodes| {
        for side in [from, to] {
            for completion in std::mem::take(&mut nodes[side].seen) {
                match completion {
                    Sent(span) => {
                        drop(nodes[side].claim(span, 0));
                        unreturned -= 1;
                    }
                    Received { header, .. } if header.kind == Kind::Credit => {
                        allowed = header.id as usize;
                    }
                    Received { peer, header, into } => {
                        assert_eq!((usize::from(peer), header.id as usize), (from, arrived));
                        assert_eq!(into.map(|_| header.len), script[arrived]);
                        if let Some(span) = into {
                            assert_eq!(usize::from(span.region), arrived % 2);
                            let expected = pattern(header.id).take(header.len as usize);
                            assert!(
                                nodes[side].claim(span, header.len).iter().copied().eq(expected)
                            );
                            nodes[side].post(span.region);
                        }
                        arrived += 1;
                    }
                    _ => panic!("{completion:?}"),
                }
            }
        }
        let room = script.len().min(arrived + half);
        if granted < room && nodes[to].fabric.has_room(from as NodeId) {
            granted = room;
            let credit = Header { id: room as u32, ..Header::between_peers(Kind::Credit) };
            nodes[to].fabric.send(from as NodeId, &credit, None);
        }
        let (sender, peer) = (&mut nodes[from], to as NodeId);
        while next < allowed && unreturned < half && sender.fabric.has_room(peer) {
            let id = next as u32;
            if let Some(len) = script[next] {
                sender.send(peer, next as TenantId % 2, id, len);
                unreturned += 1;
            } else {
                sender.fabric.send(peer, &Header { id, ..Header::between_peers(Kind::Done) }, None);
            }
            next += 1;
        }
        arrived == script.len() && unreturned == 0
    });
}

pub fn payloads_arrive_intact_and_in_order_also_on_the_loopback(mut rig: Rig) {
    rig.layout.buffer_size = 256 << 10;
    // Around each MTU of RDMA, for the payload alone and with what precedes it, and tcp's
    // thresholds.
    let mtus = [256, 512, 1024, 2048, 4096].map(|mtu| [mtu, mtu - Header::SIZE as u32 - 8]);
    let edges = mtus.as_flattened().iter().chain(&[1, 16_384, 65_536]);
    let mut sizes: Vec<_> = edges.flat_map(|edge| [edge - 1, *edge, edge + 1]).collect();
    sizes.push(rig.layout.buffer_size);
    let mut nodes = rig.pair();
    for (from, to) in [(0, 1), (1, 0), (1, 1)] {
        stream(&mut nodes, from, to, &sizes);
    }
}

pub fn a_stream_for_two_tenants_keeps_its_order(mut rig: Rig) {
    // More in flight than a link takes, and large payloads for small ones to overtake.
    rig.layout = Layout { buffers: 400, buffer_size: 20_000 };
    let sizes = pattern(1).map(|dice| if dice < 16 { 20_000 } else { dice.into() });
    stream(&mut rig.pair(), 0, 1, &Vec::from_iter(sizes.take(600)));
}

pub fn a_dead_peer_gives_buffers_back_and_its_successor_connects(rig: Rig) {
    let [mut survivor, victim] = rig.pair();
    let span = survivor.send(1, 0, 1, 64);
    drop(victim);
    let mut nodes = [survivor, rig.node(1, &rig.key)];
    run_until(&mut nodes, |nodes| nodes[0].seen.contains(&Connected(1)) && are_linked(nodes));
    assert_eq!(nodes[0].seen, [Sent(span), Disconnected(1), Connected(1)]);
    drop(nodes[0].claim(span, 0));
    nodes.iter_mut().for_each(|node| node.seen.clear());
    stream(&mut nodes, 0, 1, &[64; 10]);
}

pub fn a_peer_with_another_key_gets_no_link(rig: Rig) {
    let mut nodes = [rig.node(0, &rig.key), rig.node(1, &ClusterKey::generate())];
    run_until(&mut nodes, |nodes| nodes.iter().all(|node| !node.seen.is_empty()));
    run_for(&mut nodes, Duration::from_millis(300));
    assert_eq!(nodes[0].seen, [Connected(0)]);
    assert_eq!(nodes[1].seen, [Connected(1)]);
}

pub fn a_fault_is_survived(mut rig: Rig) {
    rig.layout.buffer_size = 64 << 10;
    let mut nodes = rig.pair();
    stream(&mut nodes, 0, 1, &[64]);
    for side in [0, 1] {
        let spans = [0, 1, 2].map(|id| nodes[0].send(1, 0, id, 64 << 10));
        nodes[side].fabric.inject_fault();
        run_until(&mut nodes, |nodes| {
            nodes[0].seen.contains(&Connected(1))
                && nodes[1].seen.contains(&Connected(0))
                && are_linked(nodes)
        });
        assert_eq!(
            nodes[0].seen,
            [&spans.map(Sent)[..], &[Disconnected(1), Connected(1)]].concat()
        );
        spans.into_iter().for_each(|span| drop(nodes[0].claim(span, 0)));
        for (_, into) in nodes[1].received() {
            drop(nodes[1].claim(into.unwrap(), 0));
        }
        nodes.iter_mut().for_each(|node| node.seen.clear());
        stream(&mut nodes, 0, 1, &[64; 10]);
    }
    every_posted_buffer_can_be_filled(&mut nodes);
}

pub fn a_fault_in_the_middle_of_a_payload_is_survived(mut rig: Rig) {
    rig.layout.buffer_size = 2 << 20;
    let mut nodes = rig.pair();
    stream(&mut nodes, 0, 1, &[64]);
    // The second has begun to arrive when the first is whole.
    [64, 2 << 20].into_iter().for_each(|len| _ = nodes[0].send(1, 0, 0, len));
    run_until(&mut nodes, |nodes| !nodes[1].received().is_empty());
    nodes[1].fabric.inject_fault();
    run_until(&mut nodes, |nodes| nodes[0].seen.contains(&Connected(1)) && are_linked(nodes));
    for node in &mut nodes {
        for completion in std::mem::take(&mut node.seen) {
            if let Sent(span) | Received { into: Some(span), .. } = completion {
                drop(node.claim(span, 0));
            }
        }
    }
    stream(&mut nodes, 0, 1, &[64]);
    every_posted_buffer_can_be_filled(&mut nodes);
}

fn every_posted_buffer_can_be_filled(nodes: &mut [Node; 2]) {
    (0..4).for_each(|id| _ = nodes[0].send(1, 0, id, 1));
    run_until(nodes, |nodes| nodes[1].received().len() == 4);
    assert!(nodes[1].received().iter().all(|(_, into)| into.is_some()));
}
