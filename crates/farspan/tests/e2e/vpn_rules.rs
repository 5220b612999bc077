//! Where a VPN's clients may send, and what a reload does to their tunnels.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};

use farspan_lab::vpn::{Campus, OFFICE, OPEN, POOL};
use farspan_lab::{Host, eventually, run, sandbox, tool};

use crate::traffic::{Origin, chat};
use crate::vpn::{await_ping, campus, flow, ping, tunnel_record};

/// Whether a connection is made. One that is not must be refused by ICMP, and not left to time out.
#[track_caller]
fn reaches(from: &Host, ip: &str, port: u16) -> bool {
    let outcome = from.within(|| {
        TcpStream::connect_timeout(
            &SocketAddr::new(ip.parse().unwrap(), port),
            farspan_lab::PATIENCE,
        )
    });
    outcome
        .inspect_err(|error| {
            assert!(!matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::ConnectionRefused))
        })
        .is_ok()
}

#[test]
fn the_rules_on_targets_judge_each_packet() {
    sandbox::test(|| {
        let campus = Campus::build();
        let hub = campus.serve(&format!("allow_targets = ['10.1.0.2', '[fd01::/64]:80-81']\ndeny_targets = '*:81'\nvpn = {{ {POOL}, routes = ['10.1.0.0/16', 'fd01::/64'] }}\n\
            users = [{{ name = 'ana', secret = 'ana-s3cret' }}, {{ name = 'bob', secret = 'bob-s3cret', allow_targets = '10.0.0.0/8:82', limits = {{ flows = 1 }} }}]"));
        let (laptop, guest) = (&campus.laptop, &campus.guest(1));
        let _origins = [&campus.office, &campus.gateway].map(|host| {
            [80, 81, 82].map(|port| host.within(|| Origin::on(&format!("[::]:{port}"))))
        });
        let _clients = (campus.join(laptop, "ana", "3", ""), campus.join(guest, "bob", "2", ""));
        let verdicts = |from, ip| [80, 81, 82].map(|port| reaches(from, ip, port));
        assert_eq!(verdicts(laptop, OFFICE[0]), [true, false, true]);
        assert_eq!(verdicts(laptop, OFFICE[1]), [true, false, false]);
        assert_eq!(verdicts(laptop, "10.1.0.1"), [false; 3]);
        assert_eq!(verdicts(guest, OFFICE[0]), [false, false, true]);
        assert!(
            ping(laptop, OFFICE[0]).contains("bytes from")
                && ping(laptop, OFFICE[1]).contains("prohibited")
        );
        assert!(hub.service("vpn")["dropped"]["target_denied"].as_u64() >= Some(9));
        laptop.within(|| run(&mut campus.client("bob", "3", ""))).fails(1, &["503"]);

        hub.edit("deny_targets", "mode = 'watch'\ndeny_targets");
        hub.cli("reload").success();
        eventually("the new rules", || reaches(laptop, OFFICE[0], 81).then_some(()));
        assert_eq!(verdicts(laptop, "10.1.0.1"), [false; 3]);
        assert_eq!(tunnel_record(&hub)["would_refuse"], true);
    });
}

#[test]
fn clients_reach_each_other_only_when_that_is_allowed() {
    sandbox::test(|| {
        let campus = Campus::build();
        let hub = campus.serve(&format!(
            "allow_targets = ['100.96.0.0/24', 'fd00:96::/64']\nvpn = {{ {POOL} }}"
        ));
        let (laptop, guest) = (&campus.laptop, &campus.guest(1));
        let _clients = (campus.join(laptop, "ana", "3", ""), campus.join(guest, "bob", "3", ""));
        assert!(ping(laptop, "100.96.0.1").contains("bytes from"));
        assert!(
            ping(laptop, "100.96.0.3").contains("filtered")
                && ping(laptop, "fd00:96::3").contains("prohibited")
        );

        hub.edit(
            "['100.96.0.0/24', 'fd00:96::/64']\nvpn = {",
            "'10.1.0.0/16'\nvpn = { client_to_client = true,",
        );
        hub.cli("reload").success();
        for address in ["100.96.0.3", "fd00:96::3"] {
            await_ping(laptop, address);
            chat(&flow(laptop, guest, address));
        }
        for own in ["100.96.0.1", "100.96.0.255", "10.1.0.255"] {
            assert!(ping(laptop, own).contains("filtered"), "{own}");
        }
    });
}

#[test]
fn a_reload_changes_an_open_tunnel_and_ends_that_of_a_user_who_has_gone() {
    sandbox::test(|| {
        let (campus, hub) = campus();
        let laptop = &campus.laptop;
        let client = campus.join(laptop, "ana", "3", "");
        let (id, ends) =
            (tunnel_record(&hub)["id"].take(), flow(laptop, &campus.office, OFFICE[1]));
        hub.edit("100.96.0.0/24", "100.97.0.0/24");
        hub.edit("10.1.0.0/16", "10.1.0.0/24");
        hub.edit("fd00:96::/64", "fd00:96::/48");
        hub.cli("reload").success();
        client.says("100.97.0.2/32, fd00:96::2/128 and routes 10.1.0.0/24, fd01::/64");
        assert_eq!(
            laptop.run("ip route show dev farspan0").success().trim(),
            "10.1.0.0/24 proto static scope link"
        );
        assert!(
            [laptop, &campus.gateway]
                .iter()
                .all(|host| !host.run("ip address").success().contains("100.96."))
        );
        OFFICE.into_iter().for_each(|address| await_ping(laptop, address));
        chat(&ends);
        assert_eq!(tunnel_record(&hub)["id"], id);

        hub.edit("ana-s3cret", "another");
        hub.cli("reload").success();
        assert_eq!(hub.record("unauthorized")["id"], id);
        client.says("407");
        hub.edit("vpn = ", "# ");
        hub.cli("reload").success();
        eventually("the device to go", || {
            (!campus.gateway.run("ip link").success().contains("fs-vpn")).then_some(())
        });
    });
}

#[test]
fn a_scope_narrows_the_routes_and_a_name_counts_for_the_rules() {
    sandbox::test(|| {
        let campus = Campus::build();
        let _hub = campus.serve(&format!("allow_targets = ['10.1.1.0/24', {{ target = 'git.corp:22', within = '10.1.0.0/16' }}]\nvpn = {{ {POOL}, routes = '10.1.0.0/16' }}"));
        let (laptop, _origins) = (
            &campus.laptop,
            [22, 23].map(|port| campus.office.within(|| Origin::on(&format!("[::]:{port}")))),
        );
        for (target, routes, verdicts) in [
            ("10.1.0.0/30", "10.1.0.0/30", [false; 2]),
            ("10.0.0.0/8", "10.1.0.0/16", [false; 2]),
            ("git.corp", "10.1.0.2/32", [true, false]),
        ] {
            let client = campus.join(laptop, "ana", "3", &format!("--target {target}"));
            assert_eq!(client.says("100.96.0.2/32 and routes "), format!("{routes}, by HTTP/3"));
            assert_eq!([22, 23].map(|port| reaches(laptop, OFFICE[0], port)), verdicts);
        }
        // One of these names exists, and that does not show.
        for target in ["10.2.0.0/16", "hr.corp", "no.corp"] {
            laptop
                .within(|| run(&mut campus.client("ana", "2", &format!("--target {target}"))))
                .fails(1, &["403", &format!("do not allow {target}")]);
        }
    });
}

#[test]
fn what_the_host_still_needs_is_said_and_doing_so_is_enough() {
    sandbox::test(|| {
        let campus = Campus::build();
        let Campus { laptop, gateway, office, .. } = &campus;
        gateway.sysctl("ipv4/ip_forward", "0");
        office.ip("route delete default");
        let hub = campus.serve(&format!(
            "{OPEN}\nvpn = {{ pool = '100.96.0.0/24', routes = ['10.1.0.0/16', '10.2.0.0/16'] }}"
        ));
        hub.process().says("add \"10.2.0.0/16\" to `allow_targets`");
        let (_client, report) =
            (campus.join(laptop, "ana", "3", ""), hub.cli("check --json").json());
        let [forwarding, nat] = [&report["warnings"][1], &report["notes"][0]]
            .map(|it| it.as_str().unwrap().split('`').nth(1).unwrap());
        assert_eq!(forwarding, "sysctl -w net.ipv4.ip_forward=1");
        gateway.sysctl("ipv4/ip_forward", "1");
        run(tool("sh").args(["-c", nat])).success();
        assert_eq!(
            flow(laptop, office, OFFICE[0])[1].peer_addr().unwrap().ip().to_string(),
            "10.1.0.1"
        );
        assert_eq!(hub.cli("check --json").json()["warnings"].as_array().unwrap().len(), 1);
    });
}
