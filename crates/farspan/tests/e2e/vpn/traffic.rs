//! Real programs through a VPN, and both of its ends against connect-ip-go.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;

use peers::{listening, ssh, sshd};

use super::*;

#[lab::test]
fn programs_work_by_http1() {
    programs_work("1.1");
}

#[lab::test]
fn programs_work_by_http2() {
    programs_work("2");
}

#[lab::test]
fn programs_work_by_http3() {
    programs_work("3");
}

fn programs_work(http: &str) {
    let (testbed, hub) = testbed();
    let VpnTestbed { laptop, office, .. } = &testbed;
    let body = random_bytes(1, 2 << 20);
    let mut client = testbed.join(laptop, "ana", http, "");
    assert_eq!(
        client.await_log("farspan0 has "),
        format!("100.96.0.2/32, fd00:96::2/128 and routes 10.1.0.0/16, fd01::/64, by HTTP/{http}")
    );
    let _servers = office.within(|| {
        (
            sshd("0.0.0.0:2222\nListenAddress [::]:2222"),
            listening(Process::start(tool("iperf3").arg("-s")), 5201),
        )
    });
    fs::write("sent", &body).unwrap();
    for address in OFFICE {
        // The gateway's kernel and its tunnel each take one hop.
        assert!(ping(laptop, address).contains("ttl=62"));
        // This ping is fragmented. In IPv6 the first reply is lost, and teaches the office the
        // tunnel's MTU.
        await_ping(laptop, &format!("-s 5000 {address}"));

        let origin =
            office.within(|| Origin::on(&SocketAddr::new(address.parse().unwrap(), 0).to_string()));
        let mut curl = laptop.within(|| {
            Process::start(tool("curl").args([
                "-q",
                "-sS",
                "-o",
                "body",
                &format!("http://{}/", origin.address),
            ]))
        });
        let mut server = origin.accept();
        assert!(
            ["100.96.0.2", "fd00:96::2"].contains(&&*server.peer_addr().unwrap().ip().to_string())
        );
        BufReader::new(&server).lines().find(|line| line.as_ref().unwrap().is_empty());
        server.write_all(&[b"HTTP/1.0 200 OK\r\n\r\n", &body[..]].concat()).unwrap();
        drop(server);
        assert!(curl.exit_code() == Some(0) && fs::read("body").unwrap() == body);

        let files = (fs::File::open("sent").unwrap(), fs::File::create("back").unwrap());
        laptop
            .within(|| {
                run(ssh().args(["-p2222", "-llab", address, "cat"]).stdin(files.0).stdout(files.1))
            })
            .success();
        assert!(fs::read("back").unwrap() == body);

        // The server may still be closing its last test.
        let report = eventually("iperf3", || {
            Some(laptop.run(&format!("iperf3 -J -c {address} -n 20M -P 2")))
                .filter(|output| !output.stdout.contains("\"error\""))
        });
        assert!(report.json()["end"]["sum_received"]["bytes"].as_u64() > Some(1 << 20));
    }
    client.signal(rustix::process::Signal::INT);
    assert_eq!(client.exit_code(), Some(0));
    let record = hub.find_record(|record| record["protocol"] == "ip");
    assert_eq!(
        [&record["user"], &record["target"], &record["address"], &record["end"]],
        ["ana", "*", "100.96.0.2:0", "finished"]
    );
    assert!(
        record["bytes_up"].as_u64() > Some(4 << 20)
            && record["bytes_down"].as_u64() > Some(8 << 20)
    );
}

#[lab::test]
fn segments_are_merged_on_both_sides_unless_offloads_are_off() {
    let (testbed, hub) = testbed();
    let VpnTestbed { laptop, gateway, office, .. } = &testbed;
    for (flags, is_on) in [("", true), ("--no-offload", false)] {
        let _client = testbed.join(laptop, "ana", "3", flags);
        let counts = || {
            [(laptop, "farspan0"), (gateway, "fs-vpn")].map(|(host, device)| {
                host.run(&format!("ip -j -s link show {device}")).json()[0]["stats64"].take()
            })
        };
        let before = counts();
        for address in OFFICE {
            exchange(&flow(laptop, office, address), 4 << 20);
            let receiver =
                office.within(|| udp(&SocketAddr::new(address.parse().unwrap(), 0).to_string()));
            let sender = laptop
                .within(|| farspan_sys::egress::udp(receiver.local_addr().unwrap(), None).unwrap());
            let data = random_bytes(2, 20_500);
            assert_eq!(
                farspan_sys::udp::send(&sender, None, &data.chunks(1000).collect::<Vec<_>>())
                    .datagrams,
                21
            );
            assert!(data.chunks(1000).all(|sent| datagram(&receiver).0 == sent));
        }
        for (before, after) in before.iter().zip(counts()) {
            for direction in ["rx", "tx"] {
                let [bytes, packets] = ["bytes", "packets"].map(|counter| {
                    after[direction][counter].as_u64().unwrap()
                        - before[direction][counter].as_u64().unwrap()
                });
                assert_eq!(bytes / packets > 1400, is_on, "{direction}: {after}");
            }
        }
        hub.edit("vpn = { ", if is_on { "vpn = { offload = false, " } else { "vpn = { " });
        hub.reload();
    }
    assert!(gateway.run("ip -d link show fs-vpn").success().contains("numqueues 2"));
}

#[lab::test]
fn a_packet_too_big_for_the_path_or_too_old_is_answered_on_either_side() {
    let (testbed, hub) = testbed();
    let VpnTestbed { laptop, gateway, office, .. } = &testbed;
    laptop.ip("link set eth0 mtu 1360");
    gateway.ip("link set wan0 mtu 1360");
    let _client = testbed.join(laptop, "ana", "3", "");
    // The office's packets lose a hop in the gateway's kernel first.
    for (from, to, ttl) in [
        (laptop, OFFICE[0], 1),
        (laptop, OFFICE[1], 1),
        (office, "100.96.0.2", 2),
        (office, "fd00:96::2", 2),
    ] {
        assert!(ping(from, &format!("-t {ttl} {to}")).contains("exceeded"), "{to}");
    }
    for (from, to, words) in [(laptop, OFFICE[0], "Frag needed"), (office, "fd00:96::2", "too big")]
    {
        wait_until(words, || {
            from.run(&format!("ping -n -c 1 -W 0.3 -M do -s 1340 {to}")).stdout.contains(words)
        });
        let mtu: usize = from.run(&format!("ip -j route get {to}")).json()[0]["metrics"][0]["mtu"]
            .to_string()
            .parse()
            .unwrap();
        assert!((1280..1300).contains(&mtu), "{mtu}");
    }
    // The other two directions must find the MTU by themselves, and this one may be fragmented.
    OFFICE.into_iter().for_each(|address| exchange(&flow(laptop, office, address), 1 << 20));
    office.ip("route flush cache");
    assert!(ping(office, "-M dont -s 1372 100.96.0.2").contains("1380 bytes from"));
    let dropped = &hub.service("vpn")["dropped"];
    assert!(dropped["ttl_expired"] == 2 && dropped["too_large"].as_u64() > Some(0), "{dropped}");
}

#[lab::test]
fn connect_ip_go_uses_our_server() {
    let (testbed, _hub) = testbed();
    let VpnTestbed { laptop, office, ca, .. } = &testbed;
    let mut command = masque(&format!("ip-client -proxy vpn.test:443 -ca {}", ca.file.display()));
    let client = laptop.within(|| Process::start(command.args(["-auth", "Bearer bob-s3cret"])));
    assert_eq!(
        client.await_log("up "),
        "[{1 100.96.0.2/32} {2 fd00:96::2/128}] [{10.1.0.0 10.1.255.255 0} {fd01:: fd01::ffff:ffff:ffff:ffff 0}]"
    );
    laptop.ip("link set peer0 up");
    for (own, route, address) in
        [("100.96.0.2", "10.1.0.0/16", OFFICE[0]), ("fd00:96::2", "fd01::/64", OFFICE[1])]
    {
        laptop.ip(&format!("address add {own} dev peer0"));
        laptop.ip(&format!("route add {route} dev peer0"));
        await_ping(laptop, address);
        exchange(&flow(laptop, office, address), 1 << 20);
    }
}

#[lab::test]
fn our_client_uses_connect_ip_go() {
    let VpnTestbed { laptop, gateway, office, ca, issued } = &VpnTestbed::build();
    let url = "https://vpn.test:4433/vpn";
    let [cert, key] = [&issued.cert, &issued.key].map(|path| path.display());
    let server = Process::start(&mut masque(&format!(
        "ip-proxy -listen 192.0.2.1:4433 -cert {cert} -key {key} -url {url} -assign 100.64.0.8/29,fd64::9/128"
    )));
    server.await_log("listening");
    for step in
        ["link set peer0 up", "route add 100.64.0.0/24 dev peer0", "route add fd64::/64 dev peer0"]
    {
        gateway.ip(step);
    }
    let client = laptop.within(|| {
        Process::start(
            privileged_farspan().args(["vpn", url, "--dev", "go0", "--json", "--ca"]).arg(&ca.file),
        )
    });
    let routes = r#"["10.1.0.1/32","10.1.0.2/31","10.1.0.4/31","10.1.0.6/32","fd01::/120"]"#;
    client.await_log(&format!(
        r#"{{"dev":"go0","http":"3","addresses":["100.64.0.8/29","fd64::9/128"],"routes":{routes},"#
    ));
    for address in OFFICE {
        await_ping(laptop, address);
        exchange(&flow(laptop, office, address), 1 << 20);
    }
}
