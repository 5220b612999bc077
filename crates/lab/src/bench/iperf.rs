//! One run of iperf3, measured at the receiver.

use std::net::SocketAddr;

use farspan_lab::{Process, eventually, tool};
use serde_json::Value;

pub struct Server(Process);

pub struct Transfer {
    server: Server,
    client: Process,
    download: bool,
}

impl Server {
    /// Serves one client on the current host.
    pub fn listen(port: u16) -> Self {
        let server =
            Process::start(tool("iperf3").args(["-s", "-1", "-J", "-p", &port.to_string()]));
        Self(farspan_lab::peers::listening(server, port))
    }

    /// Starts a client on the current host, which reaches this server at `address`.
    pub fn connect(self, address: SocketAddr, seconds: usize, options: &[&str]) -> Transfer {
        let [host, port, time] =
            [address.ip().to_string(), address.port().to_string(), seconds.to_string()];
        let mut command = tool("iperf3");
        command.args(["-J", "-c", &host, "-p", &port, "-t", &time]).args(options);
        Transfer {
            server: self,
            client: Process::start(&mut command),
            download: options.contains(&"-R"),
        }
    }
}

impl Transfer {
    /// Waits for the end, and returns the Mbit/s of each whole second.
    pub fn rates(mut self) -> Vec<f64> {
        while self.client.is_running() {
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        let receiver = if self.download { &self.client } else { &self.server.0 };
        let report: Value = eventually("iperf3's report", || {
            serde_json::Deserializer::from_str(&receiver.log()).into_iter().next()?.ok()
        });
        let seconds = report["intervals"].as_array().unwrap().iter().map(|second| &second["sum"]);
        let rates: Vec<_> = seconds
            .filter(|second| second["seconds"].as_f64() > Some(0.9))
            .map(|second| second["bits_per_second"].as_f64().unwrap() / 1e6)
            .collect();
        assert!(!rates.is_empty(), "{report}");
        rates
    }
}

pub fn mean(rates: &[f64]) -> f64 {
    rates.iter().sum::<f64>() / rates.len() as f64
}
