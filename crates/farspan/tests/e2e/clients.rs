//! Other people's clients and servers, through a forward.

use std::fs;
use std::io::{BufRead, BufReader, Write};

use farspan_lab::peers::{ssh, sshd};
use farspan_lab::{Process, run, tool};

use crate::names::dnsmasq;
use crate::rig::{Rig, Setup, TCP, Way};
use crate::traffic::{noise, reset};

on_every_path!(
    ssh_carries_a_file_there_and_back,
    curl_tells_a_whole_download_from_a_cut_one,
    dig_gets_answers_by_udp_and_tcp,
);

fn ssh_carries_a_file_there_and_back(way: Way) {
    let _server = sshd("127.0.0.1:2222");
    let rig = Rig::new(way, TCP, "127.0.0.1:2222");
    fs::write("sent", noise(1, 8 << 20)).unwrap();
    let mut ssh = ssh();
    ssh.args(["-p", &rig.address.port().to_string(), "lab@127.0.0.1", "cat"]);
    run(ssh.stdin(fs::File::open("sent").unwrap()).stdout(fs::File::create("back").unwrap()))
        .success();
    assert!(fs::read("back").unwrap() == noise(1, 8 << 20));
}

fn curl_tells_a_whole_download_from_a_cut_one(way: Way) {
    let (rig, origin) = Rig::with_origin(way, TCP);
    let (url, body) = (format!("http://{}/", rig.address), noise(1, 4 << 20));
    for cut in [false, true] {
        let mut curl = Process::start(tool("curl").args(["-q", "-sS", "-o", "body", &url]));
        let mut server = origin.accept();
        BufReader::new(&server).lines().find(|line| line.as_ref().unwrap().is_empty());
        // With no length given, only the way that the connection ends says whether this is all.
        server.write_all(&[b"HTTP/1.0 200 OK\r\n\r\n", &body[..]].concat()).unwrap();
        if cut {
            reset(server);
            assert_eq!(curl.exit_code(), Some(56), "CURLE_RECV_ERROR");
        } else {
            drop(server);
            assert_eq!(curl.exit_code(), Some(0));
            assert!(fs::read("body").unwrap() == body);
        }
    }
}

fn dig_gets_answers_by_udp_and_tcp(way: Way) {
    let _server = dnsmasq(&["origin.test,192.0.2.7"]);
    let both = Setup { listen: "127.0.0.1:5300", forward: "protocol = 'both'", ..TCP };
    let rig = Rig::new(way, both, "127.0.0.1:53");
    for transport in ["+notcp", "+tcp"] {
        let arguments = ["@127.0.0.1", "-p", "5300", "+short", transport, "origin.test"];
        assert_eq!(run(tool("dig").args(arguments)).success(), "192.0.2.7\n");
    }
    assert_eq!(rig.exit().record("finished")["protocol"], "tcp");
}
