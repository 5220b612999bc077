//! `farspan upgrade`: a new worker takes over, and no client notices.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::sync::Mutex;

use farspan_lab::{Node, eventually, farspan, sandbox, tool};
use rustix::process::Signal;

use crate::crowd::{Crowd, call, calls, greet, named};
use crate::rig::{Rig, Setup, TCP, Way};
use crate::traffic::*;

const BOTH: Setup<'_> =
    Setup { node: "threads = 2", forward: "protocol = 'both'", listen: "127.0.0.1:8080", ..TCP };
const WEB: &str = "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:80'\n";

on_every_path!(a_hundred_reloads_and_twenty_upgrades_fail_no_flow);

fn a_hundred_reloads_and_twenty_upgrades_fail_no_flow(way: Way) {
    let (_origin, rig) = (named("127.0.0.1:80", 'a'), Rig::new(way, BOTH, "127.0.0.1:80"));
    let (address, long, seeds) = (rig.address, connect(rig.address), Mutex::new(0..));
    greet(&long).unwrap();
    let transfer = Crowd::start(1, move || {
        pass(&long, &long, &noise(seeds.lock().unwrap().next().unwrap(), 50_000));
        Ok(())
    });
    let streams = Crowd::start(3, move || call(address));
    let client = udp("127.0.0.1:0");
    // Over a trunk, a UDP flow begins again with its exit's new worker, which can cost a datagram.
    let (tries, wait) = if way == Way::Local {
        (1, farspan_lab::PATIENCE)
    } else {
        (80, farspan_lab::PATIENCE / 80)
    };
    client.set_read_timeout(Some(wait)).unwrap();
    let datagrams = Crowd::start(1, move || {
        let ask = |_| client.send_to(b"hello", address).and_then(|_| client.recv(&mut [0])).ok();
        (0..tries).find_map(ask).ok_or(std::io::ErrorKind::TimedOut.into())
    });

    let mut workers = Vec::new();
    for node in rig.nodes.iter().cycle().take(20) {
        for _ in 0..5 {
            node.cli("reload").success();
            streams.go_on(3);
        }
        workers.push(node.worker());
        assert_eq!(node.cli("upgrade --json").json()["pid"], node.worker().0.as_raw_pid());
        assert!(!workers.contains(&node.worker()));
        [&transfer, &streams, &datagrams].iter().for_each(|crowd| crowd.go_on(5));
    }
    assert!(!workers[0].is_gone(), "it carries the long transfer");
    [transfer, streams, datagrams].into_iter().for_each(Crowd::never_failed);
    eventually("the old workers to end", || {
        workers.iter().all(|worker| worker.is_gone()).then_some(())
    });
}

#[test]
fn a_udp_target_sees_the_same_port_after_an_upgrade() {
    sandbox::test(|| {
        for source in ["", "source = '127.0.0.9'"] {
            let (origin, forward) = (
                udp("127.0.0.1:80"),
                &format!("protocol = 'udp'\nlimits = {{ new_flows_per_client = '8/h' }}\n{source}"),
            );
            let rig = Rig::new(Way::Local, Setup { forward, ..BOTH }, "127.0.0.1:80");
            let clients = [(); 8].map(|()| udp("127.0.0.1:0"));
            let egresses = || {
                clients.each_ref().map(|client| {
                    client.send_to(b"hello", rig.address).unwrap();
                    datagram(&origin).1
                })
            };
            let (before, old) = (egresses(), rig.entry().worker());
            rig.entry().edit("8/h", "1/h");
            rig.entry().process().signal(Signal::USR2);
            eventually("the old worker to end", || old.is_gone().then_some(()));
            for (client, egress) in clients.iter().zip(before) {
                origin.send_to(b"unasked", egress).unwrap();
                assert_eq!(datagram(client).0, b"unasked");
            }
            assert_eq!(egresses(), before);
        }
    });
}

#[test]
fn the_binary_on_disk_takes_over_only_once_it_has_proved_healthy() {
    sandbox::test(|| {
        let (_origin, mut node) = (named("127.0.0.1:80", 'a'), Node::new("edge", WEB));
        let (real, link) = (farspan().get_args().last().unwrap().to_owned(), node.path("farspan"));
        std::os::unix::fs::symlink(&real, &link).unwrap();
        node.start_by(tool(link.to_str().unwrap()).arg("run"));
        let install = |script: &str| {
            fs::remove_file(&link).unwrap();
            fs::write(&link, format!("#!/bin/sh\n{script}\n")).unwrap();
            fs::set_permissions(&link, fs::Permissions::from_mode(0o755)).unwrap();
        };
        let (web, old) = (node.address("web"), node.worker());
        let (crowd, stream) = (Crowd::start(2, move || call(web)), connect(web));
        greet(&stream).unwrap();

        install("exit 3");
        node.cli("upgrade").fails(1, &["ended before it was ready", "carries on"]);
        install(&format!("echo the new binary >&2; exec {real:?} \"$@\""));
        let _taken = Origin::on("127.0.0.1:9000");
        node.configure(&format!("{WEB}{}", WEB.replace("web", "other").replace("8080", "9000")));
        node.cli("upgrade").fails(1, &["127.0.0.1:9000", "in use", "carries on"]);
        assert_eq!(node.worker(), old);
        node.process().says("the new binary");

        node.configure(&format!("threads = 5\nmemory_limit = '64MiB'\n{WEB}"));
        node.cli("upgrade").success();
        crowd.go_on(20);
        crowd.never_failed();
        let status = node.status();
        assert_eq!(
            [&status["memory"]["limit"], &status["draining"][0]["pid"]],
            [64 << 20, old.0.as_raw_pid()]
        );
        pass(&stream, &stream, b"still open");
    });
}

#[test]
fn an_old_worker_resets_what_is_left_at_the_drain_timeout() {
    sandbox::test(|| {
        let (rig, origin) =
            Rig::with_origin(Way::Local, Setup { node: "drain_timeout = '300ms'", ..TCP });
        let mut flow = rig.flow(&origin);
        flow[0].write_all(b"unfinished").unwrap();
        rig.entry().cli("upgrade").success();
        flow.iter().for_each(expect_reset);
        chat(&rig.flow(&origin));
    });
}

#[test]
fn an_attached_forward_stays_through_a_reload_and_an_upgrade() {
    sandbox::test(|| {
        let (_origin, rig) =
            (named("127.0.0.1:80", 'a'), Rig::new(Way::ToHub, TCP, "127.0.0.1:80"));
        let attached = rig.entry().background("forward 127.0.0.1:8080 127.0.0.1:80@exit");
        attached.says("the running node forwards");
        for command in ["reload", "upgrade"] {
            let old = rig.entry().worker();
            rig.entry().cli(command).success();
            eventually("the old worker to end", || {
                (command == "reload" || old.is_gone()).then_some(())
            });
            eventually("the service", || rig.entry().status()["services"].get(1).cloned());
            assert_eq!(calls(address("127.0.0.1:8080"), 1), "a");
        }
    });
}
