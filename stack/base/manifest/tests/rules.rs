//! What a manifest resolves to, and the limits that it must keep.

use std::time::Duration;

use offpath_manifest::Class::{Reply, Request};
use offpath_manifest::{Bytes, FabricKind, Mode, Plan, Start, WaitPolicy, parse};
use offpath_os::pace::Wait;

const ONE: &str = "functions.one.command = ['true']";
/// `front` may call `back`, and not the other way round.
const TWO_TENANTS: &str = "
    nodes = ['a', 'b']
    tenants = { back = { allow = ['front'] }, front = {} }
    functions.store = { command = ['true'], tenant = 'back', node = 'b' }
    functions.web = { command = ['true'], tenant = 'front', node = 'a' }
    routes = [{ path = '/', function = 'web' }]
";
const BACK: u16 = 0;
const FRONT: u16 = 1;

fn plan(text: &str) -> Plan {
    parse(text, "app.toml".as_ref()).unwrap().plan().unwrap()
}

#[track_caller]
fn assert_refused(text: &str, cause: &str) {
    let said = parse(text, "app.toml".as_ref()).expect_err(text).to_string();
    assert!(said.contains(cause), "{said}");
}

#[test]
fn a_lone_function_gets_the_only_tenant_and_node_and_no_gateway() {
    let plan = plan(ONE);
    assert_eq!(plan.nodes, ["worker"]);
    assert_eq!(plan.gateway_node, None);
    let tenant = plan.tenant(plan.functions[0].tenant);
    assert_eq!((&*tenant.name, tenant.weight), ("default", 1));
    assert_eq!((tenant.layout.buffers, tenant.layout.buffer_size), (1024, 32 << 10));
}

#[test]
fn among_several_nodes_a_function_must_name_one() {
    let cause = "must be given when there is more than one node; the manifest has `a`, `b`";
    assert_refused(&format!("nodes = ['a', 'b']\n{ONE}"), cause);
}

#[test]
fn a_tenant_has_pools_beside_its_functions_and_the_gateway_that_routes_to_it() {
    let plan = plan(TWO_TENANTS);
    assert_eq!(plan.nodes, ["a", "b", "ingress"]);
    assert_eq!(plan.tenant(FRONT).pools, [0, 2]);
    assert_eq!(plan.tenant(BACK).pools, [1]);
}

#[test]
fn allowing_a_tenant_opens_lanes_for_its_requests_and_their_replies_only() {
    let plan = plan(TWO_TENANTS);
    assert!(plan.may_call(FRONT, BACK) && !plan.may_call(BACK, FRONT));
    assert_eq!(plan.lanes(BACK, 1), [(0, Request)]);
    assert_eq!(plan.lanes(FRONT, 0), [(1, Reply), (2, Request)]);
    assert_eq!(plan.lanes(FRONT, 2), [(0, Reply)]);
}

#[test]
fn a_pool_needs_two_buffers_for_each_lane() {
    let with = |buffers| TWO_TENANTS.replace("front = {}", &format!("front.buffers = {buffers}"));
    assert_eq!(plan(&with(4)).tenant(FRONT).layout.buffers, 4);
    assert_refused(&with(3), "must be at least 4");
}

#[test]
fn each_gateway_worker_has_a_node_unless_the_gateway_is_on_a_worker() {
    let app = format!("{ONE}\nroutes = [{{ path = '/', function = 'one' }}]\n");
    let apart = plan(&format!("{app}gateway.workers.max = 3"));
    assert_eq!(apart.nodes, ["worker", "ingress", "ingress.2", "ingress.3"]);
    assert_eq!(apart.gateway_nodes(), [1, 2, 3]);
    assert!(apart.needs_link(0, 1) && apart.needs_link(2, 0));
    assert!(!apart.needs_link(0, 2) && !apart.needs_link(2, 1));

    let beside = plan(&format!("{app}gateway = {{ node = 'worker', workers.max = 3 }}"));
    assert_eq!(beside.nodes, ["worker"]);
    assert_eq!(beside.gateway_nodes(), [0, 0, 0]);
}

#[test]
fn a_new_gateway_worker_must_not_be_retired_at_once() {
    let with = |low| format!("{ONE}\ngateway.workers = {{ add_above = 80, retire_below = {low} }}");
    assert_eq!(plan(&with(40)).gateway.workers.retire_below, 40);
    assert_refused(&with(41), "at most half of `add_above`, 40");
}

#[test]
fn a_pool_keeps_a_place_for_the_gateway_and_one_for_a_fork_s_standby() {
    let with = |more: &str| format!("functions.one = {{ command = ['true'], {more} }}");
    assert_eq!(plan(&with("replicas = 127")).functions[0].spec.scaling().most(), 127);
    assert_refused(&with("replicas = 128"), "127");
    assert!(plan(&with("start = 'fork', scale.max = 126")).functions[0].spec.is_elastic());
    assert_refused(&with("start = 'fork', scale.max = 127"), "at most 127 instances");
}

#[test]
fn a_function_has_replicas_or_a_scale() {
    let scaled = plan(&format!("{ONE}\nfunctions.one.scale.min = 3"));
    assert_eq!(scaled.functions[0].spec.scaling().most(), 3);
    assert_refused(&format!("{ONE}\nfunctions.one.scale = {{ min = 3, max = 2 }}"), "from 3 to");
    let both = format!("{ONE}\nfunctions.one.scale.min = 3\nfunctions.one.replicas = 2");
    assert_refused(&both, "not both");
}

#[test]
fn routes_may_share_a_path_only_with_different_methods() {
    let with = |first: &str, second: &str| {
        let route = |methods| format!("{{ path = '/', function = 'one', methods = [{methods}] }}");
        format!("{ONE}\nroutes = [{}, {}]", route(first), route(second))
    };
    assert_eq!(plan(&with("'get'", "'POST'")).routes[0].methods, ["GET"]);
    assert_eq!(plan(&with("'GET'", "")).routes.len(), 2);
    assert_refused(&with("'GET', 'PUT'", "'put'"), "an earlier route");
    assert_refused(&with("", "'GET'"), "an earlier route");
}

#[test]
fn a_path_is_absolute_and_ends_at_its_star() {
    for path in ["shop", "/a*/b", "/a?b", "/a b", "/é"] {
        let text = format!("{ONE}\nroutes = [{{ path = '{path}', function = 'one' }}]");
        assert_refused(&text, "must start with `/`");
    }
}

#[test]
fn one_sided_writes_need_a_fabric_that_has_them() {
    let on =
        |fabric| format!("{ONE}\nnetwork = {{ fabric = '{fabric}', transfer = 'write-lock' }}");
    assert_eq!(plan(&on("verbs")).network.fabric, FabricKind::Verbs);
    assert_refused(&on("tcp"), "one-sided writes need");
    assert_refused(&on("doca"), "one-sided writes need");
}

#[test]
fn a_manifest_for_a_bluefield_can_be_checked_anywhere() {
    let with = |network| format!("{ONE}\nnetwork = {{ fabric = 'doca', {network} }}");
    let card = plan(&with("host_pci = '3B:00.0'")).network.host_pci;
    assert_eq!(card.unwrap().to_string(), "0000:3b:00.0");
    assert_refused(&with("dpu_pci = 'mlx5_0'"), "`mlx5_0` is not a PCI address");
    assert_refused(&with("mode = 'on-path', pool_import = 'alias'"), "cannot use an alias key");
}

#[test]
fn the_ingress_has_no_dpu() {
    let network =
        plan(&format!("{ONE}\nnetwork = {{ fabric = 'doca', mode = 'on-path' }}")).network;
    let ingress = network.at_ingress();
    assert_eq!((ingress.fabric, ingress.mode), (FabricKind::Verbs, Mode::OffPath));
}

#[test]
fn a_machine_counts_only_its_own_loops() {
    let plan = plan(TWO_TENANTS);
    assert_eq!(plan.loops(|_| true, |_| true), 5);
    assert_eq!(plan.loops(|_| false, |node| node == 0), 1, "an engine alone on its DPU");
    assert_eq!([true, false].map(|it| WaitPolicy::Auto.resolve(it)), [Wait::Spin, Wait::Yield]);
    assert_eq!(WaitPolicy::Sleep.resolve(true), Wait::Sleep);
}

#[test]
fn keys_keywords_and_units_are_read_in_any_case_and_paths_are_kept() {
    let text = "
        Functions.one = { Command = ['true', 'Arg'], Start = 'WARM' }
        routes = [{ path = '/Shop', function = 'one', deadline = '5M' }]
        gateway.max_head = '2 kib'
    ";
    let plan = plan(text);
    assert_eq!(plan.functions[0].spec.command, ["true", "Arg"]);
    assert_eq!(plan.functions[0].spec.start, Start::Warm);
    assert_eq!(plan.routes[0].path, "/Shop");
    assert_eq!(plan.routes[0].deadline, Duration::from_secs(300));
    assert_eq!(plan.gateway.max_head, Bytes(2048));
}

#[test]
fn a_refusal_points_at_its_line() {
    let text = format!("{ONE}\n[tenants.shop]\nweight = 0\n");
    assert_refused(&text, "app.toml:3:");
    assert_refused(&text, "must be from 1 to 1000000, not 0\n    weight = 0\n");
}

#[test]
fn a_field_s_type_decides_whether_its_case_matters() {
    let text = r#"
        Nodes = [" Near"]
        Network = { Channel = "TCP", Device = "Rxe0" }
        [Tenants.Path]
        [Functions.Env]
        Command = ["true", " Kept "]
        Tenant = "PATH"
        Env = { Node = "Kept", node = "too" }
    "#;
    let manifest = offpath_manifest::parse(text, "app.toml".as_ref()).unwrap();
    let function = &manifest.functions["env"];
    assert_eq!([&function.tenant, &function.node], ["path", "near"]);
    assert_eq!(function.command, ["true", " Kept "]);
    assert_eq!([&function.env["Node"], &function.env["node"]], ["Kept", "too"]);
    assert_eq!(manifest.network.device, "Rxe0");
    assert_eq!(manifest.network.channel, offpath_wire::ChannelKind::Tcp);
}
