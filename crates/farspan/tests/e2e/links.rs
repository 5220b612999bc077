//! A trunk over a link that is long, loses, reorders and breaks.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use farspan_lab::{Cable, Host, Node, Shape, eventually, form_mesh, sandbox};

use crate::traffic::*;

struct Span {
    entry: Node,
    exit: Node,
    origin: Origin,
    cable: Cable,
    far: Host,
}

fn clean() -> Shape {
    Shape::new(Duration::from_millis(20), 200.0)
}

impl Span {
    fn new(settings: &str) -> Self {
        let far = Host::boot();
        let cable = Cable::lay([&Host::current(), &far], clean());
        let entry = format!(
            "{settings}\n[mesh]\nlisten = '{}:7443'\n[[forward]]\nname = 'test'\nlisten = '127.0.0.1:8080'\n\
             protocol = 'both'\nto = '127.0.0.1:80@exit'",
            cable.addresses[0]
        );
        let exit = format!("{settings}\n[mesh]\nexpose = '127.0.0.1:80'");
        let (mut entry, mut exit) =
            (Node::new("entry", &entry), far.within(|| Node::new("exit", &exit)));
        form_mesh(&mut entry, &mut exit);
        Self { entry, exit, origin: far.within(|| Origin::on("127.0.0.1:80")), cable, far }
    }

    fn flow(&self) -> [TcpStream; 2] {
        [connect(self.entry.address("test")), self.origin.accept()]
    }
}

#[test]
fn transfers_survive_loss_and_reordering() {
    sandbox::test(|| {
        let span = Span::new("");
        span.cable.reshape([Shape { loss: 0.05, reorder: 0.2, ..clean() }; 2]);
        exchange(&span.flow(), 16 << 20);
        let flows = [(); 30].map(|()| span.flow());
        thread::scope(|scope| {
            for (index, flow) in flows.iter().enumerate() {
                scope.spawn(move || exchange(flow, index * index * 1000));
            }
        });
        assert!(span.cable.counts().iter().all(|counts| counts.lost > 100));
        let peer = &span.entry.cli("mesh nodes --json").json()[0];
        assert!(
            peer["loss"].as_f64() > Some(0.01) && peer["rtt_ms"].as_f64() >= Some(20.0),
            "{peer}"
        );
    });
}

#[test]
fn transfers_survive_loss_when_memory_is_so_short_that_data_is_discarded() {
    sandbox::test(|| {
        let span = Span::new("memory_limit = '8MiB'");
        span.cable.reshape([Shape { loss: 0.02, reorder: 0.2, ..clean() }; 2]);
        let data = noise(1, 16 << 20);
        let stalled = [(); 4].map(|()| span.flow());
        let written =
            stalled.each_ref().map(|flow| fill(&flow[1], &data, Duration::from_millis(300)));
        exchange(&span.flow(), 4 << 20);
        for ([mut client, _target], written) in stalled.into_iter().zip(written) {
            let mut received = vec![0; written];
            client.read_exact(&mut received).unwrap();
            assert!(received == data[..written]);
        }
    });
}

#[test]
fn a_new_flow_needs_nothing_from_the_exit_to_deliver_its_first_bytes() {
    sandbox::test(|| {
        let span = Span::new("");
        chat(&span.flow());
        span.cable.reshape([clean(), Shape { loss: 1.0, ..clean() }]);
        let [client, target] = span.flow();
        pass(&client, &target, b"GET / HTTP/1.0\r\n\r\n");
    });
}

#[test]
fn a_flow_outlives_a_cut_of_some_seconds() {
    sandbox::test(|| {
        let span = Span::new("");
        let flow = span.flow();
        pass(&flow[0], &flow[1], &noise(1, 1 << 20));
        span.cable.reshape([Shape { loss: 1.0, ..clean() }; 2]);
        thread::scope(|scope| {
            scope.spawn(|| exchange(&flow, 8 << 20));
            thread::sleep(Duration::from_secs(3));
            span.cable.reshape([clean(); 2]);
        });
    });
}

#[test]
fn a_lasting_cut_resets_both_ends_and_the_trunk_returns_with_the_link() {
    sandbox::test(|| {
        let span = Span::new("");
        let mut flow = span.flow();
        chat(&flow);
        span.cable.reshape([Shape { loss: 1.0, ..clean() }; 2]);
        flow[0].write_all(b"never arrives").unwrap();
        flow.iter().for_each(expect_reset);
        for node in [&span.entry, &span.exit] {
            assert_eq!(node.record("trunk_lost")["ended_by"], "peer");
        }
        span.cable.reshape([clean(); 2]);
        span.entry.await_trunk("exit");
        chat(&span.flow());
    });
}

#[test]
fn a_datagram_that_loses_a_piece_is_dropped_whole_and_counted() {
    sandbox::test(|| {
        let span = Span::new("");
        let (client, origin) = (udp("127.0.0.1:0"), span.far.within(|| udp("127.0.0.1:80")));
        let address = span.entry.address("test");
        client.send_to(b"open", address).unwrap();
        datagram(&origin);
        span.cable.reshape([Shape { loss: 0.05, reorder: 0.2, ..clean() }, clean()]);
        origin.set_read_timeout(Some(Duration::from_millis(60))).unwrap();
        let (mut buffer, mut sent, mut arrived) = ([0; 1 << 16], 0, 0);
        eventually("some datagrams to arrive and some not", || {
            client.send_to(&noise(1, 20_000), address).unwrap();
            sent += 1;
            if let Ok(length) = origin.recv(&mut buffer) {
                assert!(buffer[..length] == noise(1, 20_000));
                arrived += 1;
            }
            (arrived >= 10 && sent >= arrived + 10).then_some(())
        });
        span.exit.process().signal(rustix::process::Signal::TERM);
        assert!(span.exit.record("shutdown")["dropped"].as_u64() >= Some(5));
    });
}
