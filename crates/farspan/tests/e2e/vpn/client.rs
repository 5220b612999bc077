//! What `farspan vpn` does to its machine, and how it stays connected.

use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Stdio;
use std::time::Duration;

use peers::{ssh, sshd};
use rustix::process::Signal;

use super::*;

fn network_state(host: &Host) -> String {
    let lists = [
        "-br link",
        "-br address",
        "route show table all",
        "-6 route show table all",
        "rule",
        "-6 rule",
    ];
    // The kernel gives the veth its link-local address in its own time.
    let text = lists.map(|list| host.run(&format!("ip {list}")).success()).concat();
    text.lines().filter(|line| !line.contains("fe80::") && !line.contains("eth0@")).collect()
}

#[lab::test]
fn ssh_outlasts_a_change_of_network_under_a_default_route_and_nothing_is_left_behind() {
    let testbed = VpnTestbed::build();
    let VpnTestbed { gateway, office, .. } = &testbed;
    // The tunnel that a client leaves behind must not count against its limit of one flow.
    let users: String = (1..=3)
        .map(|number| {
            format!(
                "{{ name = 'u{number}', secret = 'u{number}-s3cret', limits = {{ flows = 1 }} }},"
            )
        })
        .collect();
    let hub = testbed.serve(&format!(
        "{OPEN}\nvpn = {{ {POOL}, routes = ['0.0.0.0/0', '::/0'] }}\nusers = [{users}]"
    ));
    let _sshd = office.within(|| sshd("0.0.0.0:2222"));
    for (number, http, signal) in
        [(1, "3", Signal::KILL), (2, "2", Signal::TERM), (3, "1.1", Signal::KILL)]
    {
        // The laptop can reach the relay only by its own default route.
        let laptop = testbed.client_host(number);
        laptop.sysctl("ipv4/conf/all/rp_filter", "1");
        let join = || testbed.join(&laptop, &format!("u{number}"), http, "");
        let mut client = join();
        client.await_log("0.0.0.0/0, ::/0 but the relay's 192.0.2.1,");
        let device_for = |to| laptop.run(&format!("ip -j route get {to}")).json()[0]["dev"].take();
        assert_eq!(
            ["192.0.2.1", "192.0.2.0", "11.0.0.1", "2a00::1"].map(device_for),
            ["eth0", "farspan0", "farspan0", "farspan0"]
        );
        let mut session = laptop.within(|| {
            ssh()
                .args(["-p2222", "-llab", OFFICE[0], "cat"])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap()
        });
        let mut echo = |words: &str| {
            session.stdin.as_mut().unwrap().write_all(words.as_bytes()).unwrap();
            expect(session.stdout.as_mut().unwrap(), words);
        };
        echo("at home");
        laptop.ip("-4 address flush dev eth0");
        gateway.ip(&format!("address add 198.19.10{number}.1/24 dev wan{number}"));
        laptop.ip(&format!("address add 198.19.10{number}.2/24 dev eth0"));
        laptop.ip(&format!("route add default via 198.19.10{number}.1"));
        echo("on the train");
        assert!(session.wait().unwrap().success());
        assert!(hub.cli("flows --json").success().contains(&format!("198.19.10{number}.2")));

        client.signal(signal);
        assert_eq!(client.exit_code(), (signal == Signal::TERM).then_some(0));
        let bare = network_state(&laptop);
        assert!(
            !bare.contains("farspan") && !bare.contains("192.0.2.1") && !bare.contains("100.96."),
            "{bare}"
        );
        drop(join());
        assert_eq!(network_state(&laptop), bare);
    }
}

#[lab::test]
fn the_client_falls_back_when_udp_is_blocked_and_returns_to_http3() {
    let (testbed, _hub) = testbed();
    let laptop = Host::create();
    let link = EmulatedLink::new(
        [&laptop, &testbed.gateway],
        LinkParams::new(Duration::from_millis(10), 200.0),
    );
    laptop.ip(&format!("route add default via {}", link.addresses[1]));
    let client = testbed.join(&laptop, "ana", "auto", "");
    let ends = flow(&laptop, &testbed.office, OFFICE[0]);
    let await_versions = |wanted: &[&str]| {
        eventually(&format!("{wanted:?}"), || {
            client
                .log()
                .lines()
                .filter_map(|line| Some(line.split_once(", by HTTP/")?.1))
                .eq(wanted.iter().copied())
                .then_some(())
        })
    };
    await_versions(&["3"]);
    link.block_udp(true);
    ping_pong(&ends);
    await_versions(&["3", "2"]);
    client.await_log("has stopped answering");
    link.block_udp(false);
    await_versions(&["3", "2", "3"]);
    ping_pong(&ends);
}

#[lab::test]
fn addresses_and_connections_outlast_an_upgrade_and_a_restart_with_no_leak_between() {
    let (testbed, mut hub) = testbed();
    let laptop = &testbed.laptop;
    let guest = testbed.client_host(1);
    let bob = testbed.join(&guest, "bob", "3", "");
    let _ana = testbed.join(laptop, "ana", "2", "");
    let flows = [laptop, &guest].map(|host| flow(host, &testbed.office, OFFICE[1]));
    hub.upgrade();
    flows.iter().for_each(ping_pong);
    assert_eq!(hub.record("upgraded")["protocol"], "ip");
    hub.process().await_log("has drained");

    bob.signal(Signal::STOP);
    hub.kill();
    assert!(!testbed.gateway.run("ip link").success().contains("fs-vpn"));
    assert!(laptop.run("ip route get 10.1.0.2").success().contains("farspan0"));
    hub.start_by(privileged_farspan().arg("run"));
    // ana reconnects first, and must not get the first address, which is bob's.
    ping_pong(&flows[0]);
    bob.signal(Signal::CONT);
    ping_pong(&flows[1]);

    hub.stop();
}

#[lab::test]
fn only_the_address_that_has_proved_to_be_the_relay_is_left_out_of_the_routes() {
    let (testbed, hub) = testbed();
    sandbox::overlay("/etc/hosts", "10.1.0.9 vpn.test\n192.0.2.1 vpn.test\n10.1.0.2 vpn.test\n");
    let _client = testbed.join(&testbed.laptop, "ana", "2", "");
    hub.upgrade();
    await_ping(&testbed.laptop, OFFICE[0]);
    assert!(testbed.laptop.run("ip route get 10.1.0.9").success().contains("farspan0"));
}

#[lab::test]
fn a_machine_without_ipv6_takes_the_rest() {
    let (testbed, _hub) = testbed();
    testbed.laptop.sysctl("ipv6/conf/all/disable_ipv6", "1");
    testbed
        .join(&testbed.laptop, "ana", "3", "")
        .await_log("has 100.96.0.2/32 and routes 10.1.0.0/16, by");
    let _client = testbed.join(&testbed.laptop, "ana", "3", "");
    await_ping(&testbed.laptop, OFFICE[0]);
    assert!(!ping(&testbed.laptop, OFFICE[1]).contains("bytes from"));
}

#[lab::test]
fn a_full_tunnel_in_one_family_lets_nothing_out_in_the_other() {
    let testbed = VpnTestbed::build();
    let laptop = &testbed.laptop;
    laptop.ip("route add default via 192.0.2.1");
    laptop.ip("route add default via 2001:db8:ffff::1");
    let reach = |ip: &str| {
        let origin = testbed.office.within(|| Origin::on("[::]:0"));
        let address = SocketAddr::new(ip.parse().unwrap(), origin.address.port());
        laptop.within(|| TcpStream::connect(address)).map(drop).map_err(|error| error.kind())
    };
    let rules = "allow_targets = ['public', '10.1.0.0/16', 'fd01::/64']";
    for (vpn, inside, blocked) in [
        ("pool = '100.96.0.0/24'", 0, "::/0"),
        ("pool = 'fd00:96::/64'", 1, "0.0.0.0/0"),
        (&format!("{POOL}, routes = '0.0.0.0/0'"), 0, "::/0"),
    ] {
        let outside = OFFICE[1 - inside];
        let _hub = testbed.serve(&format!("{rules}\nvpn = {{ {vpn} }}"));
        assert_eq!(reach(outside), Ok(()));
        let mut client = testbed.join(laptop, "ana", "2", "");
        assert_eq!(reach(OFFICE[inside]), Ok(()));
        assert!(reach(outside).is_err_and(|kind| kind != ErrorKind::TimedOut), "{vpn}");
        client.await_log(&format!("blocks {blocked}"));
        client.signal(Signal::TERM);
        // A connection that began on the device would keep its address, and wait for minutes.
        client.exit_code();
        assert_eq!(reach(outside), Ok(()));
    }

    let _hub = testbed.serve(&format!("{rules}\nvpn = {{ pool = '100.96.0.0/24' }}"));
    laptop.sysctl("ipv6/conf/default/disable_ipv6", "1");
    let output = laptop.within(|| run(&mut testbed.client("ana", "2", "")));
    output.fails(1, &["IPv6 would leave outside the tunnel"]);
    let _client = testbed.join(laptop, "ana", "2", "--target 0.0.0.0/0");
    assert_eq!(OFFICE.map(reach), [Ok(()), Ok(())]);
}

#[lab::test]
fn a_tunnel_takes_a_hashed_secret_and_ends_with_it() {
    // This is a hash of `ana-s3cret`.
    let hash = "$2b$04$UXnRFjPkulb1mE3J/HaO0u6hltubZZvsrf6u0JAhtDj6sOfnIZK/K";
    let testbed = VpnTestbed::build();
    let users = format!("users = [{{ name = 'ana', secret = '{hash}' }}]");
    let hub = testbed.serve(&format!("{OPEN}\n{users}\nvpn = {{ {POOL} }}"));
    let client = testbed.join(&testbed.laptop, "ana", "3", "");
    await_ping(&testbed.laptop, OFFICE[0]);
    hub.edit(hash, "changed");
    assert_eq!(hub.cli("reload --json").json()["closed"], 1);
    client.await_log("407");
    assert!(testbed.laptop.run("ip route get 10.1.0.2").success().contains("farspan0"));
}

#[lab::test]
fn each_failure_says_what_to_do() {
    let testbed = VpnTestbed::build();
    let mut hub =
        testbed.serve(&format!("{OPEN}\nvpn = {{ pool = '100.96.0.0/30', dev = 'corp0' }}"));
    let laptop = &testbed.laptop;
    let ca = testbed.ca.file.display();
    let vpn = |mut program: std::process::Command, arguments: &str| {
        laptop.within(|| run(program.arg("vpn").args(arguments.split(' '))))
    };
    vpn(farspan(), "https://vpn.test").fails(1, &["CAP_NET_ADMIN", "sudo"]);
    vpn(privileged_farspan(), "https://vpn.test --dev eth0")
        .fails(1, &["another interface has its name"]);
    vpn(privileged_farspan(), "http://vpn.test").fails(2, &["needs an https URL"]);
    vpn(privileged_farspan(), "hq").fails(2, &["no relay is called \"hq\""]);
    vpn(privileged_farspan(), "https://192.0.2.1:9").fails(1, &["refused"]);
    let wrong = vpn(privileged_farspan(), &format!("https://ana:hunter2@vpn.test --ca {ca}"));
    assert!(!wrong.stderr.contains("hunter2"));
    wrong.fails(1, &["407", "check its user"]);

    let _first = testbed.join(laptop, "ana", "3", "");
    laptop.within(|| run(&mut testbed.client("bob", "2", ""))).fails(1, &["503", "widen `pool`"]);
    hub.record("out_of_addresses");
    assert_eq!(
        hub.service("vpn")["vpn"],
        serde_json::json!({ "dev": "corp0", "tunnels": 1, "capacity": 1 })
    );

    testbed.gateway.ip("link delete corp0");
    hub.process().await_log("`farspan reload` makes it again");
    hub.reload();
    await_ping(laptop, OFFICE[0]);

    hub.kill();
    hub.cli("run").fails(1, &["service vpn", "CAP_NET_ADMIN"]);
}
