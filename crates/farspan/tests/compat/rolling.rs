//! A rolling upgrade: old and new nodes side by side, and new workers under an old supervisor.

use farspan_lab::frontend::Frontend;
use farspan_lab::postgres::{PASSWORD, Postgres};

use crate::released_node;
use crate::support::*;

/// The hub's forward, the spoke's forward, and the port that the spoke publishes on the hub.
const ENTRANCES: [&str; 3] = ["127.0.0.1:8001", "127.0.0.1:8002", "127.0.0.1:20001"];

fn released_pair(transport: &str) -> [Node; 2] {
    let common = |port: u16, exit: &str| {
        format!(
            "expose = '127.0.0.1:80'\ntransport = '{transport}'\n[[forward]]\nname = 'test'\n\
             protocol = 'both'\nlisten = '127.0.0.1:{port}'\nto = '127.0.0.1:80@{exit}'\n"
        )
    };
    let hub = format!(
        "[mesh]\nlisten = '127.0.0.1:7443'\naccept_publish = '20001'\n{}",
        common(8001, "spoke")
    );
    let spoke = format!(
        "[mesh]\n{}[[publish]]\nname = 'app'\nprotocol = 'both'\non = 'hub:20001'\nto = '127.0.0.1:80'",
        common(8002, "hub")
    );
    [released_node("hub", &hub), released_node("spoke", &spoke)]
}

fn every_entrance_carries_tcp_and_udp() {
    for entrance in ENTRANCES.map(address) {
        assert_eq!(eventually("a TCP flow", || origin_of_new_flow(entrance).ok()), 'a');
        let client = udp("127.0.0.1:0");
        client.set_read_timeout(Some(TIMEOUT / 80)).unwrap();
        eventually("a UDP flow", || {
            client.send_to(b"hello", entrance).and_then(|_| client.recv(&mut [0])).ok()
        });
    }
}

#[lab::test]
fn an_old_and_a_new_node_enrol_each_other_and_carry_flows_both_ways() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    for transport in ["quic", "tls", "websocket"] {
        for new in 0..2 {
            let mut nodes = released_pair(transport);
            nodes[new].install(&build_folder().join("farspan"));
            let [hub, spoke] = &mut nodes;
            form_mesh(hub, spoke);
            every_entrance_carries_tcp_and_udp();
        }
    }
}

#[lab::test]
fn a_path_through_a_transit_node_names_the_node_to_upgrade_and_works_once_all_are() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let forward = "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:8001'\nto = '127.0.0.1:80@exit'";
    let configs = [
        ("hub", "[mesh]\nlisten = '127.0.0.1:7443'"),
        ("entry", forward),
        ("exit", "[mesh]\nexpose = '127.0.0.1'"),
    ];
    for (old, words) in [(0, "upgrade hub"), (1, "upgrade the older node"), (2, "upgrade exit")] {
        let mut nodes = [0, 1, 2].map(|index| {
            let (name, config) = configs[index];
            if index == old { released_node(name, config) } else { Node::new(name, config) }
        });
        let [hub, entry, exit] = &mut nodes;
        form_mesh(hub, exit);
        entry.join(hub);
        wait_until(words, || entry.peer("exit")["last_error"].to_string().contains(words));
        nodes[old].install(&build_folder().join("farspan"));
        nodes[old].upgrade();
        assert_eq!(
            eventually("a flow", || origin_of_new_flow(address("127.0.0.1:8001")).ok()),
            'a'
        );
    }
}

#[lab::test]
fn upgrading_either_node_first_fails_no_flow() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    for order in [[0, 1], [1, 0]] {
        let mut nodes = released_pair("auto");
        let [hub, spoke] = &mut nodes;
        form_mesh(hub, spoke);
        every_entrance_carries_tcp_and_udp();
        let open = ENTRANCES.map(|at| connect(address(at)));
        open.iter().for_each(|flow| assert_eq!(origin_of(flow).unwrap(), 'a'));
        let loops =
            ENTRANCES.map(|at| ClosedLoop::start(1, move || origin_of_new_flow(address(at))));

        for node in order.map(|index| &nodes[index]) {
            node.install(&build_folder().join("farspan"));
            node.upgrade();
            assert_eq!(node.status()["stopping"], false, "the new worker serves");
            loops.iter().for_each(|clients| clients.await_rounds(200));
            open.iter().for_each(|flow| assert_delivers(flow, flow, &random_bytes(1, 1 << 20)));
            every_entrance_carries_tcp_and_udp();
        }
        loops.into_iter().for_each(ClosedLoop::assert_no_failures);
        drop(open);

        // The supervisors are still the release's.
        Node::new("third", "[mesh]").join(&nodes[0]);
        for node in &mut nodes {
            node.reload();
            node.cli("drain").success();
            assert_eq!(node.process_mut().exit_code(), Some(0));
        }
    }
}

#[lab::test]
fn postgresql_is_pooled_and_cached_between_an_old_and_a_new_node() {
    let database = Postgres::start();
    database.sql("CREATE TABLE t (id serial); GRANT ALL ON t, t_id_seq TO PUBLIC");
    let service = format!(
        "[[postgres]]\nname = 'app'\nlisten = '127.0.0.1:6432'\nto = '127.0.0.1:5432@lon'\ndatabase = 'app'\n\
         users = {{ name = 'app', secret = '{PASSWORD}' }}\ncache = {{ ttl = '60s' }}"
    );
    for new in 0..2 {
        let mut nodes = [
            released_node("ams", &format!("{service}\n[mesh]\nlisten = '127.0.0.1:7443'")),
            released_node("lon", "[mesh]\nexpose = '127.0.0.1:5432'"),
        ];
        nodes[new].install(&build_folder().join("farspan"));
        let [entry, exit] = &mut nodes;
        form_mesh(entry, exit);
        for _with_and_without_a_remembered_greeting in 0..2 {
            let mut client = Frontend::connect(address("127.0.0.1:6432"), &[]);
            let id = client.value("INSERT INTO t DEFAULT VALUES RETURNING id");
            assert_eq!([(); 2].map(|()| client.value("SELECT max(id) FROM t")), [&*id; 2]);
        }
    }
}
