//! What a member, an entry, an exit and a transit node cannot do to another node.

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use farspan_mesh::proto::frame::{CircuitMessage, FlowFrame};
use farspan_mesh::proto::requests::{
    CircuitRequest, DialRequest, DialTimeRequest, PublishedFlowRequest, TailRequest,
};
use farspan_model::codec::Message as _;
use farspan_model::{AddressMatch, CloseCode, DialPolicy, FlowId, Protocol};
use parking_lot::Mutex;

use super::mock_member::*;
use crate::support::*;

const EVERYTHING: &str = "expose = ['0.0.0.0/0', '::/0', 'localhost']";
const LISTENERS: &str = "[admin]\nlisten = '127.0.0.1:9180'\n\
    [[forward]]\nname = 'any'\nlisten = '[::]:8080'\nprotocol = 'both'\nto = '127.0.0.1:80'\n\
    [[forward]]\nname = 'range'\nlisten = '127.0.0.1:8100-8101'\nto = '127.0.0.1:80-81'\n\
    [[proxy]]\nname = 'proxy'\nlisten = '127.0.0.1:3128'";
const REFUSED: Result<u64, CloseCode> = Err(CloseCode::NotExposed);

#[lab::test]
fn a_rule_for_every_port_leads_to_none_of_the_nodes_own_listeners_by_any_address() {
    Host::current().ip("address add 198.18.0.1/32 dev lo");
    Host::current().ip("route add local 198.18.1.0/24 dev lo");
    let neighbour = Host::current().add_neighbour(["near0", "far0"], ["198.18.2.", "2001:db8::"]);
    let _others = [
        named_origin("127.0.0.1:80", 'a'),
        named_origin("127.0.0.2:9180", 'b'),
        neighbour.within(|| named_origin("198.18.2.2:8080", 'c')),
    ];
    let hub = start_hub("", &format!("{EVERYTHING}\n{LISTENERS}"));
    let mut trunk = MockMember::join("mock", &hub).trunk();
    let own = "127.0.0.1:9180 localhost:9180 0.0.0.0:9180 [::ffff:127.0.0.1]:9180 \
        127.0.0.1:7443 127.0.0.1:3128 127.0.0.1:8101 \
        127.9.9.9:8080 [::1]:8080 [::]:8080 198.18.0.1:8080 198.18.1.77:8080 [2001:db8::1]:8080";
    for target in own.split_whitespace() {
        assert_eq!(trunk.ask(&dial(target)), REFUSED, "{target}");
        assert_eq!(trunk.ask(&DialTimeRequest(target.parse().unwrap())), REFUSED, "{target}");
    }
    for target in ["127.0.0.1:8080", "127.0.0.1:7443"] {
        assert_eq!(trunk.ask_by(Protocol::Udp, &dial(target)), REFUSED, "{target}");
    }
    for target in ["127.0.0.1:80", "127.0.0.2:9180", "198.18.2.2:8080"] {
        assert!(trunk.ask(&dial(target)).is_ok(), "{target}");
    }

    // The trunk stays with the earlier worker, which has given its listeners away.
    hub.upgrade();
    assert_eq!(trunk.ask(&dial("127.0.0.1:9180")), REFUSED);
}

#[lab::test]
fn a_rule_that_names_the_port_of_an_own_listener_opens_it_until_it_is_withdrawn() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let expose = "expose = ['127.0.0.1:9180', '127.0.0.1:8100-8101', '127.0.0.1:3000-3999']";
    let hub = start_hub("", &format!("{expose}\n{LISTENERS}"));
    let mut trunk = MockMember::join("mock", &hub).trunk();
    assert_eq!(trunk.ask(&dial("127.0.0.1:3128")), REFUSED);
    assert!(trunk.ask(&dial("127.0.0.1:9180")).is_ok());
    let flow = trunk.ask(&dial("127.0.0.1:8100")).unwrap();
    hub.edit("'127.0.0.1:8100-8101', ", "'127.0.0.1', ");
    hub.reload();
    trunk.await_reset(Layer::EndToEnd, flow);
    assert_eq!(trunk.ask(&dial("127.0.0.1:8100")), REFUSED);
}

#[lab::test]
fn a_udp_flow_ends_when_the_node_starts_to_listen_on_its_target() {
    let hub = start_hub("", &format!("{EVERYTHING}\naccept_publish = '20000'"));
    let mut trunk = MockMember::join("mock", &hub).trunk();
    trunk.ask_by(Protocol::Udp, &dial("127.0.0.1:20000")).unwrap();
    let publish =
        "[[publish]]\nname = 'app'\non = 'hub:20000'\nprotocol = 'udp'\nto = '127.0.0.1:80'";
    let mut home = Node::new("home", publish);
    home.join(&hub);
    assert_eq!(hub.record("not_exposed")["protocol"], "udp");
}

#[lab::test]
fn peers_send_nothing_that_a_member_chose_to_a_private_address_that_it_advertises() {
    sandbox::overlay("/etc/hosts", "127.0.0.1 chosen.test\n");
    let servers = ["127.0.0.1:81", "127.0.0.1:82", "127.0.0.1:83"].map(Origin::on);
    let hub = start_hub("", "transport = 'websocket'");
    let member = MockMember::join("mock", &hub);
    let addresses = ["ws://chosen.test:81/chosen", "chosen.test:82", "wss://chosen.test:83/"];
    let mut trunk = member.trunk();
    trunk.send_frame(member.notice(1, &addresses, &[])).unwrap();
    assert_eq!(trunk.ask(&dial("127.0.0.1:1")), REFUSED);
    drop(trunk);
    for (server, start) in servers.iter().zip(["GET /farspan ", "GET /farspan ", "\\x16\\x03"]) {
        let mut buffer = [0; 8192];
        let count = server.accept().read(&mut buffer).unwrap();
        let sent = buffer[..count].escape_ascii().to_string();
        assert!(sent.starts_with(start) && !sent.contains("chosen"), "{sent}");
    }
}

#[lab::test]
fn no_request_of_a_member_gets_what_the_node_grants_only_to_others() {
    let origin = Origin::on("127.0.0.1:80");
    let hub = start_hub(
        "",
        "expose = { target = '127.0.0.1:80', nodes = 'fra' }\n[records]\nshare_with = 'fra'\n\
         [[publish]]\nname = 'app'\non = 'fra:20000'\nto = '127.0.0.1:80'",
    );
    let any = AddressMatch { any: true, named: true, ..AddressMatch::default() };
    let policy = Some(DialPolicy { allowed: vec![any], denied: AddressMatch::default() });
    let visit = PublishedFlowRequest {
        id: FlowId(1),
        service: "app".into(),
        client: address("192.0.2.1:1"),
        server: address("192.0.2.2:20000"),
        host: None,
    };
    let tail = TailRequest { filter: String::new(), rate: 1 };
    let cleared = DialRequest { policy, ..dial("127.0.0.1:80") };

    let mut trunk = MockMember::join("mock", &hub).trunk();
    assert_eq!(trunk.ask(&cleared), REFUSED);
    assert_eq!(trunk.ask(&DialTimeRequest("127.0.0.1:80".parse().unwrap())), REFUSED);
    assert_eq!(trunk.ask(&visit), REFUSED);
    assert_eq!(trunk.ask(&tail), Err(CloseCode::Denied));
    origin.listener.set_nonblocking(true).unwrap();
    assert!(origin.listener.accept().is_err());

    let mut trunk = MockMember::join("fra", &hub).trunk();
    assert!(trunk.ask(&cleared).and(trunk.ask(&visit)).and(trunk.ask(&tail)).is_ok());
}

#[lab::test]
fn an_exit_gets_no_way_back_into_the_entry_and_cannot_touch_the_flows_of_another_exit() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let forward = |exit: &str| {
        format!(
            "[[forward]]\nname = '{exit}'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:80@{exit}'\n"
        )
    };
    let hub = start_hub("", &(forward("other") + &forward("mock")));
    let mut other = Node::new("other", "[mesh]\nexpose = '127.0.0.1:80'");
    other.join(&hub);
    let bystander = connect(hub.address("other"));
    origin_of(&bystander).unwrap();

    let member = MockMember::join("mock", &hub);
    let own_address = hub.address("mock");
    let mut trunk = member.trunk();
    let client = connect(own_address);
    eventually("the entry's flow", || trunk.poll().unwrap());
    assert_eq!(trunk.ask(&dial("127.0.0.1:80")), REFUSED);
    // The entry has given its first flow to each exit the same number.
    trunk.send(Layer::EndToEnd, 0, first_data("forged".into()));
    expect(&client, "forged");
    let lie = FlowFrame::Credit { serial: 9, delivered: 1 << 30, limit: 0, resend: None };
    trunk.send(Layer::EndToEnd, 0, lie);
    expect_reset(&client);
    assert_delivers(&bystander, &bystander, b"untouched");
}

/// A transit node between two trunks, which keeps all that it passes on.
struct Transit {
    trunks: [MockTrunk; 2],
    /// Maps a trunk's index and a flow on that trunk to the flow on the other trunk.
    onward: HashMap<(usize, u64), u64>,
    seen: Vec<u8>,
}

impl Transit {
    /// Forwards the frames that have arrived, and changes one byte of data if `must_change` is set.
    fn turn(&mut self, must_change: &AtomicBool) {
        for from in [0, 1] {
            while let Some(Arrival { flow, mut body, .. }) = self.trunks[from].poll().unwrap() {
                let to = &mut self.trunks[1 - from];
                // A message may overtake its OPEN.
                let next =
                    *self.onward.entry((from, flow)).or_insert_with(|| to.number(Layer::Hop));
                self.onward.insert((1 - from, next), flow);
                if let FlowFrame::Open(open) = &mut body {
                    let request = CircuitRequest::decode(open.request.clone()).unwrap();
                    let traversed = vec!["mock".parse().unwrap()];
                    open.request =
                        CircuitRequest { traversed, remaining: Vec::new(), ..request }.encode();
                }
                if let FlowFrame::Message(CircuitMessage { payload, .. }) = &mut body {
                    let mut data = payload.to_vec();
                    self.seen.extend(&data);
                    if data.len() > 500 && must_change.swap(false, Relaxed) {
                        data[400] ^= 1;
                    }
                    *payload = data.into();
                }
                to.send(Layer::Hop, next, body);
            }
        }
    }
}

#[lab::test]
fn a_transit_node_can_neither_read_nor_change_a_flow() {
    let origin = Origin::on("127.0.0.1:80");
    let hub = start_hub("", "transit = false");
    // Neither can dial the other, since nothing listens where they say.
    let mesh = |port| format!("[mesh]\nlisten = '127.0.0.1:{port}'\nadvertise = '127.0.0.1:9'");
    let forward = "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:80@exit'";
    let mut entry = Node::new("entry", &format!("{}\n{forward}", mesh(7444)));
    let mut exit = Node::new("exit", &format!("{}\nexpose = '127.0.0.1:80'", mesh(7445)));
    entry.join(&hub);
    exit.join(&hub);
    let member = MockMember::join("mock", &hub);
    let mut trunks = [("entry", 7444), ("exit", 7445)]
        .map(|(name, port)| member.connect(name, port, 0).unwrap());
    trunks[0].send_frame(member.notice(1, &[], &["entry", "exit"])).unwrap();
    let transit = Transit { trunks, onward: HashMap::new(), seen: Vec::new() };
    let transit = Arc::new(Mutex::new(transit));
    let must_change = Arc::new(AtomicBool::new(false));
    let running = ClosedLoop::start(1, {
        let transit = transit.clone();
        let must_change = must_change.clone();
        move || {
            transit.lock().turn(&must_change);
            Ok(())
        }
    });
    entry.await_path(&["entry", "mock", "exit"]);

    let text = "a private word ".repeat(2000);
    let flow = [connect(entry.address("test")), origin.accept()];
    ping_pong(&flow);
    must_change.store(true, Relaxed);
    assert_delivers(&flow[0], &flow[1], text.as_bytes());
    running.assert_no_failures();
    assert!(!must_change.load(Relaxed));
    let seen = String::from_utf8_lossy(&transit.lock().seen).into_owned();
    assert!(seen.len() > text.len() && !seen.contains("private") && !seen.contains("127.0.0.1"));
}
