//! The ceiling that `farspan doctor` predicts for one TCP flow, against the rate that it gets.

use std::net::SocketAddr;
use std::time::Duration;

use farspan_lab::{EmulatedLink, Host, LinkParams, farspan, run};

use crate::Target::AtMost;
use crate::iperf::{self, mean};
use crate::{Measurement, figure};

pub fn ceiling() -> Vec<Measurement> {
    let hosts = [Host::create(), Host::current()];
    let link = EmulatedLink::new(
        [&hosts[0], &hosts[1]],
        LinkParams::new(Duration::from_millis(200), 1000.0),
    );
    let measurement = |(small, large, port)| {
        for host in &hosts {
            host.sysctl(&format!("ipv4/tcp_{small}"), "4096 131072 524288");
            host.sysctl(&format!("ipv4/tcp_{large}"), "4096 131072 33554432");
        }
        let report =
            run(farspan().args(["doctor", "--json", "--rtt", "200ms", "--rate", "1Gbit/s"])).json();
        let predicted = report["link"]["ceiling_mbit_per_s"].as_f64().unwrap();
        let server = iperf::Server::listen(port);
        let at = SocketAddr::from((link.addresses[1], port));
        let transfer = hosts[0].within(|| server.connect(at, 10, &["-C", "reno", "-R"]));
        let measured = mean(&transfer.rates()[4..]);
        let error = 100.0 * (predicted / measured - 1.0).abs();
        Measurement::new(
            format!("error of the ceiling, with a `tcp_{small}` of 512 KiB"),
            error,
            "%",
            AtMost(25.0),
        )
        .beside(format!(
            "Mbit/s: predicted {}, measured {}",
            figure(predicted),
            figure(measured)
        ))
    };
    [("rmem", "wmem", 5201), ("wmem", "rmem", 5202)].map(measurement).into()
}
