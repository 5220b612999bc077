//! A trunk over a link that is long, loses, reorders and breaks.

use std::io::Read;
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use crate::support::*;

struct LinkTestbed {
    entry: Node,
    exit: Node,
    origin: Origin,
    link: EmulatedLink,
    far: Host,
}

fn clean() -> LinkParams {
    LinkParams::new(Duration::from_millis(20), 200.0)
}

impl LinkTestbed {
    fn new(settings: &str) -> Self {
        let far = Host::create();
        let link = EmulatedLink::new([&Host::current(), &far], clean());
        let entry = format!(
            "{settings}\n[mesh]\nlisten = '{}:7443'\n[[forward]]\nname = 'test'\nlisten = '127.0.0.1:8080'\n\
             protocol = 'both'\nto = '127.0.0.1:80@exit'",
            link.addresses[0]
        );
        let exit = format!("{settings}\n[mesh]\nexpose = '127.0.0.1:80'");
        let mut entry = Node::new("entry", &entry);
        let mut exit = far.within(|| Node::new("exit", &exit));
        form_mesh(&mut entry, &mut exit);
        Self { entry, exit, origin: far.within(|| Origin::on("127.0.0.1:80")), link, far }
    }

    fn flow(&self) -> [TcpStream; 2] {
        [connect(self.entry.address("test")), self.origin.accept()]
    }
}

#[lab::test]
fn transfers_survive_loss_and_reordering() {
    let testbed = LinkTestbed::new("");
    testbed.link.reshape([LinkParams { loss: 0.05, reorder: 0.2, ..clean() }; 2]);
    exchange(&testbed.flow(), 16 << 20);
    let flows = [(); 30].map(|()| testbed.flow());
    thread::scope(|scope| {
        for (index, flow) in flows.iter().enumerate() {
            scope.spawn(move || exchange(flow, index * index * 1000));
        }
    });
    assert!(testbed.link.counts().iter().all(|counts| counts.lost > 100));
    let peer = &testbed.entry.cli("mesh nodes --json").json()[0];
    assert!(peer["loss"].as_f64() > Some(0.01) && peer["rtt_ms"].as_f64() >= Some(20.0), "{peer}");
}

#[lab::test]
fn transfers_survive_loss_when_memory_is_so_short_that_data_is_discarded() {
    let testbed = LinkTestbed::new("memory_limit = '8MiB'");
    testbed.link.reshape([LinkParams { loss: 0.02, reorder: 0.2, ..clean() }; 2]);
    let data = random_bytes(1, 16 << 20);
    let stalled = [(); 4].map(|()| testbed.flow());
    let written = stalled.each_ref().map(|flow| fill(&flow[1], &data, Duration::from_millis(300)));
    exchange(&testbed.flow(), 4 << 20);
    for ([mut client, _target], written) in stalled.into_iter().zip(written) {
        let mut received = vec![0; written];
        client.read_exact(&mut received).unwrap();
        assert!(received == data[..written]);
    }
}

#[lab::test]
fn a_new_flow_needs_nothing_from_the_exit_to_deliver_its_first_bytes() {
    let testbed = LinkTestbed::new("");
    ping_pong(&testbed.flow());
    testbed.link.reshape([clean(), LinkParams { loss: 1.0, ..clean() }]);
    let [client, target] = testbed.flow();
    assert_delivers(&client, &target, b"GET / HTTP/1.0\r\n\r\n");
}

#[lab::test]
fn a_flow_outlives_a_cut_of_some_seconds() {
    let testbed = LinkTestbed::new("");
    let flow = testbed.flow();
    assert_delivers(&flow[0], &flow[1], &random_bytes(1, 1 << 20));
    testbed.link.reshape([LinkParams { loss: 1.0, ..clean() }; 2]);
    thread::scope(|scope| {
        scope.spawn(|| exchange(&flow, 8 << 20));
        thread::sleep(Duration::from_secs(3));
        testbed.link.reshape([clean(); 2]);
    });
}

#[lab::test]
fn a_datagram_that_loses_a_piece_is_dropped_whole_and_counted() {
    let testbed = LinkTestbed::new("");
    let client = udp("127.0.0.1:0");
    let origin = testbed.far.within(|| udp("127.0.0.1:80"));
    let address = testbed.entry.address("test");
    client.send_to(b"open", address).unwrap();
    datagram(&origin);
    testbed.link.reshape([LinkParams { loss: 0.05, reorder: 0.2, ..clean() }, clean()]);
    origin.set_read_timeout(Some(Duration::from_millis(60))).unwrap();
    let mut buffer = [0; 1 << 16];
    let mut sent = 0;
    let mut arrived = 0;
    wait_until("some datagrams to arrive and some not", || {
        client.send_to(&random_bytes(1, 20_000), address).unwrap();
        sent += 1;
        if let Ok(length) = origin.recv(&mut buffer) {
            assert!(buffer[..length] == random_bytes(1, 20_000));
            arrived += 1;
        }
        arrived >= 10 && sent >= arrived + 10
    });
    testbed.exit.process().signal(rustix::process::Signal::TERM);
    assert!(testbed.exit.record("shutdown")["dropped"].as_u64() >= Some(5));
}
