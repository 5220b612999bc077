//! The time of `connect` from a chosen source, as the ports towards one destination run out.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::time::Instant;

use farspan_lab::{Host, on_core};
use farspan_model::SourceAddress;
use socket2::{Domain, Socket, Type};

use crate::Target::AtMost;
use crate::{Measurement, figure, percentile};

/// The size of the port range. Nine tenths of it must fit the descriptors of one process.
const PORTS: usize = 20_000;
const SAMPLES: usize = 200;
const SOURCE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 9);

pub fn connect_time() -> Vec<Measurement> {
    let source = SourceAddress { ip: SOURCE.into(), ports: None };
    let ours = measure(&|to| farspan_sys::egress::tcp(to, Some(&source), false).unwrap());
    let plain = |binds| {
        measure(&|to| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            if binds {
                socket.bind(&SocketAddr::from((SOURCE, 0)).into()).unwrap();
            }
            socket.connect(&to.into()).map(|()| socket).unwrap()
        })
    };
    let [shown, bound, unbound] =
        [ours, plain(true), plain(false)].map(|times| times.map(figure).join(" → "));
    vec![
        Measurement::new(
            "`connect` with 90% of the ports in use",
            ours[1] / ours[0],
            "× at 10%",
            AtMost(3.0),
        )
        .beside(format!("µs: farspan {shown}, bind and connect {bound}, connect alone {unbound}")),
    ]
}

/// The median microseconds with a tenth of the ports in use, and with nine tenths.
fn measure(connect: &dyn Fn(SocketAddr) -> Socket) -> [f64; 2] {
    let host = Host::create();
    host.sysctl("ipv4/ip_local_port_range", &format!("30000 {}", 30_000 + PORTS - 1));
    let listener = host.within(|| TcpListener::bind("127.0.0.1:80").unwrap());
    let to = listener.local_addr().unwrap();
    let one = |_| {
        let start = Instant::now();
        let socket = connect(to);
        let time = start.elapsed().as_secs_f64() * 1e6;
        // Half closed, the connection keeps its port and takes one descriptor.
        drop(listener.accept().unwrap());
        (time, socket)
    };
    let all: Vec<_> =
        host.within(|| on_core(0, || (0..PORTS / 10 * 9 + SAMPLES).map(one).collect()));
    [1, 9].map(|tenths| {
        percentile(
            all[PORTS / 10 * tenths..][..SAMPLES].iter().map(|sample| sample.0).collect(),
            50,
        )
    })
}
