//! A proxy's connections through reloads, upgrades and the end of its node.

use rustix::process::Signal;

use crate::support::*;

#[lab::test]
fn a_reload_reaches_open_connections_and_closes_what_it_forbids() {
    for protocol in [Http1, Http2, Http3, Socks5] {
        let proxy = Proxy::new(protocol.is_secure(), &format!("{LOOPBACK}\n{USER}"), "");
        let origin = Origin::on("127.0.0.1:0");
        let entry =
            through(&[proxy.relay("r", protocol).replace("//", "//ci:s3cret@")], origin.address);
        let open = || [connect(entry.address("test")), origin.accept()];
        let reload = |old, new| {
            proxy.node.edit(old, new);
            proxy.node.cli("reload --json").json()["closed"].take()
        };
        for (old, new) in [("s3cret", "changed"), ("127.0.0.0/8", "127.0.0.2")] {
            let flow = open();
            ping_pong(&flow);
            assert_eq!(reload("name = 'test'", "name = 'test' "), 0);
            ping_pong(&flow);
            assert_eq!(reload(old, new), 1);
            flow.iter().for_each(expect_reset);
            expect_refusal(entry.address("test"));
            assert_eq!(reload(new, old), 0);
        }
        ping_pong(&open());
    }
}

#[lab::test]
fn an_upgrade_keeps_tunnels_and_moves_new_ones_to_the_new_worker() {
    for protocol in [Http2, Http3] {
        let [first, second] = [(); 2].map(|()| Proxy::new(true, LOOPBACK, "threads = 2"));
        let origin = Origin::on("127.0.0.1:0");
        let entry =
            through(&[first.relay("a", protocol), second.relay("b", Http3)], origin.address);
        let open = || [connect(entry.address("test")), origin.accept()];
        for node in [&first.node, &second.node, &entry] {
            let old = open();
            let earlier = node.worker();
            ping_pong(&old);
            node.upgrade();
            let new = open();
            exchange(&old, 2 << 20);
            exchange(&new, 1000);
            wait_until("the old worker to end", || earlier.is_gone());
        }
    }
}

#[lab::test]
fn a_stopping_proxy_delivers_all_to_a_slow_client_and_then_ends() {
    for protocol in [Http1WithTls, Http2, Http3] {
        let mut proxy = Proxy::secure(LOOPBACK);
        let origin = Origin::on("127.0.0.1:0");
        let entry = through(&[proxy.relay("r", protocol)], origin.address);
        let [client, target] = [connect(entry.address("test")), origin.accept()];
        let data = random_bytes(1, 12 << 20);
        half_close(&client, &target);
        proxy.node.process().signal(Signal::TERM);
        let written = fill(&target, &data, std::time::Duration::from_millis(300));
        drop(target);
        if protocol == Http3 {
            assert_eq!(proxy.node.process_mut().exit_code(), Some(0));
        }
        expect(&client, &data[..written]);
        assert_eq!(
            (read_to_end(&client), proxy.node.process_mut().exit_code()),
            (String::new(), Some(0))
        );
    }
}

#[lab::test]
fn a_udp_port_can_pass_from_a_forward_to_a_proxy() {
    let proxy = Proxy::on("127.0.0.1:4443", true, LOOPBACK, "threads = 4");
    let origin = Origin::on("127.0.0.1:80");
    let forward = "[[forward]]\nname = 'dns'\nlisten = '127.0.0.1:4443'\nprotocol = 'udp'\nto = '127.0.0.1:53'\n[[proxy]]\nlisten = '127.0.0.1:4444'";
    let own = "[[proxy]]\nname = 'test'\nlisten = '127.0.0.1:4443'";
    for (old, new) in
        [(own, &*format!("{forward}\nname = 'test'")), (&format!("{forward}\nname = 'test'"), own)]
    {
        proxy.node.edit(old, new);
        proxy.node.reload();
    }
    for _ in 0..4 {
        let entry = through(&[proxy.relay("r", Http3)], origin.address);
        ping_pong(&[connect(entry.address("test")), origin.accept()]);
    }
}

#[lab::test]
fn the_commands_need_no_file_and_make_no_open_proxy() {
    run(farspan().args(["proxy", "0.0.0.0:3128"])).fails(2, &["needs `users` or `allow`"]);
    let _command = peers::listening(Process::start(farspan().arg("proxy")), 3128);
    let mut client = connect(address("127.0.0.1:3128"));
    std::io::Write::write_all(&mut client, b"CONNECT 127.0.0.1:3128 HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(proxy_status(&read_head(client)), "502 destination_ip_prohibited");

    let proxy = Proxy::secure(&format!("{LOOPBACK}\n{USER}"));
    let origin = Origin::on("127.0.0.1:80");
    let forward = format!(
        "forward 127.0.0.1:8080 127.0.0.1:80 --through https://ci:s3cret@{} --ca {}",
        proxy.address,
        proxy.ca.display()
    );
    let command = peers::listening(Process::start(farspan().args(forward.split(' '))), 8080);
    ping_pong(&[connect(address("127.0.0.1:8080")), origin.accept()]);
    assert_eq!(command.await_log("relay hop1 is reached by "), "HTTP/3");

    let printed = run(farspan().args(forward.split(' ')).arg("--print-config")).success();
    assert!(!printed.contains("s3cret") && !command.log().contains("s3cret"));
    std::fs::write("farspan.toml", printed).unwrap();
    let check =
        |secret| run(farspan().args(["check", "--connect"]).env("FARSPAN_HOP1_SECRET", secret));
    check("s3cret").success();
    check("wrong").fails(1, &["407", "check its user and `secret`"]);
}
