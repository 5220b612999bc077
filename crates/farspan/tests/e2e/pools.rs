//! Several targets: who gets a flow, and what happens when one fails.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use farspan_lab::{Cable, Host, Node, Shape, eventually, sandbox};
use socket2::SockRef;

use crate::crowd::{Crowd, ask, call, calls, greet, named};
use crate::names::dnsmasq;
use crate::rig::{Rig, Setup, TCP, UDP, Way};
use crate::traffic::*;

const THREE: &str = "['127.0.0.1:81@exit', '127.0.0.1:82@exit', '127.0.0.1:83@exit']";

on_every_path!(
    round_robin_follows_the_weights_and_spares_the_backup,
    least_flows_fills_the_emptiest_target,
    a_flow_passes_over_dead_targets_with_its_first_bytes,
    killing_one_of_three_origins_fails_no_new_flow,
    checks_move_flows_to_the_backup_and_back,
    checks_find_a_udp_target_that_is_gone,
);

fn three() -> [farspan_lab::load::Load; 3] {
    [("81", 'a'), ("82", 'b'), ("83", 'c')]
        .map(|(port, name)| named(&format!("127.0.0.1:{port}"), name))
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
        let states = targets.as_array()?.iter().map(|it| if it["up"] == true { '+' } else { '-' });
        states.eq(expected.chars()).then_some(())
    });
}

fn round_robin_follows_the_weights_and_spares_the_backup(way: Way) {
    let _origins = three();
    let to = "[{ target = '127.0.0.1:81@exit', weight = 3 }, '127.0.0.1:82@exit', { target = '127.0.0.1:83@exit', backup = true }]";
    let rig = Rig::pool(
        way,
        Setup {
            forward: "protocol = 'both'\nbalance = 'round-robin'",
            listen: "127.0.0.1:8080",
            ..TCP
        },
        to,
    );
    assert_eq!(sorted(calls(rig.address, 8).chars()), "aaaaaabb");
    let clients = [(); 8].map(|()| udp("127.0.0.1:0"));
    let answers = || clients.each_ref().map(|client| ask(client, rig.address));
    assert_eq!(sorted(answers()), "aaaaaabb");
    assert_eq!(answers(), answers(), "a UDP flow keeps its target");
}

fn least_flows_fills_the_emptiest_target(way: Way) {
    let (_origins, rig) = (three(), Rig::pool(way, TCP, THREE));
    let open = |_| {
        let stream = connect(rig.address);
        (greet(&stream).unwrap(), stream)
    };
    let mut flows: Vec<_> = (0..9).map(open).collect();
    assert_eq!(sorted(flows.iter().map(|flow| flow.0)), "aaabbbccc");
    flows.retain(|(name, _)| *name != 'b');
    rig.entry().await_ended("test", "finished", 3);
    assert_eq!(sorted([0, 1, 2].map(open).map(|flow| flow.0)), "bbb");
}

#[test]
fn client_hash_keeps_each_client_and_moves_few_when_the_pool_grows() {
    sandbox::test(|| {
        let (_origins, _fourth) = (three(), named("127.0.0.1:84", 'd'));
        let mut rig = Rig::pool(
            Way::Local,
            Setup { forward: "balance = 'client-hash'", listen: "127.0.0.1:8080", ..TCP },
            THREE,
        );
        let address = rig.address;
        let reach =
            |host| greet(&connect_from(&format!("127.0.1.{host}:0"), address).unwrap()).unwrap();
        let census = || (1..=200).map(reach).collect::<String>();
        let before = census();
        rig.nodes[0].start();
        assert_eq!(census(), before);

        rig.entry().edit("to = [", "to = ['127.0.0.1:84', ");
        rig.entry().cli("reload").success();
        let after = census();
        assert!(before.chars().zip(after.chars()).all(|(old, new)| new == old || new == 'd'));
        assert!(
            "abcd".chars().all(|name| (30..70).contains(&after.matches(name).count())),
            "{after}"
        );
    });
}

#[test]
fn fastest_prefers_the_near_target() {
    sandbox::test(|| {
        let far = Host::boot();
        let cable =
            Cable::lay([&Host::current(), &far], Shape::new(Duration::from_millis(500), 100.0));
        let _origins = [far.within(|| named("0.0.0.0:80", 'f')), named("127.0.0.1:80", 'n')];
        let to = format!("['{}:80', '127.0.0.1:80']", cable.addresses[1]);
        let rig = Rig::pool(Way::Local, Setup { forward: "balance = 'fastest'", ..TCP }, &to);
        assert_eq!(sorted(calls(rig.address, 2).chars()), "fn", "each is timed once");
        assert!(calls(rig.address, 20).matches('n').count() >= 19);
    });
}

fn a_flow_passes_over_dead_targets_with_its_first_bytes(way: Way) {
    let (origin, datagrams) = (Origin::on("127.0.0.1:83"), udp("127.0.0.1:83"));
    let rig = Rig::pool(way, TCP, THREE);
    let (mut client, data) = (connect(rig.address), noise(1, 60_000));
    client.write_all(&data).unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();
    let mut received = Vec::new();
    origin.accept().read_to_end(&mut received).unwrap();
    assert!(received == data);
    let record = rig.entry().record("finished");
    assert!(
        record["bytes_up"] == data.len() && record["target"].as_str().unwrap().contains(":83"),
        "{record}"
    );
    assert_eq!(rig.entry().records().len(), 1);
    drop(rig);

    let rig = Rig::pool(way, UDP, THREE);
    udp("127.0.0.1:0").send_to(b"only once", rig.address).unwrap();
    assert_eq!(datagram(&datagrams).0, b"only once");
}

#[test]
fn a_flow_passes_over_a_silent_target() {
    sandbox::test(|| {
        let (silent, _other) = (Origin::on("127.0.0.1:81"), named("127.0.0.1:82", 'b'));
        SockRef::from(&silent.listener).listen(0).unwrap();
        let _backlog = TcpStream::connect(silent.address).unwrap();
        assert_eq!(calls(Rig::pool(Way::Local, TCP, THREE).address, 1), "b");
    });
}

fn killing_one_of_three_origins_fails_no_new_flow(way: Way) {
    let ([_a, b, _c], rig) = (three(), Rig::pool(way, TCP, THREE));
    let address = rig.address;
    let crowd = Crowd::start(8, move || call(address));
    crowd.go_on(300);
    drop(b);
    let killed = Instant::now();
    crowd.go_on(1500);
    let _b = named("127.0.0.1:82", 'b');
    eventually("the origin to be used again", || (call(address).unwrap() == 'b').then_some(()));
    let failures = crowd.stop();
    assert!(failures.iter().all(|(start, _)| *start < killed), "{failures:?}");
}

fn checks_move_flows_to_the_backup_and_back(way: Way) {
    let forward =
        "health = { interval = '50ms', timeout = '20s', send = 'ping', expect = 'aping' }";
    let to = "['127.0.0.1:81@exit', { target = '127.0.0.1:82@exit', backup = true }]";
    let (main, backup) = (named("127.0.0.1:81", 'a'), named("127.0.0.1:82", 'a'));
    let rig = Rig::pool(way, Setup { forward, ..TCP }, to);
    let port = || {
        let stream = connect(rig.address);
        greet(&stream).unwrap();
        let targets = rig.entry().service("test")["targets"].take();
        let flows = [0, 1].map(|index| targets[index]["flows"].as_u64().unwrap());
        drop(stream);
        eventually("the flow to end", || (rig.entry().service("test")["flows"] == 0).then_some(()));
        flows
    };
    assert_eq!(port(), [1, 0]);

    // It still accepts, so only its reply shows that it is ill.
    drop(main);
    let ill = Origin::on("127.0.0.1:81");
    (0..2).for_each(|_| _ = ill.accept().write_all(&[b'?'; 20_000]));
    rig.entry().process().says("is down");
    await_states(rig.entry(), "-+");
    assert_eq!(port(), [0, 1]);
    assert_eq!(rig.entry().service("test")["state"], "degraded");

    drop((ill, backup));
    let _main = named("127.0.0.1:81", 'a');
    await_states(rig.entry(), "+-");
    assert_eq!(port(), [1, 0]);
}

fn checks_find_a_udp_target_that_is_gone(way: Way) {
    let (_a, _silent) = (named("127.0.0.1:81", 'a'), udp("127.0.0.1:82"));
    let forward = "protocol = 'udp'\nhealth = { interval = '50ms', timeout = '1s' }";
    let rig = Rig::pool(way, Setup { forward, ..UDP }, THREE);
    await_states(rig.entry(), "++-");
    rig.entry().edit("timeout = '1s'", "timeout = '1s', expect = 'a'");
    rig.entry().cli("reload").success();
    await_states(rig.entry(), "+--");
}

#[test]
fn a_name_with_several_addresses_is_a_pool_that_follows_dns() {
    sandbox::test(|| {
        let _origins = [('2', 'a'), ('3', 'b'), ('4', 'c')]
            .map(|(host, name)| named(&format!("127.0.0.{host}:80"), name));
        let server = dnsmasq(&["pool.test,127.0.0.2,::1,1", "pool.test,127.0.0.3,1"]);
        let _shared_by_both = named("[::1]:80", 'x');
        let rig = Rig::new(
            Way::Local,
            Setup { forward: "balance = 'round-robin'", ..TCP },
            "pool.test:80",
        );
        await_states(rig.entry(), "++");
        assert_eq!(sorted(calls(rig.address, 4).chars()), "aabb");
        drop(server);
        let _server = dnsmasq(&["pool.test,127.0.0.3,1", "pool.test,127.0.0.4,1"]);
        eventually("the new addresses", || {
            (sorted(calls(rig.address, 4).chars()) == "bbcc").then_some(())
        });
    });
}

#[test]
fn a_pool_follows_the_hosts_file_too() {
    sandbox::test(|| {
        let _origins = [('2', 'a'), ('3', 'b'), ('4', 'c')]
            .map(|(host, name)| named(&format!("127.0.0.{host}:80"), name));
        sandbox::overlay("/etc/hosts", "127.0.0.2 pool.test\n127.0.0.3 pool.test\n");
        let setup = Setup { forward: "balance = 'round-robin'", ..TCP };
        let rig = Rig::new(Way::Local, setup, "pool.test:80");
        await_states(rig.entry(), "++");
        std::fs::write("/etc/hosts", "127.0.0.3 pool.test\n127.0.0.4 pool.test\n").unwrap();
        eventually("the new addresses", || {
            (sorted(calls(rig.address, 4).chars()) == "bbcc").then_some(())
        });
    });
}
