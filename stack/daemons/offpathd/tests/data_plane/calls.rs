use std::sync::mpsc::channel;
use std::time::Duration;

use offpath_function::{Buffer, Error, Function, join};

use crate::cluster::{Cluster, ask};

/// `socket` is the engine with no memory in common with its functions or its agent.
const NETWORKS: [&str; 4] = [
    "",
    "network.fabric = 'tcp'",
    "network.channel = 'socket'",
    "network = { local_calls = 'engine', scheduler = 'fcfs', wait = 'sleep' }",
];
const THREE: [&str; 3] = ["client default a", "near default a", "far default b"];
const LONG: Duration = Duration::from_secs(60);

fn numbered(function: &Function, number: u32) -> Buffer {
    function.buffer_with(&number.to_le_bytes()).unwrap()
}

#[test]
fn hundreds_of_calls_are_in_flight_at_once_and_each_gets_its_own_reply() {
    for network in NETWORKS {
        let cluster = Cluster::start(&format!("{network}\ntenants.default.buffers = 4096"), &THREE);
        for name in ["near", "far"] {
            // It answers nothing until it has everything, and then backwards.
            cluster.spawn(name, |function| {
                let held: Vec<_> = (0..600).map(|_| function.recv().unwrap()).collect();
                held.into_iter().rev().for_each(|(request, it)| it.reply(Ok(request.payload)));
                let _ = function.recv();
            });
        }
        let client = cluster.attach("client");
        let targets = ["near", "far"].map(|name| client.resolve(name).unwrap());
        let call = |n: u32| client.call_within(targets[n as usize % 2], numbered(&client, n), LONG);
        for (number, reply) in (0u32..).zip(client.block_on(join((0..1200).map(call))).unwrap()) {
            assert_eq!(*reply.unwrap(), number.to_le_bytes(), "{network}");
        }
        cluster.assert_no_leak(None);
    }
}

#[test]
fn messages_arrive_once_and_in_directive() {
    for (network, name) in NETWORKS.into_iter().flat_map(|it| [(it, "near"), (it, "far")]) {
        let cluster = Cluster::start(network, &THREE);
        let (seen, numbers) = channel();
        cluster.spawn(name, move |function| {
            while let Ok((request, responder)) = function.recv() {
                assert!(!responder.wants_reply() && function.name_of(request.caller) == "client");
                seen.send(request.payload.to_vec()).unwrap();
            }
        });
        let client = cluster.attach("client");
        let target = client.resolve(name).unwrap();
        for batch in 0..30 {
            let sends = (0..100).map(|n| client.send(target, numbered(&client, 100 * batch + n)));
            assert!(client.block_on(join(sends)).unwrap().iter().all(Result::is_ok));
        }
        assert!(numbers.iter().take(3000).eq((0..3000u32).map(u32::to_le_bytes)));
        cluster.assert_no_leak(None);
    }
}

#[test]
fn every_way_to_fail_is_an_explicit_error() {
    for (network, name) in NETWORKS.into_iter().flat_map(|it| [(it, "near"), (it, "far")]) {
        let cluster = Cluster::start(network, &THREE);
        let client = cluster.attach("client");
        assert_eq!(ask(&client, "nobody", b""), Err(Error::UnknownFunction));
        assert_eq!(ask(&client, name, b""), Err(Error::Unavailable));
        cluster.spawn(name, |function| {
            let mut ignored = Vec::new();
            while let Ok((request, responder)) = function.recv() {
                match &request.payload[..] {
                    b"drop" => {}
                    b"ignore" => ignored.push(responder),
                    b"refuse" => responder.reply(Err(Error::Unavailable)),
                    b"die" => return std::mem::forget(request.payload),
                    _ => responder.reply(Ok(request.payload)),
                }
            }
        });
        let ignore = client.buffer_with(b"ignore").unwrap();
        let soon = Duration::from_millis(20);
        let late = client.call_within(client.resolve(name).unwrap(), ignore, soon);
        assert_eq!(late.wait().unwrap_err(), Error::Deadline);
        assert_eq!(ask(&client, name, b"drop"), Err(Error::Failed));
        assert_eq!(ask(&client, name, b"refuse"), Err(Error::Downstream));
        assert_eq!(ask(&client, name, b""), Ok(Vec::new()));
        assert_eq!(ask(&client, name, &[7; 32 << 10]), Ok(vec![7; 32 << 10]));
        assert_eq!(ask(&client, name, &[7; (32 << 10) + 1]), Err(Error::TooLarge));
        assert_eq!(ask(&client, name, b"die"), Err(Error::Failed));
        cluster.assert_no_leak(None);
    }
}

#[test]
fn a_panic_fails_one_request_and_nested_calls_inherit_the_deadline() {
    let cluster = Cluster::start("", &THREE);
    cluster.serve("far", async |function, request| {
        function.buffer_with(&request.time_left().as_secs().to_le_bytes())
    });
    cluster.serve("near", async |function, request| {
        assert!(request.payload.is_empty(), "this panic is part of the test");
        function.sleep(Duration::from_millis(5)).await?;
        function.call(function.resolve("far")?, request.payload).await
    });
    let client = cluster.attach("client");
    assert_eq!(ask(&client, "near", b"panic"), Err(Error::Failed));
    let call = client.call_within(client.resolve("near").unwrap(), Buffer::empty(), LONG);
    let seconds = u64::from_le_bytes(*call.wait().unwrap().first_chunk().unwrap());
    assert!((40..=60).contains(&seconds), "{seconds}");
    cluster.assert_no_leak(None);
}

#[test]
fn calls_nested_back_and_forth_do_not_deadlock_on_one_credit() {
    for network in NETWORKS {
        let cluster = Cluster::start(&format!("{network}\ntenants.default.buffers = 8"), &THREE);
        for (name, other) in [("near", "far"), ("far", "near")] {
            cluster.serve(name, async move |function, mut request| {
                let Some(depth) = request.payload[0].checked_sub(1) else {
                    return Ok(request.payload);
                };
                request.payload[0] = depth;
                function.call(function.resolve(other)?, request.payload).await
            });
        }
        let client = cluster.attach("client");
        let far = client.resolve("far").unwrap();
        let calls =
            (0..3).map(|_| client.call_within(far, client.buffer_with(&[40]).unwrap(), LONG));
        assert!(client.block_on(join(calls)).unwrap().into_iter().all(|it| *it.unwrap() == [0]));
        cluster.assert_no_leak(None);
    }
}

#[test]
fn a_tenant_is_called_only_by_those_that_it_allows() {
    let tenants =
        "tenants = { open = { allow = ['guest'], buffer_size = 64 }, shut = {}, guest = {} }";
    let functions =
        ["guest guest a", "open-a open a", "open-b open b", "shut-a shut a", "shut-b shut b"];
    for network in NETWORKS {
        let cluster = Cluster::start(&format!("{network}\n{tenants}"), &functions);
        ["open-a", "open-b", "shut-a", "shut-b"].into_iter().for_each(|name| cluster.echo(name));
        let guest = cluster.attach("guest");
        for node in ["a", "b"] {
            assert_eq!(ask(&guest, &format!("open-{node}"), b"hi"), Ok(b"hi".into()));
            assert_eq!(ask(&guest, &format!("open-{node}"), &[0; 65]), Err(Error::TooLarge));
            assert_eq!(ask(&guest, &format!("shut-{node}"), b"hi"), Err(Error::Denied));
        }
        assert_eq!(ask(&cluster.attach("open-a"), "guest", b"hi"), Err(Error::Denied));
        cluster.assert_no_leak(None);
    }
}

#[test]
fn a_token_for_another_tenant_or_node_is_refused() {
    let cluster =
        Cluster::start("tenants = { one = {}, two = {} }", &["f one a", "g two a", "h two b"]);
    let (agent, mut token) = cluster.credentials("f");
    (token.tenant, token.function) = (1, 1);
    for token in [token, cluster.credentials("h").1] {
        let error = Function::attach_to(&agent, &token.to_string()).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::PermissionDenied);
    }
}

#[test]
fn replicas_share_the_calls() {
    for name in ["near", "far"] {
        let cluster = Cluster::start("", &THREE);
        for replica in 0..3 {
            cluster.serve(name, async move |function, _| function.buffer_with(&[replica]));
        }
        let client = cluster.attach("client");
        // One that has yet to ask for a request is passed over.
        (0..3).for_each(|last| while ask(&client, name, b"").unwrap() != [last] {});
        let mut answers: Vec<_> = (0..6).map(|_| ask(&client, name, b"").unwrap()[0]).collect();
        answers.sort();
        assert_eq!(answers, [0, 0, 1, 1, 2, 2]);
    }
}
