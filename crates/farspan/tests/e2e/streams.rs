//! What every TCP flow can rely on.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread::sleep;
use std::time::Duration;

use farspan_lab::eventually;
use rustix::process::Signal;
use serde_json::json;
use socket2::SockRef;

use crate::rig::{Rig, Setup, TCP, Way};
use crate::traffic::*;

on_every_path!(
    a_large_transfer_arrives_whole_and_leaves_one_record,
    a_fin_closes_one_direction_and_a_late_reply_arrives_whole,
    a_reset_arrives_as_a_reset,
    a_reset_is_passed_on_while_nobody_reads,
    a_killed_node_resets_its_flows,
    a_server_may_speak_first,
    a_client_may_speak_and_finish_before_the_target_has_accepted,
    a_hello_in_many_segments_arrives_whole,
    urgent_data_does_not_end_or_stall_a_flow,
    traffic_in_either_direction_resets_the_idle_timer,
    a_stalled_reader_holds_bounded_memory_and_stops_no_neighbour,
    an_idle_flow_holds_no_buffer_or_pipe,
    a_dead_target_resets_the_client_and_is_named,
);

through_every_relay!(
    a_large_transfer_arrives_whole_and_leaves_one_record,
    a_fin_closes_one_direction_and_a_late_reply_arrives_whole,
    a_reset_arrives_as_a_reset,
    a_server_may_speak_first,
    a_client_may_speak_and_finish_before_the_target_has_accepted,
    a_hello_in_many_segments_arrives_whole,
    a_stalled_reader_holds_bounded_memory_and_stops_no_neighbour,
    an_idle_flow_holds_no_buffer_or_pipe,
    a_dead_target_resets_the_client_and_is_named,
);

fn a_large_transfer_arrives_whole_and_leaves_one_record(way: Way) {
    const LENGTH: usize = 24 << 20;
    let (rig, origin) = Rig::with_origin(way, TCP);
    let flow = rig.flow(&origin);
    exchange(&flow, LENGTH);
    let path = match way {
        Way::Local => json!(["entry"]),
        Way::Transit => json!(["entry", "hub", "exit"]),
        _ => json!(["entry", "exit"]),
    };
    let id = rig.entry().record("finished")["id"].take();
    for node in &rig.nodes {
        let record = node.record("finished");
        assert_eq!([&record["bytes_up"], &record["bytes_down"]], [LENGTH, LENGTH]);
        if !matches!(way, Way::Relay(_)) {
            assert_eq!([&record["id"], &record["path"]], [&id, &path]);
            assert_eq!(record["client"], flow[0].local_addr().unwrap().to_string());
        }
        assert!(record["service"] == "test" && record["connect_ms"].is_number());
        assert_eq!(node.records().len(), 1);
    }
}

fn a_fin_closes_one_direction_and_a_late_reply_arrives_whole(way: Way) {
    let (rig, origin) = Rig::with_origin(way, TCP);
    for (first, party) in [(0, "client"), (1, "target")] {
        let flow = rig.flow(&origin);
        let (asker, answerer) = (&flow[first], &flow[1 - first]);
        pass(asker, answerer, b"question");
        finish(asker, answerer);
        pass(answerer, asker, &noise(1, 5 << 20));
        finish(answerer, asker);
        let record = eventually("the record", || rig.entry().records().get(first).cloned());
        assert_eq!([&record["end"], &record["ended_by"]], ["finished", party]);
    }
}

fn a_reset_arrives_as_a_reset(way: Way) {
    let (rig, origin) = Rig::with_origin(way, TCP);
    for (first, party) in [(0, "client"), (1, "target")] {
        let mut flow = rig.flow(&origin);
        flow.rotate_left(first);
        let [quitter, other] = flow;
        pass(&quitter, &other, &noise(1, 1 << 20));
        reset(quitter);
        expect_reset(&other);
        for node in &rig.nodes {
            let record = eventually("the record", || node.records().get(first).cloned());
            assert_eq!([&record["end"], &record["ended_by"]], ["reset", party]);
        }
    }
}

fn a_reset_is_passed_on_while_nobody_reads(way: Way) {
    let (rig, origin) = Rig::with_origin(way, TCP);
    let [client, target] = rig.flow(&origin);
    fill(&target, &noise(1, 64 << 20), Duration::from_millis(300));
    reset(target);
    rig.entry().record("reset");
    expect_reset(&client);
}

fn a_killed_node_resets_its_flows(way: Way) {
    let (rig, origin) = Rig::with_origin(way, TCP);
    let flow = rig.flow(&origin);
    chat(&flow);
    rig.nodes.iter().for_each(|node| node.process().signal(Signal::KILL));
    flow.iter().for_each(expect_reset);
}

fn a_server_may_speak_first(way: Way) {
    let (rig, origin) = Rig::with_origin(way, TCP);
    let [client, target] = rig.flow(&origin);
    pass(&target, &client, b"220 ready\r\n");
}

fn a_client_may_speak_and_finish_before_the_target_has_accepted(way: Way) {
    let (rig, origin) = Rig::with_origin(way, TCP);
    let _client = rig.exit().worker().while_stopped(|| {
        let mut client = connect(rig.address);
        client.write_all(&noise(1, 20_000)).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        client
    });
    let mut received = Vec::new();
    origin.accept().read_to_end(&mut received).unwrap();
    assert!(received == noise(1, 20_000));
}

fn a_hello_in_many_segments_arrives_whole(way: Way) {
    let (rig, origin) = Rig::with_origin(way, TCP);
    let [client, target] = rig.flow(&origin);
    // Each piece must come through before the next is sent, so none may be held back.
    noise(1, 2048).chunks(37).for_each(|piece| pass(&client, &target, piece));
}

fn urgent_data_does_not_end_or_stall_a_flow(way: Way) {
    let (rig, origin) = Rig::with_origin(way, TCP);
    for before in [10, 4 << 20] {
        let [mut client, mut target] = rig.flow(&origin);
        pass(&client, &target, &noise(1, before));
        rig.entry().worker().while_stopped(|| {
            client.write_all(b"before").unwrap();
            SockRef::from(&client).send_out_of_band(b"!").unwrap();
            client.write_all(b"after").unwrap();
        });
        let mut received = [0; 11];
        target.read_exact(&mut received).unwrap();
        assert_eq!(&received, b"beforeafter");
    }
}

fn traffic_in_either_direction_resets_the_idle_timer(way: Way) {
    let (rig, origin) = Rig::with_origin(way, Setup { forward: "idle_timeout = '2s'", ..TCP });
    let [up, down, silent] = [(); 3].map(|()| rig.flow(&origin));
    for _ in 0..30 {
        pass(&up[0], &up[1], b"up");
        pass(&down[1], &down[0], b"down");
        sleep(Duration::from_millis(100));
    }
    silent.iter().for_each(expect_reset);
    assert_eq!(rig.entry().record("idle_timeout")["ended_by"], "node");
    up.iter().chain(&down).for_each(expect_reset);
}

fn a_stalled_reader_holds_bounded_memory_and_stops_no_neighbour(way: Way) {
    let (rig, origin) = Rig::with_origin(way, Setup { node: "memory_limit = '16MiB'", ..TCP });
    let data = noise(1, 96 << 20);
    let [mut client, target] = rig.flow(&origin);
    let written = fill(&target, &data, Duration::from_millis(500));
    assert!(written < data.len(), "nothing held the writer back");
    exchange(&rig.flow(&origin), 16 << 20);
    for node in &rig.nodes {
        assert!(node.status()["memory"]["used"].as_u64() <= Some(8 << 20));
    }
    drop(target);
    let mut received = Vec::new();
    client.read_to_end(&mut received).unwrap();
    assert!(received == data[..written]);
}

fn an_idle_flow_holds_no_buffer_or_pipe(way: Way) {
    let (rig, origin) = Rig::with_origin(way, Setup { node: "threads = 1", ..TCP });
    let flows = [(); 20].map(|()| rig.flow(&origin));
    flows.iter().for_each(|[client, target]| pass(client, target, &noise(1, 2 << 20)));
    for node in &rig.nodes {
        eventually(&format!("the buffers to go from {}", node.status()), || {
            (node.status()["memory"]["used"] == 0).then_some(())
        });
        let pipes = node.worker().descriptors().iter().filter(|it| it.starts_with("pipe")).count();
        assert!(pipes <= 8, "a thread keeps four spare pipes, but there are {pipes} ends");
        assert_eq!(node.status()["flows"], 20);
    }
}

fn a_dead_target_resets_the_client_and_is_named(way: Way) {
    let rig = Rig::new(way, TCP, "127.0.0.1:9");
    expect_refusal(rig.address);
    let record = rig.entry().record("connection_refused");
    assert_eq!(record["ended_by"], "target");
    assert!(record["error"].as_str().unwrap().contains("127.0.0.1:9"), "{record}");
    let service = rig.entry().service("test");
    assert_eq!([&service["state"], &service["error"]], [&json!("degraded"), &record["error"]]);
}
