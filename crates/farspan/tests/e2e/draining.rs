//! Workers that drain on a public node, whose peer behind NAT can dial only the newest.

use std::time::Duration;

use farspan_lab::peers::nginx_http;
use farspan_lab::{LISTENS, Node, Shape, World, eventually, form_mesh, sandbox};

use crate::crowd::{Crowd, call, greet, named};
use crate::rig::HUB;
use crate::traffic::*;

const FORWARD: &str =
    "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:80@exit'";
const EXIT: &str = "[mesh]\nexpose = '127.0.0.1:80'";
const PUBLISH: &str = "[[publish]]\nname = 'app'\non = 'entry:20000'\nto = '127.0.0.1:80'";

fn long_link() -> Shape {
    Shape::new(Duration::from_millis(282), 100.0)
}

fn far_apart() -> World {
    let entry = format!("{LISTENS}\ntransit = false\naccept_publish = '20000'\n{FORWARD}");
    World::new(
        &[("entry", &entry), ("exit", &format!("{EXIT}\n{PUBLISH}"))],
        &[([0, 1], long_link())],
    )
}

#[test]
fn a_worker_that_is_replaced_before_the_exit_has_dialled_it_still_carries_its_flows() {
    sandbox::test(|| {
        let world = far_apart();
        let _origin = world.hosts[1].within(|| named("127.0.0.1:80", 'a'));
        let entry = &world.nodes[0];
        world.cables[0].reshape([long_link(), Shape { loss: 1.0, ..long_link() }]);
        entry.cli("upgrade").success();
        let skipped = entry.worker();
        let client = connect(address("127.0.0.1:8080"));
        entry.cli("upgrade").success();
        world.cables[0].reshape([long_link(); 2]);

        assert_eq!(greet(&client).unwrap(), 'a');
        pass(&client, &client, &noise(1, 1 << 20));
        finish(&client, &client);
        let record = world.nodes[1].record("finished");
        assert_eq!(record["path"], serde_json::json!(["entry", "exit"]));
        eventually("the worker to end", || skipped.is_gone().then_some(()));
    });
}

#[test]
fn a_run_of_upgrades_with_no_pause_fails_no_flow_to_a_distant_node() {
    sandbox::test(|| {
        let world = far_apart();
        let _origin = world.hosts[1].within(|| named("127.0.0.1:80", 'a'));
        eventually("the published port", || call(address("127.0.0.1:20000")).ok());
        let crowds = ["127.0.0.1:8080", "127.0.0.1:20000"]
            .map(|port| Crowd::start(6, move || call(address(port))));
        for upgrades in [2, 6] {
            let first = world.nodes[0].worker();
            for _ in 0..upgrades {
                world.nodes[0].cli("upgrade").success();
                std::thread::sleep(Duration::from_millis(400));
            }
            eventually("the first worker to end", || first.is_gone().then_some(()));
            crowds.iter().for_each(|crowd| crowd.go_on(12));
        }
        crowds.into_iter().for_each(Crowd::never_failed);
    });
}

#[test]
fn a_published_port_stays_open_through_upgrades_that_its_claimant_has_not_heard_of() {
    sandbox::test(|| {
        let world = far_apart();
        let _origin = world.hosts[1].within(|| named("127.0.0.1:80", 'a'));
        let entry = &world.nodes[0];
        let port = address("127.0.0.1:20000");
        eventually("the published port", || call(port).ok());
        world.cables[0].reshape([Shape { loss: 1.0, ..long_link() }; 2]);
        let clients = [(); 3].map(|()| {
            entry.cli("upgrade").success();
            assert_eq!(entry.service("tcp:20000")["claims"][0]["state"], "held");
            connect(port)
        });
        world.cables[0].reshape([long_link(); 2]);
        assert_eq!(clients.map(|client| greet(&client).unwrap()), ['a'; 3]);

        // A claim that is given up before it has been made again does not stay.
        entry.cli("upgrade").success();
        world.nodes[1].configure(EXIT);
        world.nodes[1].cli("reload").success();
        eventually("the claim to go", || entry.status()["claims"].get(0).is_none().then_some(()));
    });
}

#[test]
fn a_flow_in_a_worker_that_drains_outlives_the_loss_of_its_trunk() {
    sandbox::test(|| {
        let _origin = named("127.0.0.1:80", 'a');
        let server = "listen 127.0.0.1:81; location / { proxy_pass http://127.0.0.1:7443; \
            proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; \
            proxy_set_header Connection upgrade; }";
        let proxy = nginx_http(81, server);
        let entry = format!("[mesh]\n{HUB}\nadvertise = 'ws://127.0.0.1:81/'\n{FORWARD}");
        let mut entry = Node::new("entry", &entry);
        let mut exit = Node::new("exit", EXIT);
        form_mesh(&mut entry, &mut exit);
        let client = connect(entry.address("test"));
        greet(&client).unwrap();
        entry.cli("upgrade").success();
        drop(proxy);
        let _proxy = nginx_http(81, server);
        pass(&client, &client, &noise(1, 1 << 20));
    });
}
