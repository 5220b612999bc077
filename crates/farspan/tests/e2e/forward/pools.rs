//! Several targets: who gets a flow, and what happens when one fails.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use socket2::SockRef;

use crate::support::*;

const THREE: &str = "['127.0.0.1:81@exit', '127.0.0.1:82@exit', '127.0.0.1:83@exit']";

fn three() -> [LoadGenerator; 3] {
    [("81", 'a'), ("82", 'b'), ("83", 'c')]
        .map(|(port, name)| named_origin(&format!("127.0.0.1:{port}"), name))
}

fn sorted(names: impl IntoIterator<Item = char>) -> String {
    let mut names: Vec<_> = names.into_iter().collect();
    names.sort();
    names.into_iter().collect()
}

/// Waits until the targets are as `expected` says, with `+` for one that is up and `-` otherwise.
#[track_caller]
fn await_states(node: &Node, expected: &str) {
    eventually(&format!("the targets to be {expected}"), || {
        let targets = node.service("test")["targets"].take();
        let states =
            targets.as_array()?.iter().map(|target| if target["up"] == true { '+' } else { '-' });
        states.eq(expected.chars()).then_some(())
    });
}

#[lab::test(ToSpoke)]
fn round_robin_follows_the_weights_and_spares_the_backup(topology: Topology) {
    let _origins = three();
    let to = "[{ target = '127.0.0.1:81@exit', weight = 3 }, '127.0.0.1:82@exit', { target = '127.0.0.1:83@exit', backup = true }]";
    let testbed = Testbed::pool(
        topology,
        ForwardOptions {
            forward: "protocol = 'both'\nbalance = 'round-robin'",
            listen: "127.0.0.1:8080",
            ..TCP
        },
        to,
    );
    assert_eq!(sorted(origins_of_new_flows(testbed.address, 8).chars()), "aaaaaabb");
    let clients = [(); 8].map(|()| udp("127.0.0.1:0"));
    let answers = || clients.each_ref().map(|client| origin_of_datagram(client, testbed.address));
    assert_eq!(sorted(answers()), "aaaaaabb");
    assert_eq!(answers(), answers(), "a UDP flow keeps its target");
}

#[lab::test(ToSpoke)]
fn least_flows_fills_the_emptiest_target(topology: Topology) {
    let _origins = three();
    let testbed = Testbed::pool(topology, TCP, THREE);
    let open = |_| {
        let stream = connect(testbed.address);
        (origin_of(&stream).unwrap(), stream)
    };
    let mut flows: Vec<_> = (0..9).map(open).collect();
    assert_eq!(sorted(flows.iter().map(|flow| flow.0)), "aaabbbccc");
    flows.retain(|(name, _)| *name != 'b');
    testbed.entry().await_ended("test", "finished", 3);
    assert_eq!(sorted([0, 1, 2].map(open).map(|flow| flow.0)), "bbb");
}

#[lab::test]
fn client_hash_keeps_each_client_and_moves_few_when_the_pool_grows() {
    let _origins = three();
    let _fourth = named_origin("127.0.0.1:84", 'd');
    let mut testbed = Testbed::pool(
        Local,
        ForwardOptions { forward: "balance = 'client-hash'", listen: "127.0.0.1:8080", ..TCP },
        THREE,
    );
    let address = testbed.address;
    let reach =
        |host| origin_of(&connect_from(&format!("127.0.1.{host}:0"), address).unwrap()).unwrap();
    let census = || (1..=200).map(reach).collect::<String>();
    let before = census();
    testbed.nodes[0].start();
    assert_eq!(census(), before);

    testbed.entry().edit("to = [", "to = ['127.0.0.1:84', ");
    testbed.entry().reload();
    let after = census();
    assert!(before.chars().zip(after.chars()).all(|(old, new)| new == old || new == 'd'));
    assert!("abcd".chars().all(|name| (30..70).contains(&after.matches(name).count())), "{after}");
}

#[lab::test]
fn fastest_prefers_the_near_target() {
    let far = Host::create();
    let link = EmulatedLink::new(
        [&Host::current(), &far],
        LinkParams::new(Duration::from_millis(500), 100.0),
    );
    let _origins =
        [far.within(|| named_origin("0.0.0.0:80", 'f')), named_origin("127.0.0.1:80", 'n')];
    let to = format!("['{}:80', '127.0.0.1:80']", link.addresses[1]);
    let testbed =
        Testbed::pool(Local, ForwardOptions { forward: "balance = 'fastest'", ..TCP }, &to);
    assert_eq!(
        sorted(origins_of_new_flows(testbed.address, 2).chars()),
        "fn",
        "each is timed once"
    );
    assert!(origins_of_new_flows(testbed.address, 20).matches('n').count() >= 19);
}

#[lab::test(Local, ToSpoke)]
fn a_flow_passes_over_dead_targets_with_its_first_bytes(topology: Topology) {
    let origin = Origin::on("127.0.0.1:83");
    let datagrams = udp("127.0.0.1:83");
    let testbed = Testbed::pool(topology, TCP, THREE);
    let mut client = connect(testbed.address);
    let data = random_bytes(1, 60_000);
    client.write_all(&data).unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();
    let mut received = Vec::new();
    origin.accept().read_to_end(&mut received).unwrap();
    assert!(received == data);
    let record = testbed.entry().record("finished");
    assert!(
        record["bytes_up"] == data.len() && record["target"].as_str().unwrap().contains(":83"),
        "{record}"
    );
    assert_eq!(testbed.entry().records().len(), 1);
    drop(testbed);

    let testbed = Testbed::pool(topology, UDP, THREE);
    udp("127.0.0.1:0").send_to(b"only once", testbed.address).unwrap();
    assert_eq!(datagram(&datagrams).0, b"only once");
}

#[lab::test]
fn a_flow_passes_over_a_silent_target() {
    let silent = Origin::on("127.0.0.1:81");
    let _other = named_origin("127.0.0.1:82", 'b');
    SockRef::from(&silent.listener).listen(0).unwrap();
    let _backlog = TcpStream::connect(silent.address).unwrap();
    assert_eq!(origins_of_new_flows(Testbed::pool(Local, TCP, THREE).address, 1), "b");
}

#[lab::test(Local, ToSpoke)]
fn killing_one_of_three_origins_fails_no_new_flow(topology: Topology) {
    let [_a, b, _c] = three();
    let testbed = Testbed::pool(topology, TCP, THREE);
    let address = testbed.address;
    let clients = ClosedLoop::start(8, move || origin_of_new_flow(address));
    clients.await_rounds(60);
    drop(b);
    let killed = Instant::now();
    clients.await_rounds(300);
    let _b = named_origin("127.0.0.1:82", 'b');
    wait_until("the origin to be used again", || origin_of_new_flow(address).unwrap() == 'b');
    let failures = clients.stop();
    assert!(failures.iter().all(|(start, _)| *start < killed), "{failures:?}");
}

#[lab::test(Local, ToSpoke)]
fn checks_move_flows_to_the_backup_and_back(topology: Topology) {
    let forward =
        "health = { interval = '50ms', timeout = '20s', send = 'ping', expect = 'aping' }";
    let to = "['127.0.0.1:81@exit', { target = '127.0.0.1:82@exit', backup = true }]";
    let main = named_origin("127.0.0.1:81", 'a');
    let backup = named_origin("127.0.0.1:82", 'a');
    let testbed = Testbed::pool(topology, ForwardOptions { forward, ..TCP }, to);
    let port = || {
        let stream = connect(testbed.address);
        origin_of(&stream).unwrap();
        let targets = testbed.entry().service("test")["targets"].take();
        let flows = [0, 1].map(|index| targets[index]["flows"].as_u64().unwrap());
        drop(stream);
        wait_until("the flow to end", || testbed.entry().service("test")["flows"] == 0);
        flows
    };
    assert_eq!(port(), [1, 0]);

    // The target still accepts connections, so only its reply shows that it is unhealthy.
    drop(main);
    let unhealthy = Origin::on("127.0.0.1:81");
    (0..2).for_each(|_| _ = unhealthy.accept().write_all(&[b'?'; 20_000]));
    testbed.entry().process().await_log("is down");
    await_states(testbed.entry(), "-+");
    assert_eq!(port(), [0, 1]);
    assert_eq!(testbed.entry().service("test")["state"], "degraded");

    drop((unhealthy, backup));
    let _main = named_origin("127.0.0.1:81", 'a');
    await_states(testbed.entry(), "+-");
    assert_eq!(port(), [1, 0]);
}

#[lab::test(Local, ToSpoke)]
fn checks_find_a_udp_target_that_is_gone(topology: Topology) {
    let _a = named_origin("127.0.0.1:81", 'a');
    let _silent = udp("127.0.0.1:82");
    let forward = "protocol = 'udp'\nhealth = { interval = '50ms', timeout = '1s' }";
    let testbed = Testbed::pool(topology, ForwardOptions { forward, ..UDP }, THREE);
    await_states(testbed.entry(), "++-");
    testbed.entry().edit("timeout = '1s'", "timeout = '1s', expect = 'a'");
    testbed.entry().reload();
    await_states(testbed.entry(), "+--");
}

#[lab::test]
fn a_name_with_several_addresses_is_a_pool_that_follows_dns() {
    let _origins = [('2', 'a'), ('3', 'b'), ('4', 'c')]
        .map(|(host, name)| named_origin(&format!("127.0.0.{host}:80"), name));
    let server = dnsmasq(&["pool.test,127.0.0.2,::1,1", "pool.test,127.0.0.3,1"]);
    let _shared_by_both = named_origin("[::1]:80", 'x');
    let testbed = Testbed::new(
        Local,
        ForwardOptions { forward: "balance = 'round-robin'", ..TCP },
        "pool.test:80",
    );
    await_states(testbed.entry(), "++");
    assert_eq!(sorted(origins_of_new_flows(testbed.address, 4).chars()), "aabb");
    drop(server);
    let _server = dnsmasq(&["pool.test,127.0.0.3,1", "pool.test,127.0.0.4,1"]);
    wait_until("the new addresses", || {
        sorted(origins_of_new_flows(testbed.address, 4).chars()) == "bbcc"
    });
}

#[lab::test]
fn a_pool_follows_the_hosts_file_too() {
    let _origins = [('2', 'a'), ('3', 'b'), ('4', 'c')]
        .map(|(host, name)| named_origin(&format!("127.0.0.{host}:80"), name));
    sandbox::overlay("/etc/hosts", "127.0.0.2 pool.test\n127.0.0.3 pool.test\n");
    let options = ForwardOptions { forward: "balance = 'round-robin'", ..TCP };
    let testbed = Testbed::new(Local, options, "pool.test:80");
    await_states(testbed.entry(), "++");
    std::fs::write("/etc/hosts", "127.0.0.3 pool.test\n127.0.0.4 pool.test\n").unwrap();
    wait_until("the new addresses", || {
        sorted(origins_of_new_flows(testbed.address, 4).chars()) == "bbcc"
    });
}
