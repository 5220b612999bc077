//! Other people's clients and servers, through a forward.

use std::fs;
use std::io::{BufRead, BufReader, Write};

use crate::support::*;

#[lab::test(Local, ToSpoke)]
fn curl_tells_a_whole_download_from_a_cut_one(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(topology, TCP);
    let url = format!("http://{}/", testbed.address);
    let body = random_bytes(1, 4 << 20);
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

#[lab::test(ToSpoke)]
fn dig_gets_answers_by_udp_and_tcp(topology: Topology) {
    let _server = dnsmasq(&["origin.test,192.0.2.7"]);
    let both = ForwardOptions { listen: "127.0.0.1:5300", forward: "protocol = 'both'", ..TCP };
    let testbed = Testbed::new(topology, both, "127.0.0.1:53");
    for transport in ["+notcp", "+tcp"] {
        let arguments = ["@127.0.0.1", "-p", "5300", "+short", transport, "origin.test"];
        assert_eq!(run(tool("dig").args(arguments)).success(), "192.0.2.7\n");
    }
    assert_eq!(testbed.exit().record("finished")["protocol"], "tcp");
}
