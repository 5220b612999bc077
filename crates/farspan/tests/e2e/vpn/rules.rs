//! Where a VPN's clients may send, and what a reload does to their tunnels.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};

use super::*;

/// Whether a connection is made. One that is not must be refused by ICMP, and not left to time out.
#[track_caller]
fn reaches(from: &Host, ip: &str, port: u16) -> bool {
    let outcome = from.within(|| {
        TcpStream::connect_timeout(&SocketAddr::new(ip.parse().unwrap(), port), TIMEOUT)
    });
    outcome
        .inspect_err(|error| {
            assert!(!matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::ConnectionRefused))
        })
        .is_ok()
}

#[lab::test]
fn the_rules_on_targets_check_each_packet() {
    let testbed = VpnTestbed::build();
    let hub = testbed.serve(&format!("allow_targets = ['10.1.0.2', '[fd01::/64]:80-81']\ndeny_targets = '*:81'\nvpn = {{ {POOL}, routes = ['10.1.0.0/16', 'fd01::/64'] }}\n\
        users = [{{ name = 'ana', secret = 'ana-s3cret' }}, {{ name = 'bob', secret = 'bob-s3cret', allow_targets = '10.0.0.0/8:82', limits = {{ flows = 1 }} }}]"));
    let laptop = &testbed.laptop;
    let guest = &testbed.client_host(1);
    let _origins = [&testbed.office, &testbed.gateway]
        .map(|host| [80, 81, 82].map(|port| host.within(|| Origin::on(&format!("[::]:{port}")))));
    let _clients = (testbed.join(laptop, "ana", "3", ""), testbed.join(guest, "bob", "2", ""));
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
    laptop.within(|| run(&mut testbed.client("bob", "3", ""))).fails(1, &["503"]);

    hub.edit("deny_targets", "mode = 'watch'\ndeny_targets");
    hub.reload();
    wait_until("the new rules", || reaches(laptop, OFFICE[0], 81));
    assert_eq!(verdicts(laptop, "10.1.0.1"), [false; 3]);
    assert_eq!(tunnel_record(&hub)["would_refuse"], true);
}

#[lab::test]
fn clients_reach_each_other_only_when_that_is_allowed() {
    let testbed = VpnTestbed::build();
    let hub = testbed
        .serve(&format!("allow_targets = ['100.96.0.0/24', 'fd00:96::/64']\nvpn = {{ {POOL} }}"));
    let laptop = &testbed.laptop;
    let guest = &testbed.client_host(1);
    let _clients = (testbed.join(laptop, "ana", "3", ""), testbed.join(guest, "bob", "3", ""));
    assert!(ping(laptop, "100.96.0.1").contains("bytes from"));
    assert!(
        ping(laptop, "100.96.0.3").contains("filtered")
            && ping(laptop, "fd00:96::3").contains("prohibited")
    );

    hub.edit(
        "['100.96.0.0/24', 'fd00:96::/64']\nvpn = {",
        "'10.1.0.0/16'\nvpn = { client_to_client = true,",
    );
    hub.reload();
    for address in ["100.96.0.3", "fd00:96::3"] {
        await_ping(laptop, address);
        ping_pong(&flow(laptop, guest, address));
    }
    for own in ["100.96.0.1", "100.96.0.255", "10.1.0.255"] {
        assert!(ping(laptop, own).contains("filtered"), "{own}");
    }
}

#[lab::test]
fn a_reload_changes_an_open_tunnel_and_ends_that_of_a_user_who_has_gone() {
    let (testbed, hub) = testbed();
    let laptop = &testbed.laptop;
    let client = testbed.join(laptop, "ana", "3", "");
    let id = tunnel_record(&hub)["id"].take();
    let ends = flow(laptop, &testbed.office, OFFICE[1]);
    hub.edit("100.96.0.0/24", "100.97.0.0/24");
    hub.edit("10.1.0.0/16", "10.1.0.0/24");
    hub.edit("fd00:96::/64", "fd00:96::/48");
    hub.reload();
    client.await_log("100.97.0.2/32, fd00:96::2/128 and routes 10.1.0.0/24, fd01::/64");
    assert_eq!(
        laptop.run("ip route show dev farspan0").success().trim(),
        "10.1.0.0/24 proto static scope link"
    );
    assert!(
        [laptop, &testbed.gateway]
            .iter()
            .all(|host| !host.run("ip address").success().contains("100.96."))
    );
    OFFICE.into_iter().for_each(|address| await_ping(laptop, address));
    ping_pong(&ends);
    assert_eq!(tunnel_record(&hub)["id"], id);

    hub.edit("ana-s3cret", "another");
    hub.reload();
    assert_eq!(hub.record("unauthorized")["id"], id);
    client.await_log("407");
    hub.edit("vpn = ", "# ");
    hub.reload();
    wait_until("the device to go", || !testbed.gateway.run("ip link").success().contains("fs-vpn"));
}

#[lab::test]
fn a_scope_narrows_the_routes_and_a_name_counts_for_the_rules() {
    let testbed = VpnTestbed::build();
    let _hub = testbed.serve(&format!("allow_targets = ['10.1.1.0/24', {{ target = 'git.corp:22', within = '10.1.0.0/16' }}]\nvpn = {{ {POOL}, routes = '10.1.0.0/16' }}"));
    let laptop = &testbed.laptop;
    let _origins =
        [22, 23].map(|port| testbed.office.within(|| Origin::on(&format!("[::]:{port}"))));
    for (target, routes, verdicts) in [
        ("10.1.0.0/30", "10.1.0.0/30", [false; 2]),
        ("10.0.0.0/8", "10.1.0.0/16", [false; 2]),
        ("git.corp", "10.1.0.2/32", [true, false]),
    ] {
        let client = testbed.join(laptop, "ana", "3", &format!("--target {target}"));
        assert_eq!(client.await_log("100.96.0.2/32 and routes "), format!("{routes}, by HTTP/3"));
        assert_eq!([22, 23].map(|port| reaches(laptop, OFFICE[0], port)), verdicts);
    }
    // One of these names exists, and the refusal must not reveal which.
    for target in ["10.2.0.0/16", "hr.corp", "no.corp"] {
        laptop
            .within(|| run(&mut testbed.client("ana", "2", &format!("--target {target}"))))
            .fails(1, &["403", &format!("do not allow {target}")]);
    }
}

#[lab::test]
fn what_the_host_still_needs_is_said_and_doing_so_is_enough() {
    let testbed = VpnTestbed::build();
    let VpnTestbed { laptop, gateway, office, .. } = &testbed;
    gateway.sysctl("ipv4/ip_forward", "0");
    office.ip("route delete default");
    let hub = testbed.serve(&format!(
        "{OPEN}\nvpn = {{ pool = '100.96.0.0/24', routes = ['10.1.0.0/16', '10.2.0.0/16'] }}"
    ));
    hub.process().await_log("add \"10.2.0.0/16\" to `allow_targets`");
    let _client = testbed.join(laptop, "ana", "3", "");
    let report = hub.cli("check --json").json();
    let [forwarding, nat] = [&report["warnings"][1], &report["notes"][0]]
        .map(|advice| advice.as_str().unwrap().split('`').nth(1).unwrap());
    assert_eq!(forwarding, "sysctl -w net.ipv4.ip_forward=1");
    gateway.sysctl("ipv4/ip_forward", "1");
    run(tool("sh").args(["-c", nat])).success();
    assert_eq!(
        flow(laptop, office, OFFICE[0])[1].peer_addr().unwrap().ip().to_string(),
        "10.1.0.1"
    );
    assert_eq!(hub.cli("check --json").json()["warnings"].as_array().unwrap().len(), 1);
}
