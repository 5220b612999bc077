//! `through`: our own client, against other people's proxies and against ours.

use std::time::Duration;

use crate::support::*;

const ANYONE: &str = "allow_targets = ['127.0.0.0/8']\nallow = '198.18.0.0/15'";

#[lab::test]
fn any_two_protocols_nest() {
    let [plain, secure] = [false, true]
        .map(|is_secure| [(); 2].map(|()| Proxy::new(is_secure, LOOPBACK, "threads = 1")));
    let load = LoadGenerator::start();
    let relay = |index: usize, name, protocol: RelayProtocol| {
        [&plain, &secure][usize::from(protocol.is_secure())][index].relay(name, protocol)
    };
    let origin = load.echo_origin();
    for (first, second) in RelayProtocol::ALL
        .into_iter()
        .flat_map(|first| RelayProtocol::ALL.map(|second| (first, second)))
    {
        eprintln!("{first:?}, then {second:?}");
        echoes(&through(&[relay(0, "a", first), relay(1, "b", second)], origin));
    }
}

#[lab::test]
fn the_first_relay_never_learns_the_target_and_the_second_never_the_client() {
    let first =
        Proxy::on("127.0.0.11:4443", true, &format!("{LOOPBACK}\nsource = '127.0.0.11'"), "");
    let second = Proxy::on("127.0.0.12:4443", true, LOOPBACK, "");
    let origin = Origin::on("127.0.0.13:80");
    let entry = through(&[first.relay("a", Http3), second.relay("b", Http3)], origin.address);
    entry.edit("protocol", "source = '127.0.0.10'\nprotocol");
    entry.reload();
    (0..3).for_each(|_| exchange(&[connect(entry.address("test")), origin.accept()], 4 << 20));
    second.node.await_ended("test", "finished", 3);
    let open = first.node.cli("flows --json").success();
    let seen = |flow: &serde_json::Value| {
        [
            flow["protocol"].clone(),
            flow["client"].as_str().unwrap().split(':').next().into(),
            flow["target"].clone(),
        ]
    };
    let carrier = open
        .lines()
        .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap())
        .find(|flow| flow["bytes_up"].as_u64() > Some(12 << 20));
    assert_eq!(seen(&carrier.unwrap()), ["udp", "127.0.0.10", "127.0.0.12:4443"]);
    second.node.record("finished");
    second
        .node
        .records()
        .iter()
        .for_each(|record| assert_eq!(seen(record), ["tcp", "127.0.0.11", "127.0.0.13:80"]));
    assert!(
        !(open + &first.node.process().log()).contains("127.0.0.13")
            && !second.node.process().log().contains("127.0.0.10")
    );
}

#[lab::test]
fn flows_share_warm_connections_and_open_another_when_one_is_full() {
    for protocol in [Http2, Http3] {
        let proxy = Proxy::secure(LOOPBACK);
        let load = LoadGenerator::start();
        let entry = through(&[proxy.relay("r", protocol)], load.echo_origin());
        entry.process().await_log("is reached by");
        let _flows = load.open(entry.address("test"), 1100);
        let flows = proxy.node.cli("flows --json").success();
        let clients = flows.lines().map(|line| {
            serde_json::from_str::<serde_json::Value>(line).unwrap()["client"].to_string()
        });
        assert_eq!(clients.collect::<std::collections::HashSet<_>>().len(), 2);
    }
}

fn remote_proxy(shape: LinkParams) -> (EmulatedLink, Proxy, Origin) {
    let far = Host::create();
    let link = EmulatedLink::new([&Host::current(), &far], shape);
    let (proxy, origin) = far.within(|| {
        (
            Proxy::on(&format!("{}:4443", link.addresses[1]), true, ANYONE, ""),
            Origin::on("127.0.0.1:80"),
        )
    });
    (link, proxy, origin)
}

#[lab::test]
fn flows_fall_back_when_udp_is_blocked_and_return_to_http3() {
    let (link, proxy, origin) = remote_proxy(LinkParams::new(Duration::from_millis(4), 100.0));
    let entry = through(&[proxy.relay("r", Http3).replace("'3'", "'auto'")], origin.address);
    let reached =
        |version| entry.process().log().matches(&format!("is reached by HTTP/{version}")).count();
    wait_until("HTTP/3", || reached(3) == 1);
    link.block_udp(true);
    let flow = [connect(entry.address("test")), origin.accept()];
    link.block_udp(false);
    wait_until("HTTP/3 again", || reached(3) == 2);
    ping_pong(&flow);
    assert!(reached(2) >= 1);
}

#[lab::test]
fn a_relay_that_is_slow_to_dial_keeps_its_http3_connection() {
    sandbox::overlay("/etc/resolv.conf", "nameserver 127.0.0.1\n");
    let _silent_resolver = udp("127.0.0.1:53");
    let proxy = Proxy::secure("allow_targets = '*.test'");
    let entry = through(&[proxy.relay("r", Http3)], "slow.test:80");
    let _client = connect(entry.address("test"));
    // The lookup takes 10 s. A client that took silence for a dead path would leave after about 4.
    let first_attempt = proxy.node.find_record(|_| true);
    assert!(first_attempt["duration_ms"].as_f64().unwrap() > 6000.0, "{first_attempt}");
}

#[lab::test]
fn a_restarted_relay_fails_no_new_flow_and_a_dead_one_is_named() {
    for protocol in [Http2, Http3] {
        let mut proxy = Proxy::on("127.0.0.1:4443", true, LOOPBACK, "");
        let origin = Origin::on("127.0.0.1:0");
        let entry = through(&[proxy.relay("r", protocol)], origin.address);
        let old = [connect(entry.address("test")), origin.accept()];
        ping_pong(&old);
        proxy.node.start();
        ping_pong(&[connect(entry.address("test")), origin.accept()]);
        expect_reset(&old[0]);
        proxy.node.kill();
        expect_refusal(entry.address("test"));
        assert!(
            entry.record("relay_error")["ended_by"] == "peer"
                && entry.service("test")["error"].as_str().unwrap().contains("relay r")
        );
    }
}

#[lab::test]
fn a_relay_that_cannot_prove_its_name_is_not_used() {
    let mut proxy = Proxy::secure(LOOPBACK);
    let stranger = Ca::new("stranger");
    proxy.ca = stranger.file;
    for protocol in [Http1WithTls, Http2, Http3] {
        let entry = through(&[proxy.relay("r", protocol)], "127.0.0.1:80");
        expect_refusal(entry.address("test"));
        assert_contains(&entry.record("relay_error")["error"], "certificate");
    }
}

#[lab::test]
fn a_lossy_link_never_closes_an_http3_connection() {
    let (_link, proxy, origin) = remote_proxy(LinkParams {
        loss: 0.08,
        reorder: 0.05,
        ..LinkParams::new(Duration::from_millis(121), 1000.0)
    });
    let entry = through(&[proxy.relay("r", Http3)], origin.address);
    let flow = [connect(entry.address("test")), origin.accept()];
    let data = random_bytes(1, 64 << 20);
    assert_delivers(&flow[1], &flow[0], &data[..32 << 20]);
    // At full speed now, a whole window arrives behind a reader that has stopped.
    let written = fill(&flow[1], &data, Duration::from_secs(1));
    expect(&flow[0], &data[..written]);
    assert_delivers(&flow[0], &flow[1], &data[..8 << 20]);
}
