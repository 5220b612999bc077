//! `farspan connect` and `mesh speedtest`.

use std::fs::{self, File};
use std::io::{Read, Write};

use farspan_lab::{Process, farspan, sandbox};

use crate::rig::{Rig, TCP, Way};
use crate::traffic::*;

on_every_path!(connect_carries_both_directions_and_tells_a_cut_from_an_end);

fn connect_carries_both_directions_and_tells_a_cut_from_an_end(way: Way) {
    let (mut rig, origin) = Rig::with_origin(way, TCP);
    let target = format!("{}{}", origin.address, if way == Way::Local { "" } else { "@exit" });
    fs::write("sent", noise(1, 4 << 20)).unwrap();
    for (is_cut, node_runs) in [(false, true), (true, true), (false, false)] {
        if !node_runs {
            rig.nodes[0].kill();
        }
        let mut command = farspan();
        command.args(["connect", &target]).current_dir(rig.entry().path(""));
        let mut child = command
            .stdin(File::open("sent").unwrap())
            .stdout(File::create("back").unwrap())
            .spawn()
            .unwrap();
        let (mut server, mut received) = (origin.accept(), Vec::new());
        server.read_to_end(&mut received).unwrap();
        assert!(received == noise(1, 4 << 20));
        server.write_all(&noise(2, 4 << 20)).unwrap();
        if is_cut {
            reset(server)
        } else {
            drop(server)
        }
        assert_eq!(child.wait().unwrap().code(), Some(is_cut.into()));
        assert!(is_cut || fs::read("back").unwrap() == noise(2, 4 << 20));
    }
    let mut refused = Process::start(farspan().args(["connect", "127.0.0.1:9"]));
    assert_eq!(refused.exit_code(), Some(1));
    refused.says("cannot connect to 127.0.0.1:9");
}

#[test]
fn speedtest_and_probe_cross_a_transit_node() {
    sandbox::test(|| {
        let (rig, origin) = Rig::with_origin(Way::Transit, TCP);
        let outcome = rig.entry().cli("mesh speedtest exit --for 2s --json");
        assert!(outcome.stderr.matches("Mbit/s").count() >= 2, "{outcome}");
        let rates = outcome.json();
        assert!(
            ["down_mbit_per_s", "up_mbit_per_s"].iter().all(|way| rates[way].as_f64() > Some(0.0)),
            "{rates}"
        );
        rig.entry().cli("mesh speedtest nowhere").fails(1, &["unknown node nowhere"]);
        assert!(
            rig.entry()
                .cli(&format!("probe {}@exit", origin.address))
                .success()
                .contains("entry → hub → exit")
        );
    });
}
