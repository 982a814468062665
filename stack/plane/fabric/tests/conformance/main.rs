//! One suite for every fabric, in every variant. Those on verbs need an RDMA device, and so are
//! ignored by default; the tests of the vm target run them in a guest. Those for a BlueField
//! run there against each stand-in for it.

mod copies;
mod rig;
mod suite;

use offpath_manifest::FabricKind::{Doca, Soft, Tcp, Verbs};
use offpath_manifest::Mode::{OffPath, OnPath};
use offpath_manifest::Transfer::{Send, WriteCopy, WriteCopyCold, WriteLock};

macro_rules! conform {
    ($($(#[$mark:meta])? $name:ident: $variant:expr $(, cores: $cores:literal)?;)*) => {$(
        mod $name {
            use super::*;

            conform! { @ rig::Rig::new($variant)$(.with_cores($cores))?, [$($mark)?],
                payloads_arrive_intact_and_in_order_also_on_the_loopback
                a_stream_for_two_tenants_keeps_its_order
                a_dead_peer_gives_buffers_back_and_its_successor_connects
                a_peer_with_another_key_gets_no_link
            }
        }
    )*};
    (@ $rig:expr, $marks:tt, $($test:ident)*) => { $(conform!(@@ $rig, $marks, $test);)* };
    (@@ $rig:expr, [$($mark:meta)?], $test:ident) => {
        #[test]
        $(#[$mark])?
        fn $test() {
            suite::$test($rig);
        }
    };
}

conform! {
    soft: (Soft, OffPath, Send);
    soft_on_path: (Soft, OnPath, Send);
    soft_write_copy: (Soft, OffPath, WriteCopy);
    soft_write_copy_cold: (Soft, OffPath, WriteCopyCold);
    soft_write_lock: (Soft, OffPath, WriteLock);
    soft_write_lock_on_path: (Soft, OnPath, WriteLock);
    soft_on_a_thread: (Soft, OffPath, Send), cores: 2;
    soft_write_lock_on_path_on_a_thread: (Soft, OnPath, WriteLock), cores: 2;
    tcp: (Tcp, OffPath, Send);
    tcp_on_a_thread: (Tcp, OffPath, Send), cores: 2;
    tcp_on_path: (Tcp, OnPath, Send);
    #[ignore = "needs an RDMA device"] verbs: (Verbs, OffPath, Send);
    #[ignore = "needs an RDMA device"] verbs_on_a_thread: (Verbs, OffPath, Send), cores: 2;
    #[ignore = "needs an RDMA device"] verbs_on_path: (Verbs, OnPath, Send);
    #[ignore = "needs an RDMA device"] verbs_write_copy: (Verbs, OffPath, WriteCopy);
    #[ignore = "needs an RDMA device"] verbs_write_lock: (Verbs, OffPath, WriteLock);
    #[ignore = "needs a BlueField"] bluefield: (Doca, OffPath, Send);
    #[ignore = "needs a BlueField"] bluefield_on_a_thread: (Doca, OffPath, Send), cores: 2;
    #[ignore = "needs a BlueField and DOCA"] bluefield_dma: (Doca, OnPath, Send);
}

#[test]
#[ignore = "needs a BlueField"]
fn bluefield_loses_no_buffer_of_its_host_s_to_a_queue_pair_in_error() {
    suite::a_fault_is_survived(rig::Rig::new((Doca, OffPath, Send)));
}

#[test]
#[ignore = "needs an RDMA device"]
fn one_active_queue_pair_is_enough_for_all_tenants() {
    let mut rig = rig::Rig::new((Verbs, OffPath, Send));
    rig.network.active_queue_pairs = 1;
    suite::a_stream_for_two_tenants_keeps_its_order(rig);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_queue_pair_in_error_is_replaced_and_loses_no_buffer() {
    for transfer in [Send, WriteCopy, WriteLock] {
        suite::a_fault_is_survived(rig::Rig::new((Verbs, OffPath, transfer)));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_buffer_that_a_failed_queue_pair_was_filling_is_posted_again() {
    suite::a_fault_in_the_middle_of_a_payload_is_survived(rig::Rig::new((Verbs, OffPath, Send)));
}
