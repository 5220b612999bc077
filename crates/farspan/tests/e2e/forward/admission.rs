//! `allow`, `deny` and `limits`.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use crate::support::*;

fn testbed(listen: &str, rules: &str) -> (Testbed, LoadGenerator) {
    let origin = named_origin("127.0.0.1:80", 'a');
    let forward = &format!("protocol = 'both'\n{rules}");
    (Testbed::new(Local, ForwardOptions { forward, listen, ..TCP }, "127.0.0.1:80"), origin)
}

fn admitted(source: &str, to: &str) -> std::net::TcpStream {
    let stream = connect_from(source, address(to)).unwrap();
    origin_of(&stream).unwrap();
    stream
}

#[lab::test]
fn the_longest_prefix_decides_for_tcp_and_udp_on_a_listener_of_both_families() {
    let (testbed, _origin) =
        testbed("[::]:8080", "allow = ['127.1.0.0/16', '127.1.2.3']\ndeny = '127.1.2.0/24'");
    let to = address("127.0.0.1:8080");
    for source in ["127.1.0.1:0", "127.1.2.3:0"] {
        admitted(source, "127.0.0.1:8080");
        assert_eq!(origin_of_datagram(&udp(source), to), 'a');
    }
    for source in ["127.0.0.1:0", "127.1.2.4:0"] {
        expect_refused(connect_from(source, to));
        udp(source).send_to(b"hello", to).unwrap();
    }
    expect_refusal(address("[::1]:8080"));
    testbed.entry().await_ended("test", "denied", 5);
    let record = testbed.entry().record("denied");
    assert!(
        record["target"].is_null() && record["client"].as_str().unwrap().starts_with("127."),
        "{record}"
    );
    assert_eq!(testbed.entry().service("test")["state"], "up");
}

#[lab::test]
fn flows_are_limited_in_all_and_for_each_client_with_ipv6_by_its_64() {
    for ip in ["fd00::1", "fd00::2", "fd00:0:0:1::1"] {
        Host::current().ip(&format!("address add {ip}/128 dev lo nodad"));
    }
    let (testbed, _origin) = testbed("[::]:8080", "limits = { flows = 4, flows_per_client = 2 }");
    let [first, _second] =
        ["[fd00::1]:0", "[fd00::2]:0"].map(|source| admitted(source, "[::1]:8080"));
    expect_refused(connect_from("[fd00::2]:0", testbed.address));
    testbed.entry().await_ended("test", "client_limit", 1);

    let _others =
        [admitted("[fd00:0:0:1::1]:0", "[::1]:8080"), admitted("127.0.0.1:0", "127.0.0.1:8080")];
    expect_refusal(address("127.0.0.1:8080"));
    udp("127.0.0.1:0").send_to(b"hello", "127.0.0.1:8080").unwrap();
    testbed.entry().await_ended("test", "flow_limit", 2);

    drop(first);
    testbed.entry().await_ended("test", "finished", 1);
    admitted("[fd00::2]:0", "[::1]:8080");
}

#[lab::test]
fn a_clients_rate_holds_through_a_reload_and_spares_other_clients() {
    let (testbed, _origin) = testbed("127.0.0.1:8080", "limits = { new_flows_per_client = '3/h' }");
    (0..3).for_each(|_| _ = admitted("127.0.0.1:0", "127.0.0.1:8080"));
    expect_refusal(testbed.address);
    testbed.entry().reload();
    expect_refusal(testbed.address);
    admitted("127.0.0.2:0", "127.0.0.1:8080");
    testbed.entry().await_ended("test", "rate_limit", 2);
}

#[lab::test(Local, ToSpoke)]
fn bandwidth_is_shared_by_all_flows_and_loses_no_byte(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(
        topology,
        ForwardOptions { forward: "limits = { bandwidth = '2MB/s' }", ..TCP },
    );
    let flows = [(); 4].map(|()| testbed.flow(&origin));
    let start = Instant::now();
    std::thread::scope(|scope| {
        flows.iter().for_each(|flow| _ = scope.spawn(|| exchange(flow, 600_000)))
    });
    // A slow machine only makes it take longer.
    assert!(start.elapsed() > Duration::from_secs(1));
}

#[lab::test]
fn a_reload_lifts_the_bandwidth_of_an_open_flow() {
    let (testbed, origin) = Testbed::with_origin(
        Local,
        ForwardOptions { forward: "limits = { bandwidth = '1kB/s' }", ..TCP },
    );
    let [mut client, mut target] = testbed.flow(&origin);
    client.write_all(&[0; 100_000]).unwrap();
    let early = target.read(&mut [0; 100_000]).unwrap();
    assert!(early < 50_000);
    testbed.entry().edit("bandwidth = '1kB/s'", "");
    testbed.entry().reload();
    expect(target, vec![0; 100_000 - early]);
}

#[lab::test]
fn datagrams_beyond_the_bandwidth_are_dropped_and_counted() {
    let (testbed, _origin) = testbed("127.0.0.1:8080", "limits = { bandwidth = '1kB/s' }");
    let client = udp("127.0.0.1:0");
    assert_eq!(origin_of_datagram(&client, testbed.address), 'a');
    (0..20).for_each(|_| _ = client.send_to(&[0; 5000], testbed.address));
    wait_until("the drops", || {
        testbed.entry().service("test")["dropped"]["bandwidth"].as_u64() >= Some(15)
    });
}
