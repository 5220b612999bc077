//! Stopping and restarting a node, and commands that share one.

use std::net::TcpStream;
use std::process::Stdio;

use farspan_lab::{Node, Process, eventually, farspan, sandbox};
use rustix::process::Signal;

use crate::rig::{Rig, Setup, TCP, Way};
use crate::traffic::*;

const FIXED_PORT: Setup<'_> = Setup { listen: "127.0.0.1:8080", ..TCP };

#[test]
fn a_restart_with_an_idle_flow_is_back_without_waiting_for_it() {
    sandbox::test(|| {
        let (mut rig, origin) = Rig::with_origin(Way::Local, FIXED_PORT);
        let idle = rig.flow(&origin);
        rig.entry().process().signal(Signal::TERM);
        let next = rig.entry().background("run");
        next.says("service test forwards");
        assert_eq!(rig.nodes[0].process_mut().exit_code(), Some(0));
        idle.iter().for_each(expect_reset);
        chat(&rig.flow(&origin));
    });
}

#[test]
fn status_says_stopping_until_the_last_worker_has_ended() {
    sandbox::test(|| {
        let setup = Setup { node: "drain_timeout = '10m'", ..FIXED_PORT };
        let (mut rig, origin) = Rig::with_origin(Way::Local, setup);
        let of_earlier_worker = rig.flow(&origin);
        rig.entry().cli("upgrade").success();
        assert_eq!(rig.entry().status()["stopping"], false);
        rig.entry().process().signal(Signal::TERM);
        rig.entry().process().says("waiting for 1 open flow");

        let next = rig.entry().background("run");
        next.says("waiting for the node that is stopping");
        let status = rig.entry().status();
        assert_eq!(status["stopping"], true);
        assert_eq!(status["services"][0]["state"], "stopping");
        assert_eq!(status["draining"][0]["flows"], 1);
        assert!(rig.entry().cli("status").success().contains("\nstopping: "));
        exchange(&of_earlier_worker, 1 << 16);
        assert_eq!(rig.nodes[0].process_mut().exit_code(), Some(0));
        next.says("service test forwards");
    });
}

#[test]
fn drain_waits_for_the_flows_of_every_worker() {
    sandbox::test(|| {
        let setup = Setup { node: "drain_timeout = '10m'", ..TCP };
        let (mut rig, origin) = Rig::with_origin(Way::Local, setup);
        let earlier = rig.flow(&origin);
        rig.entry().cli("upgrade").success();
        let later = rig.flow(&origin);
        // Only the command's limit can now keep the later flow open.
        rig.entry().edit("10m", "1ms");
        rig.entry().cli("reload").success();

        let mut drain = rig.entry().background("drain --for 1h");
        drain.says("waits up to 1h");
        rig.entry().process().says("waiting for 1 open flow");
        // The earlier worker keeps the socket for a moment, though it accepts nothing.
        eventually("the port to close", || TcpStream::connect(rig.address).err());
        rig.entry().cli("upgrade").fails(1, &["stopping"]);
        exchange(&later, 1 << 20);
        assert!(drain.is_running());
        exchange(&earlier, 1 << 20);
        assert_eq!(drain.exit_code(), Some(0));
        assert_eq!(rig.nodes[0].process_mut().exit_code(), Some(0));
    });
}

#[test]
fn a_drain_ends_at_its_limit_or_soon_after_sigterm() {
    sandbox::test(|| {
        for (command, signal) in [("drain --for 100ms", None), ("drain", Some(Signal::TERM))] {
            let node = if signal.is_none() { "drain_timeout = '10m'" } else { "" };
            let (mut rig, origin) = Rig::with_origin(Way::Local, Setup { node, ..TCP });
            let flow = rig.flow(&origin);
            rig.entry().cli("upgrade").success();
            let mut drain = rig.entry().background(command);
            drain.says("takes no new connections");
            signal.inspect(|&signal| rig.entry().process().signal(signal));
            assert_eq!(drain.exit_code(), Some(0));
            assert_eq!(rig.nodes[0].process_mut().exit_code(), Some(0));
            flow.iter().for_each(expect_reset);
        }
    });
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

#[test]
fn commands_that_share_a_node_outlive_the_one_that_started_it() {
    sandbox::test(|| {
        let (mut rig, origin) = Rig::with_origin(Way::ToHub, TCP);
        rig.nodes[0].kill();
        let node = rig.entry();
        for signal in [Signal::INT, Signal::KILL] {
            let (mut first, _flow) = connected(node, &origin);
            let (mut second, second_flow) = connected(node, &origin);
            let mut forward =
                node.background(&format!("forward 127.0.0.1:8080 {}@exit", origin.address));
            forward.says("the running node forwards");
            let forwarded = [connect(address("127.0.0.1:8080")), origin.accept()];

            first.signal(signal);
            first.exit_code();
            chat(&second_flow);
            second.signal(signal);
            second.exit_code();
            chat(&forwarded);
            node.cli("run").fails(1, &["already running", "`connect` is using it"]);
            forward.signal(signal);
            forward.exit_code();
            eventually("the node to stop", || (node.cli("status").code == Some(1)).then_some(()));
        }
    });
}

#[test]
fn sigterm_lets_the_flows_of_an_attached_forward_finish() {
    sandbox::test(|| {
        let setup = Setup { node: "drain_timeout = '10m'", ..TCP };
        let (mut rig, origin) = Rig::with_origin(Way::ToHub, setup);
        for _with_and_without_a_running_node in 0..2 {
            let mut forward =
                rig.entry().background(&format!("forward 127.0.0.1:8080 {}@exit", origin.address));
            forward.says("from 127.0.0.1:8080");
            let flow = [connect(address("127.0.0.1:8080")), origin.accept()];
            forward.signal(Signal::TERM);
            eventually("the service to go", || {
                rig.entry().status()["services"].get(1).is_none().then_some(())
            });
            exchange(&flow, 1 << 20);
            assert_eq!(forward.exit_code(), Some(0));
            rig.nodes[0].kill();
        }
        rig.entry().cli("status").fails(1, &["no node is running"]);
    });
}

#[test]
fn a_draining_worker_that_hangs_is_named_and_not_passed_over() {
    sandbox::test(|| {
        let (rig, origin) = Rig::with_origin(Way::Local, TCP);
        let _flow = rig.flow(&origin);
        let earlier = rig.entry().worker();
        rig.entry().cli("upgrade").success();
        earlier.signal(Signal::STOP);
        let outcome = rig.entry().cli("flows");
        let warning = format!("worker {} does not answer", earlier.0.as_raw_pid());
        assert!(outcome.stderr.contains(&warning), "{outcome}");
    });
}
