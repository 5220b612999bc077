//! What `farspan vpn` does to its machine, and how it stays connected.

use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Stdio;
use std::time::Duration;

use farspan_lab::peers::{ssh, sshd};
use farspan_lab::vpn::{Campus, OFFICE, OPEN, POOL};
use farspan_lab::{Cable, Host, Shape, eventually, farspan, privileged_farspan, run, sandbox};
use rustix::process::Signal;

use crate::traffic::{Origin, chat, expect};
use crate::vpn::{await_ping, campus, flow, ping};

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

#[test]
fn ssh_outlasts_a_change_of_network_under_a_default_route_and_nothing_is_left_behind() {
    sandbox::test(|| {
        let campus = Campus::build();
        let Campus { gateway, office, .. } = &campus;
        // The tunnel that it has left behind must not count against it.
        let users: String = (1..=3)
            .map(|it| {
                format!("{{ name = 'u{it}', secret = 'u{it}-s3cret', limits = {{ flows = 1 }} }},")
            })
            .collect();
        let hub = campus.serve(&format!(
            "{OPEN}\nvpn = {{ {POOL}, routes = ['0.0.0.0/0', '::/0'] }}\nusers = [{users}]"
        ));
        let _sshd = office.within(|| sshd("0.0.0.0:2222"));
        for (number, http, signal) in
            [(1, "3", Signal::KILL), (2, "2", Signal::TERM), (3, "1.1", Signal::KILL)]
        {
            // Its own default route is the only way to the relay.
            let laptop = campus.guest(number);
            laptop.sysctl("ipv4/conf/all/rp_filter", "1");
            let join = || campus.join(&laptop, &format!("u{number}"), http, "");
            let mut client = join();
            client.says("0.0.0.0/0, ::/0 but the relay's 192.0.2.1,");
            let way = |to| laptop.run(&format!("ip -j route get {to}")).json()[0]["dev"].take();
            assert_eq!(
                ["192.0.2.1", "192.0.2.0", "11.0.0.1", "2a00::1"].map(way),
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
                !bare.contains("farspan")
                    && !bare.contains("192.0.2.1")
                    && !bare.contains("100.96."),
                "{bare}"
            );
            drop(join());
            assert_eq!(network_state(&laptop), bare);
        }
    });
}

#[test]
fn it_falls_back_when_udp_is_blocked_and_returns_to_http3() {
    sandbox::test(|| {
        let (campus, _hub) = campus();
        let laptop = Host::boot();
        let cable =
            Cable::lay([&laptop, &campus.gateway], Shape::new(Duration::from_millis(10), 200.0));
        laptop.ip(&format!("route add default via {}", cable.addresses[1]));
        let client = campus.join(&laptop, "ana", "auto", "");
        let ends = flow(&laptop, &campus.office, OFFICE[0]);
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
        cable.block_udp(true);
        chat(&ends);
        await_versions(&["3", "2"]);
        client.says("has stopped answering");
        cable.block_udp(false);
        await_versions(&["3", "2", "3"]);
        chat(&ends);
    });
}

#[test]
fn addresses_and_connections_outlast_an_upgrade_and_a_restart_with_no_leak_between() {
    sandbox::test(|| {
        let (campus, mut hub) = campus();
        let (laptop, guest) = (&campus.laptop, campus.guest(1));
        let (bob, _ana) =
            (campus.join(&guest, "bob", "3", ""), campus.join(laptop, "ana", "2", ""));
        let flows = [laptop, &guest].map(|host| flow(host, &campus.office, OFFICE[1]));
        hub.cli("upgrade").success();
        flows.iter().for_each(chat);
        assert_eq!(hub.record("upgraded")["protocol"], "ip");
        hub.process().says("has drained");

        bob.signal(Signal::STOP);
        hub.kill();
        assert!(!campus.gateway.run("ip link").success().contains("fs-vpn"));
        assert!(laptop.run("ip route get 10.1.0.2").success().contains("farspan0"));
        hub.start_by(privileged_farspan().arg("run"));
        // She is back first, and does not get the first address.
        chat(&flows[0]);
        bob.signal(Signal::CONT);
        chat(&flows[1]);

        hub.process().signal(Signal::TERM);
        assert_eq!(hub.process_mut().exit_code(), Some(0));
    });
}

#[test]
fn only_the_address_that_has_proved_to_be_the_relay_is_left_out_of_the_routes() {
    sandbox::test(|| {
        let (campus, hub) = campus();
        sandbox::overlay(
            "/etc/hosts",
            "10.1.0.9 vpn.test\n192.0.2.1 vpn.test\n10.1.0.2 vpn.test\n",
        );
        let _client = campus.join(&campus.laptop, "ana", "2", "");
        hub.cli("upgrade").success();
        await_ping(&campus.laptop, OFFICE[0]);
        assert!(campus.laptop.run("ip route get 10.1.0.9").success().contains("farspan0"));
    });
}

#[test]
fn a_machine_without_ipv6_takes_the_rest() {
    sandbox::test(|| {
        let (campus, _hub) = campus();
        campus.laptop.sysctl("ipv6/conf/all/disable_ipv6", "1");
        campus
            .join(&campus.laptop, "ana", "3", "")
            .says("has 100.96.0.2/32 and routes 10.1.0.0/16, by");
        let _client = campus.join(&campus.laptop, "ana", "3", "");
        await_ping(&campus.laptop, OFFICE[0]);
        assert!(!ping(&campus.laptop, OFFICE[1]).contains("bytes from"));
    });
}

#[test]
fn a_full_tunnel_in_one_family_lets_nothing_out_in_the_other() {
    sandbox::test(|| {
        let campus = Campus::build();
        let laptop = &campus.laptop;
        laptop.ip("route add default via 192.0.2.1");
        laptop.ip("route add default via 2001:db8:ffff::1");
        let reach = |ip: &str| {
            let origin = campus.office.within(|| Origin::on("[::]:0"));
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
            let _hub = campus.serve(&format!("{rules}\nvpn = {{ {vpn} }}"));
            assert_eq!(reach(outside), Ok(()));
            let client = campus.join(laptop, "ana", "2", "");
            assert_eq!(reach(OFFICE[inside]), Ok(()));
            assert!(reach(outside).is_err_and(|kind| kind != ErrorKind::TimedOut), "{vpn}");
            client.says(&format!("blocks {blocked}"));
            client.signal(Signal::TERM);
            eventually("the device to go", || reach(outside).ok());
        }

        let _hub = campus.serve(&format!("{rules}\nvpn = {{ pool = '100.96.0.0/24' }}"));
        laptop.sysctl("ipv6/conf/default/disable_ipv6", "1");
        let outcome = laptop.within(|| run(&mut campus.client("ana", "2", "")));
        outcome.fails(1, &["IPv6 would leave outside the tunnel"]);
        let _client = campus.join(laptop, "ana", "2", "--target 0.0.0.0/0");
        assert_eq!(OFFICE.map(reach), [Ok(()), Ok(())]);
    });
}

#[test]
fn a_tunnel_takes_a_hashed_secret_and_ends_with_it() {
    sandbox::test(|| {
        // Of `ana-s3cret`.
        let hash = "$2b$04$UXnRFjPkulb1mE3J/HaO0u6hltubZZvsrf6u0JAhtDj6sOfnIZK/K";
        let campus = Campus::build();
        let users = format!("users = [{{ name = 'ana', secret = '{hash}' }}]");
        let hub = campus.serve(&format!("{OPEN}\n{users}\nvpn = {{ {POOL} }}"));
        let client = campus.join(&campus.laptop, "ana", "3", "");
        await_ping(&campus.laptop, OFFICE[0]);
        hub.edit(hash, "changed");
        assert_eq!(hub.cli("reload --json").json()["closed"], 1);
        client.says("407");
        assert!(campus.laptop.run("ip route get 10.1.0.2").success().contains("farspan0"));
    });
}

#[test]
fn each_failure_says_what_to_do() {
    sandbox::test(|| {
        let campus = Campus::build();
        let mut hub =
            campus.serve(&format!("{OPEN}\nvpn = {{ pool = '100.96.0.0/30', dev = 'corp0' }}"));
        let (laptop, ca) = (&campus.laptop, campus.ca.file.display());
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

        let _first = campus.join(laptop, "ana", "3", "");
        laptop
            .within(|| run(&mut campus.client("bob", "2", "")))
            .fails(1, &["503", "widen `pool`"]);
        hub.record("out_of_addresses");
        assert_eq!(
            hub.service("vpn")["vpn"],
            serde_json::json!({ "dev": "corp0", "tunnels": 1, "capacity": 1 })
        );

        campus.gateway.ip("link delete corp0");
        hub.process().says("`farspan reload` makes it again");
        hub.cli("reload").success();
        await_ping(laptop, OFFICE[0]);

        hub.kill();
        hub.cli("run").fails(1, &["service vpn", "CAP_NET_ADMIN"]);
    });
}
