//! Stopping and restarting a node, and commands that share one.

use std::net::TcpStream;
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::*;

const FIXED_PORT: ForwardOptions<'_> = ForwardOptions { listen: "127.0.0.1:8080", ..TCP };

#[lab::test]
fn a_restart_with_an_idle_flow_is_back_without_waiting_for_it() {
    let (mut testbed, origin) = Testbed::with_origin(Local, FIXED_PORT);
    let idle = testbed.flow(&origin);
    testbed.entry().process().signal(Signal::TERM);
    let next = testbed.entry().background("run");
    next.await_log("service test forwards");
    assert_eq!(testbed.nodes[0].process_mut().exit_code(), Some(0));
    idle.iter().for_each(expect_reset);
    ping_pong(&testbed.flow(&origin));
}

#[lab::test]
fn status_says_stopping_until_the_last_worker_has_ended() {
    let options = ForwardOptions { node: "drain_timeout = '10m'", ..FIXED_PORT };
    let (mut testbed, origin) = Testbed::with_origin(Local, options);
    let of_earlier_worker = testbed.flow(&origin);
    testbed.entry().upgrade();
    assert_eq!(testbed.entry().status()["stopping"], false);
    testbed.entry().process().signal(Signal::TERM);
    testbed.entry().process().await_log("waiting for 1 open flow");

    let next = testbed.entry().background("run");
    next.await_log("waiting for the node that is stopping");
    let status = testbed.entry().status();
    assert_eq!(status["stopping"], true);
    assert_eq!(status["services"][0]["state"], "stopping");
    assert_eq!(status["draining"][0]["flows"], 1);
    assert!(testbed.entry().cli("status").success().contains("\nstopping: "));
    exchange(&of_earlier_worker, 1 << 16);
    assert_eq!(testbed.nodes[0].process_mut().exit_code(), Some(0));
    next.await_log("service test forwards");
}

#[lab::test]
fn drain_waits_for_the_flows_of_every_worker() {
    let options = ForwardOptions { node: "drain_timeout = '10m'", ..TCP };
    let (mut testbed, origin) = Testbed::with_origin(Local, options);
    let earlier = testbed.flow(&origin);
    testbed.entry().upgrade();
    let later = testbed.flow(&origin);
    // Only the command's limit can now keep the later flow open.
    testbed.entry().edit("10m", "1ms");
    testbed.entry().reload();

    let mut drain = testbed.entry().background("drain --for 1h");
    drain.await_log("waits up to 1h");
    testbed.entry().process().await_log("waiting for 1 open flow");
    // The earlier worker keeps the socket for a moment, though it accepts nothing.
    eventually("the port to close", || TcpStream::connect(testbed.address).err());
    testbed.entry().cli("upgrade").fails(1, &["stopping"]);
    exchange(&later, 1 << 20);
    assert!(drain.is_running());
    exchange(&earlier, 1 << 20);
    assert_eq!(drain.exit_code(), Some(0));
    assert_eq!(testbed.nodes[0].process_mut().exit_code(), Some(0));
}

#[lab::test]
fn a_drain_ends_at_its_limit_or_soon_after_sigterm() {
    for (command, signal) in [("drain --for 100ms", None), ("drain", Some(Signal::TERM))] {
        let node = if signal.is_none() { "drain_timeout = '10m'" } else { "" };
        let (mut testbed, origin) = Testbed::with_origin(Local, ForwardOptions { node, ..TCP });
        let flow = testbed.flow(&origin);
        testbed.entry().upgrade();
        let mut drain = testbed.entry().background(command);
        drain.await_log("takes no new connections");
        signal.inspect(|&signal| testbed.entry().process().signal(signal));
        assert_eq!(drain.exit_code(), Some(0));
        assert_eq!(testbed.nodes[0].process_mut().exit_code(), Some(0));
        flow.iter().for_each(expect_reset);
    }
}

/// A `farspan connect` to `origin`, and its flow as its caller and the origin see it.
fn connected(node: &Node, origin: &Origin) -> (Process, [TcpStream; 2]) {
    let local = Origin::on("127.0.0.1:0");
    let caller = connect(local.address);
    let stdio = local.accept();
    stdio.set_read_timeout(None).unwrap();
    let stream = || Stdio::from(std::os::fd::OwnedFd::from(stdio.try_clone().unwrap()));
    let mut command = farspan();
    command.args(["connect", &format!("{}@exit", origin.address)]).current_dir(node.path(""));
    (Process::with_output(command.stdin(stream()), stream()), [caller, origin.accept()])
}

#[lab::test]
fn commands_that_share_a_node_outlive_the_one_that_started_it() {
    let (mut testbed, origin) = Testbed::with_origin(ToHub, TCP);
    testbed.nodes[0].kill();
    let node = testbed.entry();
    for signal in [Signal::INT, Signal::KILL] {
        let (mut first, _flow) = connected(node, &origin);
        let (mut second, second_flow) = connected(node, &origin);
        let mut forward =
            node.background(&format!("forward 127.0.0.1:8080 {}@exit", origin.address));
        forward.await_log("the running node forwards");
        let forwarded = [connect(address("127.0.0.1:8080")), origin.accept()];

        first.signal(signal);
        first.exit_code();
        ping_pong(&second_flow);
        second.signal(signal);
        second.exit_code();
        ping_pong(&forwarded);
        node.cli("run").fails(1, &["already running", "`connect` is using it"]);
        forward.signal(signal);
        forward.exit_code();
        wait_until("the node to stop", || node.cli("status").code == Some(1));
    }
}

#[lab::test]
fn sigterm_lets_the_flows_of_an_attached_forward_finish() {
    let options = ForwardOptions { node: "drain_timeout = '10m'", ..TCP };
    let (mut testbed, origin) = Testbed::with_origin(ToHub, options);
    for _with_and_without_a_running_node in 0..2 {
        let mut forward =
            testbed.entry().background(&format!("forward 127.0.0.1:8080 {}@exit", origin.address));
        forward.await_log("from 127.0.0.1:8080");
        let flow = [connect(address("127.0.0.1:8080")), origin.accept()];
        forward.signal(Signal::TERM);
        wait_until("the service to go", || testbed.entry().status()["services"].get(1).is_none());
        exchange(&flow, 1 << 20);
        assert_eq!(forward.exit_code(), Some(0));
        testbed.nodes[0].kill();
    }
    testbed.entry().cli("status").fails(1, &["no node is running"]);
}

#[lab::test]
fn a_draining_worker_that_hangs_is_named_and_not_passed_over() {
    let (testbed, origin) = Testbed::with_origin(Local, TCP);
    let _flow = testbed.flow(&origin);
    let earlier = testbed.entry().worker();
    testbed.entry().upgrade();
    earlier.signal(Signal::STOP);
    let output = testbed.entry().cli("flows");
    let warning = format!("worker {} does not answer", earlier.0.as_raw_pid());
    assert!(output.stderr.contains(&warning), "{output}");
}
