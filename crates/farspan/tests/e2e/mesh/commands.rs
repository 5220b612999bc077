//! `farspan connect` and `mesh speedtest`.

use std::fs::{self, File};
use std::io::{Read, Write};

use crate::support::*;

#[lab::test(Local, ToHub)]
fn connect_carries_both_directions_and_tells_a_cut_from_an_end(topology: Topology) {
    let (mut testbed, origin) = Testbed::with_origin(topology, TCP);
    let target = format!("{}{}", origin.address, if topology == Local { "" } else { "@exit" });
    fs::write("sent", random_bytes(1, 4 << 20)).unwrap();
    for (is_cut, node_runs) in [(false, true), (true, true), (false, false)] {
        if !node_runs {
            testbed.nodes[0].kill();
        }
        let mut command = farspan();
        command.args(["connect", &target]).current_dir(testbed.entry().path(""));
        let mut child = command
            .stdin(File::open("sent").unwrap())
            .stdout(File::create("back").unwrap())
            .spawn()
            .unwrap();
        let mut server = origin.accept();
        let mut received = Vec::new();
        server.read_to_end(&mut received).unwrap();
        assert!(received == random_bytes(1, 4 << 20));
        server.write_all(&random_bytes(2, 4 << 20)).unwrap();
        if is_cut {
            reset(server)
        } else {
            drop(server)
        }
        assert_eq!(child.wait().unwrap().code(), Some(is_cut.into()));
        assert!(is_cut || fs::read("back").unwrap() == random_bytes(2, 4 << 20));
    }
    let mut refused = Process::start(farspan().args(["connect", "127.0.0.1:9"]));
    assert_eq!(refused.exit_code(), Some(1));
    refused.await_log("cannot connect to 127.0.0.1:9");
}

#[lab::test]
fn speedtest_and_probe_cross_a_transit_node() {
    let (testbed, origin) = Testbed::with_origin(Transit, TCP);
    let output = testbed.entry().cli("mesh speedtest exit --for 2s --json");
    assert!(output.stderr.matches("Mbit/s").count() >= 2, "{output}");
    let rates = output.json();
    assert!(
        ["down_mbit_per_s", "up_mbit_per_s"].iter().all(|key| rates[key].as_f64() > Some(0.0)),
        "{rates}"
    );
    testbed.entry().cli("mesh speedtest nowhere").fails(1, &["unknown node nowhere"]);
    assert!(
        testbed
            .entry()
            .cli(&format!("probe {}@exit", origin.address))
            .success()
            .contains("entry → hub → exit")
    );
}
