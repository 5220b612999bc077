//! `through`: our own client, against other people's proxies and against ours.

use std::time::Duration;

use farspan_lab::load::Load;
use farspan_lab::peers::{self, masque};
use farspan_lab::{Ca, Cable, Host, Node, Process, Shape, eventually, sandbox};

use crate::proxies::*;
use crate::traffic::*;

const ANYONE: &str = "allow_targets = ['127.0.0.0/8']\nallow = '198.18.0.0/15'";

/// Checks that the forward of `entry` leads to an echo, by TCP and by UDP.
pub fn echoes(entry: &Node) {
    let (stream, socket) = (connect(entry.address("test")), udp("127.0.0.1:0"));
    pass(&stream, &stream, &noise(1, 20_000));
    socket.send_to(&noise(2, 1200), entry.address("test")).unwrap();
    assert!(datagram(&socket).0 == noise(2, 1200));
}

fn relay(url: &str, more: &str) -> [String; 1] {
    [format!("[relay.peer]\nurl = '{url}'\n{more}\n")]
}

/// Checks that a megabyte goes each way, the server's greeting first, and that a dead target is named.
fn carries(relay: &[String]) {
    let origin = Origin::on("127.0.0.1:0");
    let entry = through(relay, origin.address);
    let [client, target] = [connect(entry.address("test")), origin.accept()];
    pass(&target, &client, &noise(1, 1 << 20));
    pass(&client, &target, &noise(2, 1 << 20));
    drop((target, origin));
    assert_eq!(rest(&client), "");
    expect_refusal(entry.address("test"));
    eventually("the refusal", || {
        entry.records().into_iter().find(|it| {
            it["error"].as_str().is_some_and(|it| it.contains("relay peer did not connect"))
        })
    });
}

#[test]
fn our_client_goes_through_squid_and_nghttpx() {
    sandbox::test(|| {
        let ca = Ca::found("peer");
        let _peers =
            (peers::squid(3128, ""), peers::nghttpx(4443, 3128, &ca.issue("127.0.0.1"), &[]));
        carries(&relay("http://127.0.0.1:3128", ""));
        for version in ["auto", "1.1", "2"] {
            carries(&relay(
                "https://127.0.0.1:4443",
                &format!("ca = {:?}\nhttp = '{version}'", ca.file),
            ));
        }
    });
}

#[test]
fn our_client_goes_through_dante_and_quic_go() {
    sandbox::test(|| {
        let (ca, load, _dante) = (Ca::found("peer"), Load::start(), peers::dante(1080));
        let issued = ca.issue("127.0.0.1");
        let go = Process::start(&mut masque(&format!(
            "proxy -listen 127.0.0.1:4443 -cert {} -key {}",
            issued.cert.display(),
            issued.key.display()
        )));
        go.says("listening");
        for relay in [
            relay("socks5://127.0.0.1", ""),
            relay("https://127.0.0.1:4443", &format!("ca = {:?}", ca.file)),
        ] {
            carries(&relay);
            echoes(&through(&relay, load.echo_origin()));
        }
    });
}

#[test]
fn any_two_protocols_nest() {
    sandbox::test(|| {
        let ([plain, secure], load) = (
            [false, true]
                .map(|is_secure| [(); 2].map(|()| Proxy::new(is_secure, LOOPBACK, "threads = 1"))),
            Load::start(),
        );
        let (relay, origin) = (
            |index: usize, name, by: By| {
                [&plain, &secure][usize::from(by.is_secure())][index].relay(name, by)
            },
            load.echo_origin(),
        );
        for (first, second) in
            By::ALL.into_iter().flat_map(|first| By::ALL.map(|second| (first, second)))
        {
            eprintln!("{first:?}, then {second:?}");
            echoes(&through(&[relay(0, "a", first), relay(1, "b", second)], origin));
        }
    });
}

#[test]
fn the_first_relay_never_learns_the_target_and_the_second_never_the_client() {
    sandbox::test(|| {
        let first =
            Proxy::on("127.0.0.11:4443", true, &format!("{LOOPBACK}\nsource = '127.0.0.11'"), "");
        let (second, origin) =
            (Proxy::on("127.0.0.12:4443", true, LOOPBACK, ""), Origin::on("127.0.0.13:80"));
        let entry =
            through(&[first.relay("a", By::Http3), second.relay("b", By::Http3)], origin.address);
        entry.edit("protocol", "source = '127.0.0.10'\nprotocol");
        entry.cli("reload").success();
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
    });
}

#[test]
fn flows_share_warm_connections_and_open_another_when_one_is_full() {
    sandbox::test(|| {
        for by in [By::Http2, By::Http3] {
            let (proxy, load) = (Proxy::secure(LOOPBACK), Load::start());
            let entry = through(&[proxy.relay("r", by)], load.echo_origin());
            entry.process().says("is reached by");
            let _flows = load.open(entry.address("test"), 1100);
            let flows = proxy.node.cli("flows --json").success();
            let clients = flows.lines().map(|line| {
                serde_json::from_str::<serde_json::Value>(line).unwrap()["client"].to_string()
            });
            assert_eq!(clients.collect::<std::collections::HashSet<_>>().len(), 2);
        }
    });
}

fn afar(shape: Shape) -> (Cable, Proxy, Origin) {
    let far = Host::boot();
    let cable = Cable::lay([&Host::current(), &far], shape);
    let (proxy, origin) = far.within(|| {
        (
            Proxy::on(&format!("{}:4443", cable.addresses[1]), true, ANYONE, ""),
            Origin::on("127.0.0.1:80"),
        )
    });
    (cable, proxy, origin)
}

#[test]
fn flows_fall_back_when_udp_is_blocked_and_return_to_http3() {
    sandbox::test(|| {
        let (cable, proxy, origin) = afar(Shape::new(Duration::from_millis(4), 100.0));
        let entry =
            through(&[proxy.relay("r", By::Http3).replace("'3'", "'auto'")], origin.address);
        let reached = |version| {
            entry.process().log().matches(&format!("is reached by HTTP/{version}")).count()
        };
        eventually("HTTP/3", || (reached(3) == 1).then_some(()));
        cable.block_udp(true);
        let flow = [connect(entry.address("test")), origin.accept()];
        cable.block_udp(false);
        eventually("HTTP/3 again", || (reached(3) == 2).then_some(()));
        chat(&flow);
        assert!(reached(2) >= 1);
    });
}

#[test]
fn a_restarted_relay_fails_no_new_flow_and_a_dead_one_is_named() {
    sandbox::test(|| {
        for by in [By::Http2, By::Http3] {
            let (mut proxy, origin) =
                (Proxy::on("127.0.0.1:4443", true, LOOPBACK, ""), Origin::on("127.0.0.1:0"));
            let entry = through(&[proxy.relay("r", by)], origin.address);
            let old = [connect(entry.address("test")), origin.accept()];
            chat(&old);
            proxy.node.start();
            chat(&[connect(entry.address("test")), origin.accept()]);
            expect_reset(&old[0]);
            proxy.node.kill();
            expect_refusal(entry.address("test"));
            assert!(
                entry.record("relay_error")["ended_by"] == "peer"
                    && entry.service("test")["error"].as_str().unwrap().contains("relay r")
            );
        }
    });
}

#[test]
fn a_relay_that_cannot_prove_its_name_is_not_used() {
    sandbox::test(|| {
        let (mut proxy, stranger) = (Proxy::secure(LOOPBACK), Ca::found("stranger"));
        proxy.ca = stranger.file;
        for by in [By::Http1WithTls, By::Http2, By::Http3] {
            let entry = through(&[proxy.relay("r", by)], "127.0.0.1:80");
            expect_refusal(entry.address("test"));
            assert!(entry.record("relay_error")["error"].as_str().unwrap().contains("certificate"));
        }
    });
}

#[test]
fn a_lossy_link_never_closes_an_http3_connection() {
    sandbox::test(|| {
        let (_cable, proxy, origin) = afar(Shape {
            loss: 0.08,
            reorder: 0.05,
            ..Shape::new(Duration::from_millis(121), 1000.0)
        });
        let entry = through(&[proxy.relay("r", By::Http3)], origin.address);
        let (flow, data) = ([connect(entry.address("test")), origin.accept()], noise(1, 64 << 20));
        pass(&flow[1], &flow[0], &data[..32 << 20]);
        // At full speed now, a whole window arrives behind a reader that has stopped.
        let written = fill(&flow[1], &data, Duration::from_secs(1));
        expect(&flow[0], &data[..written]);
        pass(&flow[0], &flow[1], &data[..8 << 20]);
    });
}
