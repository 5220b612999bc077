//! Workers that drain on a public node, whose peer behind NAT can dial only the newest.

use std::time::Duration;

use peers::nginx_http;

use crate::support::*;

const FORWARD: &str =
    "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:80@exit'";
const EXIT: &str = "[mesh]\nexpose = '127.0.0.1:80'";
const PUBLISH: &str = "[[publish]]\nname = 'app'\non = 'entry:20000'\nto = '127.0.0.1:80'";

fn long_link() -> LinkParams {
    LinkParams::new(Duration::from_millis(282), 100.0)
}

fn far_apart() -> Network {
    let entry = format!("{LISTENS}\ntransit = false\naccept_publish = '20000'\n{FORWARD}");
    Network::new(
        &[("entry", &entry), ("exit", &format!("{EXIT}\n{PUBLISH}"))],
        &[([0, 1], long_link())],
    )
}

#[lab::test]
fn a_worker_that_is_replaced_before_the_exit_has_dialled_it_still_carries_its_flows() {
    let network = far_apart();
    let _origin = network.hosts[1].within(|| named_origin("127.0.0.1:80", 'a'));
    let entry = &network.nodes[0];
    network.links[0].reshape([long_link(), LinkParams { loss: 1.0, ..long_link() }]);
    entry.upgrade();
    let skipped = entry.worker();
    let client = connect(address("127.0.0.1:8080"));
    entry.upgrade();
    network.links[0].reshape([long_link(); 2]);

    assert_eq!(origin_of(&client).unwrap(), 'a');
    assert_delivers(&client, &client, &random_bytes(1, 1 << 20));
    half_close(&client, &client);
    let record = network.nodes[1].record("finished");
    assert_eq!(record["path"], serde_json::json!(["entry", "exit"]));
    wait_until("the worker to end", || skipped.is_gone());
}

#[lab::test]
fn a_run_of_upgrades_with_no_pause_fails_no_flow_to_a_distant_node() {
    let network = far_apart();
    let _origin = network.hosts[1].within(|| named_origin("127.0.0.1:80", 'a'));
    eventually("the published port", || origin_of_new_flow(address("127.0.0.1:20000")).ok());
    let loops = ["127.0.0.1:8080", "127.0.0.1:20000"]
        .map(|port| ClosedLoop::start(6, move || origin_of_new_flow(address(port))));
    for upgrades in [2, 6] {
        let first = network.nodes[0].worker();
        for _ in 0..upgrades {
            network.nodes[0].upgrade();
            std::thread::sleep(Duration::from_millis(400));
        }
        wait_until("the first worker to end", || first.is_gone());
        loops.iter().for_each(|clients| clients.await_rounds(12));
    }
    loops.into_iter().for_each(ClosedLoop::assert_no_failures);
}

#[lab::test]
fn a_published_port_stays_open_through_upgrades_that_its_claimant_has_not_heard_of() {
    let network = far_apart();
    let _origin = network.hosts[1].within(|| named_origin("127.0.0.1:80", 'a'));
    let entry = &network.nodes[0];
    let port = address("127.0.0.1:20000");
    eventually("the published port", || origin_of_new_flow(port).ok());
    network.links[0].reshape([LinkParams { loss: 1.0, ..long_link() }; 2]);
    let clients = [(); 3].map(|()| {
        entry.upgrade();
        assert_eq!(entry.service("tcp:20000")["claims"][0]["state"], "held");
        connect(port)
    });
    network.links[0].reshape([long_link(); 2]);
    assert_eq!(clients.map(|client| origin_of(&client).unwrap()), ['a'; 3]);

    // A claim that is given up before it has been made again does not stay.
    entry.upgrade();
    network.nodes[1].configure(EXIT);
    network.nodes[1].reload();
    wait_until("the claim to go", || entry.status()["claims"].get(0).is_none());
}

#[lab::test]
fn a_flow_in_a_worker_that_drains_outlives_the_loss_of_its_trunk() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let server = "listen 127.0.0.1:81; location / { proxy_pass http://127.0.0.1:7443; \
        proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; \
        proxy_set_header Connection upgrade; }";
    let proxy = nginx_http(81, server);
    let entry = format!("[mesh]\n{HUB}\nadvertise = 'ws://127.0.0.1:81/'\n{FORWARD}");
    let [entry, _exit] = start_pair(["entry", "exit"], &entry, EXIT);
    let client = connect(entry.address("test"));
    origin_of(&client).unwrap();
    entry.upgrade();
    drop(proxy);
    let _proxy = nginx_http(81, server);
    assert_delivers(&client, &client, &random_bytes(1, 1 << 20));
}
