//! The process that outlives its workers, and what it has to do with systemd.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

use farspan_lab::{Node, PATIENCE, eventually, farspan, sandbox, tool};
use rustix::process::Signal;

use crate::crowd::{ask, calls, greet, named};
use crate::rig::{Rig, TCP, Way};
use crate::traffic::*;

on_every_path!(a_crashed_worker_is_replaced_and_clients_wait_for_it);

fn a_crashed_worker_is_replaced_and_clients_wait_for_it(way: Way) {
    let (rig, origin) = Rig::with_origin(way, TCP);
    let (flow, worker) = (rig.flow(&origin), rig.entry().worker());
    worker.signal(Signal::KILL);
    eventually("the worker to end", || worker.is_gone().then_some(()));
    chat(&rig.flow(&origin));
    flow.iter().for_each(expect_reset);
    rig.entry().process().says("starting another");
}

#[test]
fn sockets_from_systemd_are_used_and_it_is_told_of_each_change() {
    sandbox::test(|| {
        let (_origin, web) = (named("127.0.0.1:80", 'a'), address("127.0.0.1:8080"));
        let config = "threads = 2\n[[forward]]\nname = 'web'\nprotocol = 'both'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:80'";
        let node = Node::new("edge", config);
        let manager = UnixDatagram::bind(node.path("notify")).unwrap();
        manager.set_read_timeout(Some(PATIENCE)).unwrap();
        let hears = |state: &str| {
            let mut message = [0; 256];
            manager.recv(&mut message).unwrap();
            assert!(message.starts_with(state.as_bytes()), "{}", message.escape_ascii());
        };
        let (listener, socket) = (Origin::on("127.0.0.1:8080").listener, udp("127.0.0.1:8080"));
        let waiting = connect(web);

        // sd_listen_fds(3). The second socket travels as standard output, which a shell then moves.
        let script = "LISTEN_PID=$$ LISTEN_FDS=2 exec \"$0\" run 3<&0 4<&1 </dev/null >&2";
        let mut command = tool("sh");
        command.args(["-c", script]).arg(farspan().get_args().last().unwrap());
        command.env("NOTIFY_SOCKET", node.path("notify")).current_dir(node.path(""));
        let mut service =
            command.stdin(OwnedFd::from(listener)).stdout(OwnedFd::from(socket)).spawn().unwrap();
        let signal =
            |signal| farspan_lab::Vitals(rustix::process::Pid::from_child(&service)).signal(signal);

        hears("READY=1");
        assert_eq!([greet(&waiting).unwrap(), ask(&udp("127.0.0.1:0"), web)], ['a'; 2]);
        signal(Signal::HUP);
        hears("RELOADING=1\nMONOTONIC_USEC=");
        hears("READY=1");
        node.cli("upgrade").success();
        hears("READY=1");
        assert_eq!(calls(web, 1), "a");
        signal(Signal::TERM);
        hears("STOPPING=1");
        pass(&waiting, &waiting, b"still open");
        drop(waiting);
        assert!(service.wait().unwrap().success());
    });
}

#[test]
fn a_crash_while_the_file_is_broken_is_survived() {
    sandbox::test(|| {
        let (rig, origin) = Rig::with_origin(Way::Local, TCP);
        rig.entry().edit("listen", "lisetn");
        rig.entry().worker().signal(Signal::KILL);
        rig.entry().process().says("cannot replace the worker");
        let waiting = connect(rig.address);
        rig.entry().edit("lisetn", "listen");
        chat(&[waiting, origin.accept()]);
    });
}
