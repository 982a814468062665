use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use offpath_manifest::FabricKind::{Soft, Tcp};
use offpath_manifest::Mode::{OffPath, OnPath};
use offpath_manifest::Transfer::{Send, WriteCopy, WriteLock};

use crate::rig::{Rig, pattern, run_until};

/// In how many places of this process's memory the first 64 bytes of `pattern(seed)` lie. A file
/// that is mapped twice counts once.
fn copies(seed: u32) -> usize {
    let memory = File::open("/proc/self/mem").unwrap();
    let mut places = std::collections::HashSet::new();
    for line in fs::read_to_string("/proc/self/maps").unwrap().lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        let hex = |text| u64::from_str_radix(text, 16).unwrap();
        let (start, end) = fields[0].split_once('-').map(|(a, b)| (hex(a), hex(b))).unwrap();
        if !fields[1].starts_with("rw") {
            continue;
        }
        let mut bytes = vec![0; (end - start) as usize];
        let _ = memory.read_exact_at(&mut bytes, start);
        let first = pattern(seed).next();
        for at in (0..bytes.len() - 63).filter(|at| Some(bytes[*at]) == first) {
            if bytes[at..at + 64].iter().copied().eq(pattern(seed).take(64)) {
                let base = if fields[1].ends_with('s') { hex(fields[2]) } else { start };
                places.insert((fields[4].to_owned(), base + at as u64));
            }
        }
        // Or a later part of the search would find this one's copy.
        bytes.fill(0);
        std::hint::black_box(&bytes);
    }
    places.len()
}

#[test]
fn a_soft_crossing_copies_the_payload_once_and_each_variant_as_often_as_it_says() {
    let variants = [
        ((Soft, OffPath, Send), 1),
        ((Soft, OffPath, WriteLock), 1),
        ((Soft, OffPath, WriteCopy), 2),
        ((Soft, OnPath, Send), 3),
        // Through its staging buffer; the kernel's copies are out of sight.
        ((Tcp, OffPath, Send), 2),
    ];
    for (seed, (variant, expected)) in (71..).zip(variants) {
        let rig = Rig::new(variant);
        let mut nodes = rig.pair();
        nodes[1].post(0);
        assert_eq!(copies(seed), 0);
        nodes[0].send(1, 0, seed, 4096);
        run_until(&mut nodes, |nodes| nodes[1].received().len() == 1);
        assert_eq!(copies(seed) - 1, expected, "{variant:?}");
    }
}

#[test]
fn soft_delivers_nothing_from_a_buffer_that_was_reclaimed_under_it() {
    for transfer in [Send, WriteCopy, WriteLock] {
        let rig = Rig::new((Soft, OffPath, transfer));
        let mut nodes = rig.pair();
        (0..2).for_each(|_| nodes[1].post(0));
        nodes[0].send(1, 0, 1, 64);
        nodes[0].holders[0].pool().reclaim(|_| true);
        nodes[0].send(1, 0, 2, 64);
        run_until(&mut nodes, |nodes| nodes[1].received().len() == 2);
        let arrived: Vec<_> = nodes[1].received().iter().map(|(_, into)| into.is_some()).collect();
        assert_eq!(arrived, [false, true]);
    }
}
