//! `farspan upgrade`: a new worker takes over, and no client notices.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::sync::Mutex;

use rustix::process::Signal;

use crate::support::*;

const BOTH: ForwardOptions<'_> = ForwardOptions {
    node: "threads = 2",
    forward: "protocol = 'both'",
    listen: "127.0.0.1:8080",
    ..TCP
};
const WEB: &str = "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:80'\n";

#[lab::test(Local, ToHub, ToSpoke, Transit)]
fn repeated_reloads_and_upgrades_fail_no_flow(topology: Topology) {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let testbed = Testbed::new(topology, BOTH, "127.0.0.1:80");
    let address = testbed.address;
    let long = connect(testbed.address);
    let seeds = Mutex::new(0..);
    origin_of(&long).unwrap();
    let transfer = ClosedLoop::start(1, move || {
        assert_delivers(&long, &long, &random_bytes(seeds.lock().unwrap().next().unwrap(), 50_000));
        Ok(())
    });
    let streams = ClosedLoop::start(3, move || origin_of_new_flow(address));
    let client = udp("127.0.0.1:0");
    // Over a trunk, a UDP flow begins again with its exit's new worker, which can cost a datagram.
    let (tries, wait) = if topology == Local { (1, TIMEOUT) } else { (80, TIMEOUT / 80) };
    client.set_read_timeout(Some(wait)).unwrap();
    let datagrams = ClosedLoop::start(1, move || {
        let ask = |_| client.send_to(b"hello", address).and_then(|_| client.recv(&mut [0])).ok();
        (0..tries).find_map(ask).ok_or(std::io::ErrorKind::TimedOut.into())
    });

    let mut workers = Vec::new();
    for node in testbed.nodes.iter().cycle().take(6) {
        for _ in 0..3 {
            node.reload();
            streams.await_rounds(3);
        }
        workers.push(node.worker());
        assert_eq!(node.cli("upgrade --json").json()["pid"], node.worker().0.as_raw_pid());
        assert!(!workers.contains(&node.worker()));
        [&transfer, &streams, &datagrams].iter().for_each(|clients| clients.await_rounds(5));
    }
    assert!(!workers[0].is_gone(), "it carries the long transfer");
    [transfer, streams, datagrams].into_iter().for_each(ClosedLoop::assert_no_failures);
    wait_until("the old workers to end", || workers.iter().all(|worker| worker.is_gone()));
}

#[lab::test]
fn a_udp_target_sees_the_same_port_after_an_upgrade() {
    for source in ["", "source = '127.0.0.9'"] {
        let origin = udp("127.0.0.1:80");
        let forward =
            &format!("protocol = 'udp'\nlimits = {{ new_flows_per_client = '8/h' }}\n{source}");
        let testbed = Testbed::new(Local, ForwardOptions { forward, ..BOTH }, "127.0.0.1:80");
        let clients = [(); 8].map(|()| udp("127.0.0.1:0"));
        let egresses = || {
            clients.each_ref().map(|client| {
                client.send_to(b"hello", testbed.address).unwrap();
                datagram(&origin).1
            })
        };
        let before = egresses();
        let old = testbed.entry().worker();
        testbed.entry().edit("8/h", "1/h");
        testbed.entry().process().signal(Signal::USR2);
        wait_until("the old worker to end", || old.is_gone());
        for (client, egress) in clients.iter().zip(before) {
            origin.send_to(b"unasked", egress).unwrap();
            assert_eq!(datagram(client).0, b"unasked");
        }
        assert_eq!(egresses(), before);
    }
}

#[lab::test]
fn the_binary_on_disk_takes_over_only_once_it_has_proved_healthy() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let mut node = Node::new("edge", WEB);
    let real = farspan().get_args().last().unwrap().to_owned();
    let link = node.path("farspan");
    std::os::unix::fs::symlink(&real, &link).unwrap();
    node.start_by(tool(link.to_str().unwrap()).arg("run"));
    let install = |script: &str| {
        fs::remove_file(&link).unwrap();
        fs::write(&link, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(&link, fs::Permissions::from_mode(0o755)).unwrap();
    };
    let web = node.address("web");
    let old = node.worker();
    let clients = ClosedLoop::start(2, move || origin_of_new_flow(web));
    let stream = connect(web);
    origin_of(&stream).unwrap();

    install("exit 3");
    node.cli("upgrade").fails(1, &["ended before it was ready", "carries on"]);
    install(&format!("echo the new binary >&2; exec {real:?} \"$@\""));
    let _taken = Origin::on("127.0.0.1:9000");
    node.configure(&format!("{WEB}{}", WEB.replace("web", "other").replace("8080", "9000")));
    node.cli("upgrade").fails(1, &["127.0.0.1:9000", "in use", "carries on"]);
    assert_eq!(node.worker(), old);
    node.process().await_log("the new binary");

    node.configure(&format!("threads = 5\nmemory_limit = '64MiB'\n{WEB}"));
    node.upgrade();
    clients.await_rounds(20);
    clients.assert_no_failures();
    let status = node.status();
    assert_eq!(
        [&status["memory"]["limit"], &status["draining"][0]["pid"]],
        [64 << 20, old.0.as_raw_pid()]
    );
    assert_delivers(&stream, &stream, b"still open");
}

#[lab::test]
fn an_old_worker_resets_what_is_left_at_the_drain_timeout() {
    let (testbed, origin) =
        Testbed::with_origin(Local, ForwardOptions { node: "drain_timeout = '300ms'", ..TCP });
    let mut flow = testbed.flow(&origin);
    flow[0].write_all(b"unfinished").unwrap();
    testbed.entry().upgrade();
    flow.iter().for_each(expect_reset);
    ping_pong(&testbed.flow(&origin));
}

#[lab::test]
fn an_attached_forward_stays_through_a_reload_and_an_upgrade() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let testbed = Testbed::new(ToHub, TCP, "127.0.0.1:80");
    let attached = testbed.entry().background("forward 127.0.0.1:8080 127.0.0.1:80@exit");
    attached.await_log("the running node forwards");
    for command in ["reload", "upgrade"] {
        let old = testbed.entry().worker();
        testbed.entry().cli(command).success();
        wait_until("the old worker to end", || command == "reload" || old.is_gone());
        eventually("the service", || testbed.entry().status()["services"].get(1).cloned());
        assert_eq!(origins_of_new_flows(address("127.0.0.1:8080"), 1), "a");
    }
}
