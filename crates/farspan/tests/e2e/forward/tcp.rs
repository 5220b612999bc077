//! What every TCP flow can rely on.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;
use socket2::SockRef;

use crate::support::*;

#[lab::test(
    Local,
    ToHub,
    ToSpoke,
    Transit,
    Relay(Http1),
    Relay(Http2),
    Relay(Http3),
    Relay(Socks5)
)]
fn a_large_transfer_arrives_whole_and_leaves_one_record(topology: Topology) {
    const LENGTH: usize = 12 << 20;
    let (testbed, origin) = Testbed::with_origin(topology, TCP);
    let flow = testbed.flow(&origin);
    exchange(&flow, LENGTH);
    let path = match topology {
        Local => json!(["entry"]),
        Transit => json!(["entry", "hub", "exit"]),
        _ => json!(["entry", "exit"]),
    };
    let id = testbed.entry().record("finished")["id"].take();
    for node in &testbed.nodes {
        let record = node.record("finished");
        assert_eq!([&record["bytes_up"], &record["bytes_down"]], [LENGTH, LENGTH]);
        if !matches!(topology, Relay(_)) {
            assert_eq!([&record["id"], &record["path"]], [&id, &path]);
            assert_eq!(record["client"], flow[0].local_addr().unwrap().to_string());
        }
        assert!(record["service"] == "test" && record["connect_ms"].is_number());
        assert_eq!(node.records().len(), 1);
    }
}

#[lab::test(Local, ToSpoke, Relay(Http1), Relay(Http2), Relay(Http3))]
fn a_fin_closes_one_direction_and_a_late_reply_arrives_whole(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(topology, TCP);
    for (first, party) in [(0, "client"), (1, "target")] {
        let flow = testbed.flow(&origin);
        let asker = &flow[first];
        let answerer = &flow[1 - first];
        assert_delivers(asker, answerer, b"question");
        half_close(asker, answerer);
        assert_delivers(answerer, asker, &random_bytes(1, 5 << 20));
        half_close(answerer, asker);
        let record = eventually("the record", || testbed.entry().records().get(first).cloned());
        assert_eq!([&record["end"], &record["ended_by"]], ["finished", party]);
    }
}

#[lab::test(Local, ToSpoke, Transit, Relay(Http1), Relay(Http2), Relay(Http3))]
fn a_reset_arrives_as_a_reset(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(topology, TCP);
    for (first, party) in [(0, "client"), (1, "target")] {
        let mut flow = testbed.flow(&origin);
        flow.rotate_left(first);
        let [resetter, other] = flow;
        assert_delivers(&resetter, &other, &random_bytes(1, 1 << 20));
        reset(resetter);
        expect_reset(&other);
        for node in &testbed.nodes {
            let record = eventually("the record", || node.records().get(first).cloned());
            assert_eq!([&record["end"], &record["ended_by"]], ["reset", party]);
        }
    }
}

#[lab::test(Local, ToSpoke)]
fn a_reset_is_passed_on_while_nobody_reads(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(topology, TCP);
    let [client, target] = testbed.flow(&origin);
    fill(&target, &random_bytes(1, 64 << 20), Duration::from_millis(300));
    reset(target);
    testbed.entry().record("reset");
    expect_reset(&client);
}

#[lab::test(Local, ToSpoke)]
fn a_killed_node_resets_its_flows(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(topology, TCP);
    let flow = testbed.flow(&origin);
    ping_pong(&flow);
    testbed.nodes.iter().for_each(|node| node.process().signal(Signal::KILL));
    flow.iter().for_each(expect_reset);
}

#[lab::test(Local, ToSpoke, Relay(Http1), Relay(Http2), Relay(Http3), Relay(Socks5))]
fn a_server_may_speak_first(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(topology, TCP);
    let [client, target] = testbed.flow(&origin);
    assert_delivers(&target, &client, b"220 ready\r\n");
}

#[lab::test(Local, ToSpoke, Relay(Http1), Relay(Http2), Relay(Http3), Relay(Socks5))]
fn a_client_may_speak_and_finish_before_the_target_has_accepted(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(topology, TCP);
    let _client = testbed.exit().worker().while_stopped(|| {
        let mut client = connect(testbed.address);
        client.write_all(&random_bytes(1, 20_000)).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        client
    });
    let mut received = Vec::new();
    origin.accept().read_to_end(&mut received).unwrap();
    assert!(received == random_bytes(1, 20_000));
}

#[lab::test(Local, ToSpoke, Relay(Http2), Relay(Http3))]
fn a_hello_in_many_segments_arrives_whole(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(topology, TCP);
    let [client, target] = testbed.flow(&origin);
    // Each piece must come through before the next is sent, so none may be held back.
    random_bytes(1, 2048).chunks(37).for_each(|piece| assert_delivers(&client, &target, piece));
}

#[lab::test(Local, ToSpoke)]
fn urgent_data_does_not_end_or_stall_a_flow(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(topology, TCP);
    for before in [10, 4 << 20] {
        let [mut client, mut target] = testbed.flow(&origin);
        assert_delivers(&client, &target, &random_bytes(1, before));
        testbed.entry().worker().while_stopped(|| {
            client.write_all(b"before").unwrap();
            SockRef::from(&client).send_out_of_band(b"!").unwrap();
            client.write_all(b"after").unwrap();
        });
        let mut received = [0; 11];
        target.read_exact(&mut received).unwrap();
        assert_eq!(&received, b"beforeafter");
    }
}

#[lab::test(Local, ToSpoke)]
fn traffic_in_either_direction_resets_the_idle_timer(topology: Topology) {
    let (testbed, origin) =
        Testbed::with_origin(topology, ForwardOptions { forward: "idle_timeout = '2s'", ..TCP });
    let [up, down, silent] = [(); 3].map(|()| testbed.flow(&origin));
    for _ in 0..30 {
        assert_delivers(&up[0], &up[1], b"up");
        assert_delivers(&down[1], &down[0], b"down");
        sleep(Duration::from_millis(100));
    }
    silent.iter().for_each(expect_reset);
    assert_eq!(testbed.entry().record("idle_timeout")["ended_by"], "node");
    up.iter().chain(&down).for_each(expect_reset);
}

#[lab::test(Local, ToSpoke, Transit, Relay(Http2), Relay(Http3))]
fn a_stalled_reader_holds_bounded_memory_and_stops_no_neighbour(topology: Topology) {
    let (testbed, origin) =
        Testbed::with_origin(topology, ForwardOptions { node: "memory_limit = '16MiB'", ..TCP });
    let data = random_bytes(1, 96 << 20);
    let [mut client, target] = testbed.flow(&origin);
    let written = fill(&target, &data, Duration::from_millis(500));
    assert!(written < data.len(), "nothing held the writer back");
    exchange(&testbed.flow(&origin), 16 << 20);
    for node in &testbed.nodes {
        assert!(node.status()["memory"]["used"].as_u64() <= Some(8 << 20));
    }
    drop(target);
    let mut received = Vec::new();
    client.read_to_end(&mut received).unwrap();
    assert!(received == data[..written]);
}

#[lab::test(Local, ToSpoke, Relay(Http2), Relay(Http3))]
fn an_idle_flow_holds_no_buffer_or_pipe(topology: Topology) {
    let (testbed, origin) =
        Testbed::with_origin(topology, ForwardOptions { node: "threads = 1", ..TCP });
    let flows = [(); 20].map(|()| testbed.flow(&origin));
    flows
        .iter()
        .for_each(|[client, target]| assert_delivers(client, target, &random_bytes(1, 2 << 20)));
    for node in &testbed.nodes {
        wait_until(&format!("the buffers to go from {}", node.status()), || {
            node.status()["memory"]["used"] == 0
        });
        let pipes =
            node.worker().descriptors().iter().filter(|file| file.starts_with("pipe")).count();
        assert!(pipes <= 8, "a thread keeps four spare pipes, but there are {pipes} ends");
        assert_eq!(node.status()["flows"], 20);
    }
}

#[lab::test(Local, ToSpoke, Relay(Http1), Relay(Http2), Relay(Http3), Relay(Socks5))]
fn a_dead_target_resets_the_client_and_is_named(topology: Topology) {
    let testbed = Testbed::new(topology, TCP, "127.0.0.1:9");
    expect_refusal(testbed.address);
    let record = testbed.entry().record("connection_refused");
    assert_eq!(record["ended_by"], "target");
    assert_contains(&record["error"], "127.0.0.1:9");
    let service = testbed.entry().service("test");
    assert_eq!([&service["state"], &service["error"]], [&json!("degraded"), &record["error"]]);
}
