//! The process that outlives its workers, and what it has to do with systemd.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

use rustix::process::Signal;

use crate::support::*;

#[lab::test(Local, ToSpoke)]
fn a_crashed_worker_is_replaced_and_clients_wait_for_it(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(topology, TCP);
    let flow = testbed.flow(&origin);
    let worker = testbed.entry().worker();
    worker.signal(Signal::KILL);
    wait_until("the worker to end", || worker.is_gone());
    ping_pong(&testbed.flow(&origin));
    flow.iter().for_each(expect_reset);
    testbed.entry().process().await_log("starting another");
}

#[lab::test]
fn sockets_from_systemd_are_used_and_it_is_told_of_each_change() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let web = address("127.0.0.1:8080");
    let config = "threads = 2\n[[forward]]\nname = 'web'\nprotocol = 'both'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:80'";
    let node = Node::new("edge", config);
    let manager = UnixDatagram::bind(node.path("notify")).unwrap();
    manager.set_read_timeout(Some(TIMEOUT)).unwrap();
    let hears = |state: &str| {
        let mut message = [0; 256];
        manager.recv(&mut message).unwrap();
        assert!(message.starts_with(state.as_bytes()), "{}", message.escape_ascii());
    };
    let listener = Origin::on("127.0.0.1:8080").listener;
    let socket = udp("127.0.0.1:8080");
    let waiting = connect(web);

    // sd_listen_fds(3). The second socket travels as standard output, which a shell then moves.
    let script = "LISTEN_PID=$$ LISTEN_FDS=2 exec \"$0\" run 3<&0 4<&1 </dev/null >&2";
    let mut command = tool("sh");
    command.args(["-c", script]).arg(farspan().get_args().last().unwrap());
    command.env("NOTIFY_SOCKET", node.path("notify")).current_dir(node.path(""));
    let mut service =
        command.stdin(OwnedFd::from(listener)).stdout(OwnedFd::from(socket)).spawn().unwrap();
    let signal = |signal| ProcessHandle(rustix::process::Pid::from_child(&service)).signal(signal);

    hears("READY=1");
    assert_eq!(
        [origin_of(&waiting).unwrap(), origin_of_datagram(&udp("127.0.0.1:0"), web)],
        ['a'; 2]
    );
    signal(Signal::HUP);
    hears("RELOADING=1\nMONOTONIC_USEC=");
    hears("READY=1");
    node.upgrade();
    hears("READY=1");
    assert_eq!(origins_of_new_flows(web, 1), "a");
    signal(Signal::TERM);
    hears("STOPPING=1");
    assert_delivers(&waiting, &waiting, b"still open");
    drop(waiting);
    assert!(service.wait().unwrap().success());
}

#[lab::test]
fn a_crash_while_the_file_is_broken_is_survived() {
    let (testbed, origin) = Testbed::with_origin(Local, TCP);
    testbed.entry().edit("listen", "lisetn");
    testbed.entry().worker().signal(Signal::KILL);
    testbed.entry().process().await_log("cannot replace the worker");
    let waiting = connect(testbed.address);
    testbed.entry().edit("lisetn", "listen");
    ping_pong(&[waiting, origin.accept()]);
}
