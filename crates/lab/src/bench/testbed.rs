//! A pair of nodes with clients at the entry and origins at the exit. The nodes are unprivileged,
//! and no sysctl is touched.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use farspan_lab::load::{LoadGenerator, Meter, Pause};
use farspan_lab::{LinkParams, NodePair, PairOptions};

use crate::iperf::{Server, Transfer};

pub const LONG_RTT: Duration = Duration::from_millis(282);
pub const IPERF_PORT: u16 = 5201;

pub struct Testbed {
    pub clients: LoadGenerator,
    origins: LoadGenerator,
    pub pair: NodePair,
}

#[derive(Clone, Copy)]
pub enum Direction {
    /// From the entry to the exit.
    Up,
    Down,
}

impl Direction {
    pub fn name(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Down => "down",
        }
    }
}

impl Testbed {
    pub fn new(pair: NodePair) -> Self {
        let origins = pair.exit.host().within(LoadGenerator::start);
        Self { clients: LoadGenerator::start(), origins, pair }
    }

    pub fn on_link(shape: LinkParams) -> Self {
        Self::new(NodePair::direct(shape, PairOptions::default()))
    }

    /// 282 ms at 1 Gbit/s.
    pub fn on_long_link(loss: f64) -> Self {
        Self::on_link(LinkParams { loss, ..LinkParams::new(LONG_RTT, 1000.0) })
    }

    /// Where the entry forwards to a new origin that echoes TCP and UDP.
    pub fn echo(&self) -> SocketAddr {
        self.pair.forward(self.pair.exit.host().within(|| self.origins.echo_origin()).port())
    }

    /// Where the entry forwards to a new origin that sends without end.
    pub fn source(&self) -> SocketAddr {
        self.pair.forward(self.origins.source_origin().port())
    }

    /// Starts one endless flow, and counts its bytes where they arrive.
    pub fn bulk_flow(&self, direction: Direction) -> Meter {
        match direction {
            Direction::Down => self.clients.downloads(self.source(), 1, &Pause::default()),
            Direction::Up => {
                let meter = Meter::default();
                self.clients.upload(self.pair.forward(self.origins.sink_origin(&meter).port()));
                meter
            }
        }
    }

    pub fn iperf(&self, seconds: usize, options: &[&str]) -> Transfer {
        let server = self.pair.exit.host().within(|| Server::listen(IPERF_PORT));
        server.connect(self.pair.forward(IPERF_PORT), seconds, options)
    }

    /// A kernel TCP flow straight over the first link.
    pub fn direct(&self, seconds: usize, controller: &str) -> Transfer {
        let address = SocketAddr::from((self.pair.links[0].addresses[1], IPERF_PORT + 1));
        let server = self.pair.exit.host().within(|| Server::listen(address.port()));
        server.connect(address, seconds, &["-C", controller])
    }

    pub fn file_origin(&self) -> FileOrigin {
        let listener = self.pair.exit.host().within(|| TcpListener::bind("0.0.0.0:0").unwrap());
        let port = listener.local_addr().unwrap().port();
        let direct = (self.pair.links[0].addresses[1], port).into();
        FileOrigin { listener, forwarded: self.pair.forward(port), direct }
    }

    /// The peak memory of the entry and the exit, in MB.
    pub fn peak_memory(&self) -> [f64; 2] {
        [&self.pair.entry, &self.pair.exit].map(|node| node.worker().peak_memory() as f64 / 1e6)
    }
}

/// An origin that answers a request with a file, and closes.
pub struct FileOrigin {
    listener: TcpListener,
    pub forwarded: SocketAddr,
    /// The origin's address on the first link.
    pub direct: SocketAddr,
}

impl FileOrigin {
    /// The seconds that a new flow to `address` takes to fetch that many kilobytes.
    pub fn fetch(&self, address: SocketAddr, kilobytes: u64) -> f64 {
        let size = kilobytes * 1000;
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut client = self.listener.accept().unwrap().0;
                let block = vec![0; size.min(1_000_000) as usize];
                client.read_exact(&mut [0]).unwrap();
                (0..size).step_by(block.len()).for_each(|_| client.write_all(&block).unwrap());
            });
            let start = Instant::now();
            let mut stream = TcpStream::connect(address).unwrap();
            stream.write_all(b"?").unwrap();
            assert_eq!(std::io::copy(&mut stream, &mut std::io::sink()).unwrap(), size);
            start.elapsed().as_secs_f64()
        })
    }
}

pub fn seconds(count: usize) -> Duration {
    Duration::from_secs(count as u64)
}

/// Watches `meter`, which counts bytes, for that many seconds, and returns its Mbit/s.
pub fn megabits_per_second(meter: &Meter, time: usize) -> f64 {
    meter.rate(seconds(time)) * 8e-6
}
