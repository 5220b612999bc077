//! One client takes all the memory, descriptors or source ports that it can. Only that client loses
//! flows: others are served, and the operator's commands work.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::SockRef;
use tokio::io::AsyncWriteExt;

use crate::support::*;

const GREEDY: &str = "127.0.0.66";
const SMALL: &str = "memory_limit = '8MiB'";
const DESCRIPTORS: usize = 320;
const ADMIN: &str = "127.0.0.1:9180";
const GET: &str = "GET /small HTTP/1.1\r\nHost: a\r\n\r\n";

/// The connections that the node has not reset at once.
fn connect_greedily(to: SocketAddr, count: usize) -> Vec<TcpStream> {
    (0..count).filter_map(|_| connect_from(&format!("{GREEDY}:0"), to).ok()).collect()
}

/// A flow from this address and port, unless the node refuses it.
fn try_flow(source: &str, port: u16, to: SocketAddr) -> Option<TcpStream> {
    let flow = connect_from(&format!("{source}:{port}"), to).ok()?;
    origin_of(&flow).ok().map(|_| flow)
}

/// An origin that sends `start` and then zeros for ever, and reads nothing.
fn endless(at: &str, start: &'static str) -> LoadGenerator {
    let load = LoadGenerator::start();
    let at = address(at);
    load.run(async move {
        let listener = tokio::net::TcpListener::bind(at).await.unwrap();
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                tokio::spawn(async move {
                    let mut outcome = client.write_all(start.as_bytes()).await;
                    while outcome.is_ok() {
                        outcome = client.write_all(&[0; 64 << 10]).await;
                    }
                });
            }
        });
    });
    load
}

/// Small kernel buffers leave the data to the nodes.
fn shrink_kernel_buffers() {
    Host::current().sysctl("ipv4/tcp_rmem", "4096 65536 65536");
    Host::current().sysctl("ipv4/tcp_wmem", "4096 65536 65536");
}

fn used(node: &Node) -> u64 {
    node.status()["memory"]["used"].as_u64().unwrap()
}

/// Waits until `node` has closed something for `reason`, and checks that all of that was greedy.
#[track_caller]
fn await_shedding(node: &Node, reason: &str) {
    let ended = || node.records().into_iter().filter(|record| record["end"] == reason);
    eventually("the greedy client to lose a flow", || {
        ended().find(|record| record["error"].to_string().contains("held the most"))
    });
    for record in ended() {
        assert!(record["client"].as_str().unwrap().starts_with(GREEDY), "{record}");
    }
}

#[lab::test(Local, ToSpoke, Transit)]
fn stalled_readers_of_one_client_keep_nobody_out(topology: Topology) {
    shrink_kernel_buffers();
    // Every flow must fill its sockets before it takes any memory.
    Host::current().sysctl("ipv4/tcp_wmem", "4096 8192 8192");
    let (testbed, origin) = Testbed::with_origin(topology, ForwardOptions { node: SMALL, ..TCP });
    let old = testbed.flow(&origin);
    let stall = |_| {
        let client = connect_greedily(testbed.address, 1).remove(0);
        SockRef::from(&client).set_recv_buffer_size(4096).unwrap();
        let target = origin.accept();
        target.set_nonblocking(true).unwrap();
        [client, target]
    };
    let mut stalled = Vec::new();
    eventually("the memory to run short", || {
        if stalled.len() < 1500 {
            stalled.extend((0..100).map(stall));
        }
        stalled.iter().for_each(|[_, target]| _ = (&*target).write(&[0; 64 << 10]));
        testbed.nodes.iter().for_each(|node| assert!(used(node) <= 8 << 20));
        match topology {
            // Between two sockets, data can wait in the kernel, so memory never runs short.
            Local => (used(testbed.entry()) >= 1 << 20).then_some(()),
            _ => testbed.entry().records().first().map(drop),
        }
    });
    if topology != Local {
        await_shedding(testbed.entry(), "out_of_memory");
    }
    exchange(&testbed.flow(&origin), 100_000);
    exchange(&old, 100_000);
    stalled.into_iter().flatten().for_each(reset);
    for node in &testbed.nodes {
        wait_until("the memory to be free", || used(node) == 0);
    }
}

/// A site with the files `/small` and `/large`, and an origin at `/origin`.
fn site(node: &str) -> Site {
    let routes =
        "routes = [{ path = '/', files = 'www' }, { path = '/origin', to = '127.0.0.1:81' }]";
    let node =
        Node::new("ams", &format!("{node}\n{}\n[admin]\nlisten = '{ADMIN}'", site_table(routes)));
    fs::create_dir(node.path("www")).unwrap();
    fs::write(node.path("www/small"), "small").unwrap();
    fs::write(node.path("www/large"), random_bytes(1, 1 << 20)).unwrap();
    Site::start(node)
}

/// Connections that each ask for `path` on many streams, and read nothing.
fn download_greedily(site: &Site, path: &str, window: u32) -> Vec<TcpStream> {
    let connections = connect_greedily(site.address, 8);
    for connection in &connections {
        http2::start(connection, window);
    }
    // The node may have closed one already.
    connections.iter().for_each(|connection| _ = http2::get(connection, path, 100));
    connections
}

fn unread_downloads_keep_nobody_out(path: &str, window: u32) {
    shrink_kernel_buffers();
    let _origin = endless("127.0.0.1:81", "HTTP/1.1 200 OK\r\n\r\n");
    let site = site(SMALL);
    // An idle HTTP/1.1 connection holds no memory, so closing it would be no help.
    let old = connect(site.address);
    assert_eq!(round_trip(&old, GET).text(), "small");
    let greedy = download_greedily(&site, path, window);
    await_shedding(&site.node, "out_of_memory");
    wait_until("room to be made", || used(&site.node) < 5 << 20);
    let cookies = format!("Cookie: {}\r\n", "a".repeat(8 << 10));
    assert!(site.ask("GET /large", &cookies).body == random_bytes(1, 1 << 20));
    assert_eq!(round_trip(&old, GET).text(), "small");
    drop(greedy);
    wait_until("the memory to be free", || used(&site.node) == 0);
}

#[lab::test]
fn files_that_an_http2_client_gives_no_window_keep_nobody_out() {
    unread_downloads_keep_nobody_out("/large", 0);
}

#[lab::test]
fn files_that_wait_in_an_unread_http2_connection_keep_nobody_out() {
    unread_downloads_keep_nobody_out("/large", 1 << 30);
}

#[lab::test]
fn responses_of_an_origin_that_an_http2_client_never_reads_keep_nobody_out() {
    unread_downloads_keep_nobody_out("/origin", 0);
}

#[lab::test]
fn unread_http3_tunnels_keep_nobody_out() {
    shrink_kernel_buffers();
    let _origins = (endless("127.0.0.1:81", ""), named_origin("127.0.0.1:82", 'a'));
    let proxy = Proxy::new(true, LOOPBACK, SMALL);
    let mut entry = through(&[proxy.relay("exit", Http3)], "127.0.0.1:81");
    entry.edit("[[forward]]", &format!("{SMALL}\n[[forward]]"));
    entry.start();
    let _stalled = connect_greedily(entry.address("test"), 500);
    eventually("the proxy to close a tunnel", || {
        let mut records = proxy.node.records().into_iter();
        records.find(|record| record["error"].to_string().contains("held the most"))
    });
    wait_until("room to be made", || used(&proxy.node) < 5 << 20);
    let mut client = tls_with_alpn(proxy.address, "127.0.0.1", &proxy.ca, "http/1.1");
    client.write_all(b"CONNECT 127.0.0.1:82 HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    assert!(read_head(&mut client).starts_with("HTTP/1.1 200"));
    expect(client, "a");
}

/// Waits until shedding has left descriptors for new clients, beside those of the node itself.
fn await_free_descriptors(node: &Node) {
    await_shedding(node, "out_of_descriptors");
    await_empty_backlogs();
    await_room(node);
}

/// Waits until no connection is left to accept, since those could fill the descriptors again.
fn await_empty_backlogs() {
    wait_until("every connection to be accepted", || {
        let sockets = fs::read_to_string("/proc/thread-self/net/tcp").unwrap();
        // A listener's state is 0A, and its backlog is shown as its receive queue.
        sockets.lines().all(|line| !line.contains(" 0A ") || line.contains(":00000000 00:"))
    });
}

fn await_room(node: &Node) {
    wait_until("descriptors to be free", || {
        node.worker().descriptors().len() <= DESCRIPTORS / 8 * 7
    });
}

fn assert_operator_gets_in(node: &Node) {
    let live =
        round_trip(&connect(address(ADMIN)), "GET /live HTTP/1.1\r\nHost: localhost\r\n\r\n");
    assert_eq!(live.status(), 200);
    assert_eq!(node.status()["node"], *node.name);
    node.cli("shield ban 192.0.2.1").success();
    node.upgrade();
}

#[lab::test]
fn flows_that_fill_the_descriptors_keep_neither_another_client_nor_the_operator_out() {
    let _origin = named_origin("127.0.0.1:81", 'a');
    let node = format!("threads = 1\n[admin]\nlisten = '{ADMIN}'");
    let testbed = Testbed::new(Local, ForwardOptions { node: &node, ..TCP }, "127.0.0.1:81");
    let old = connect(testbed.address);
    testbed.entry().limit_descriptors(Some(DESCRIPTORS as u64));
    let first = connect_greedily(testbed.address, 1).remove(0);
    assert_eq!(origin_of(&first).unwrap(), 'a');
    let mut greedy = connect_greedily(testbed.address, DESCRIPTORS);
    await_free_descriptors(testbed.entry());

    // Together they need more than was kept free, and the greedy client keeps trying.
    let mut others = Vec::new();
    for _ in 0..40 {
        greedy.extend(connect_greedily(testbed.address, 2));
        await_free_descriptors(testbed.entry());
        others.push(connect(testbed.address));
        assert_eq!(origin_of(others.last().unwrap()).unwrap(), 'a');
    }
    assert_eq!(origin_of(&old).unwrap(), 'a');
    assert_delivers(&first, &first, b"its oldest flow stays");
    assert_operator_gets_in(testbed.entry());
}

#[lab::test]
fn connections_that_are_no_flows_keep_neither_another_client_nor_the_operator_out() {
    let site = site("");
    site.node.limit_descriptors(Some(DESCRIPTORS as u64));
    let greedy = connect_greedily(site.address, DESCRIPTORS + 100);
    // Some have had a request, and the rest have sent nothing.
    greedy.iter().step_by(2).for_each(|mut connection| _ = connection.write_all(GET.as_bytes()));
    site.node.record("out_of_descriptors");
    await_empty_backlogs();
    await_room(&site.node);
    assert_eq!(site.get("/small").text(), "small");
    assert_operator_gets_in(&site.node);
}

/// Opens twice as many connections as there are descriptors. Each has one request, and then stays
/// idle.
fn fill_with_idle_connections(site: &Site, source: impl Fn(usize) -> String) -> Vec<TcpStream> {
    site.node.limit_descriptors(Some(DESCRIPTORS as u64));
    let open_idle = |index| {
        await_room(&site.node);
        let connection = connect_from(&source(index), site.address).unwrap();
        assert_eq!(round_trip(&connection, GET).text(), "small");
        connection
    };
    (0..2 * DESCRIPTORS).map(open_idle).collect()
}

#[lab::test]
fn idle_connections_of_a_crowd_go_before_any_flow_and_the_longest_idle_first() {
    let _origin = named_origin("127.0.0.1:82", 'a');
    let site = site("");
    let forward = "[[forward]]\nname = 'f'\nlisten = '127.0.0.1:8083'\nto = '127.0.0.1:82'";
    site.node.edit("[admin]", &format!("{forward}\n[admin]"));
    site.node.reload();
    let flows = connect_greedily(address("127.0.0.1:8083"), 10);
    flows.iter().for_each(|flow| assert_eq!(origin_of(flow).unwrap(), 'a'));
    let oldest = connect(site.address);
    let idle = fill_with_idle_connections(&site, |index| {
        assert_eq!(round_trip(&oldest, GET).text(), "small");
        format!("127.{}.{}.1:0", 1 + index / 256, index % 256)
    });
    flows.iter().for_each(|flow| assert_delivers(flow, flow, b"still open"));
    assert_eq!((&idle[0]).read(&mut [0]).unwrap(), 0);
    assert_eq!(round_trip(&idle[idle.len() - 100], GET).text(), "small");
}

#[lab::test]
fn a_client_that_loses_idle_connections_gets_new_ones() {
    let site = site("");
    let idle = fill_with_idle_connections(&site, |_| format!("{GREEDY}:0"));
    assert_eq!((&idle[0]).read(&mut [0]).unwrap(), 0);
    let error = site.node.record("out_of_descriptors")["error"].to_string();
    assert!(error.contains("idle the longest"), "{error}");
}

#[lab::test]
fn an_idle_http2_connection_that_is_closed_for_room_still_delivers_its_response() {
    Host::current().sysctl("ipv4/tcp_rmem", "4096 4096 4096");
    Host::current().sysctl("ipv4/tcp_wmem", "4096 262144 262144");
    let site = site("");
    // The file fits in the node's send buffer, but not in the client's receive buffer.
    fs::write(site.node.path("www/medium"), random_bytes(1, 15_000)).unwrap();
    let mut slow = connect(site.address);
    http2::start(&slow, 1 << 30);
    http2::get(&slow, "/medium", 1).unwrap();
    site.node.await_ended("shop", "finished", 1);
    fill_with_idle_connections(&site, |_| format!("{GREEDY}:0"));
    let mut received = Vec::new();
    slow.read_to_end(&mut received).unwrap();
    assert!(received.len() > 15_000);
}

#[lab::test]
fn open_files_of_one_client_keep_neither_another_client_nor_the_operator_out() {
    let site = site("");
    site.node.limit_descriptors(Some(DESCRIPTORS as u64));
    let _greedy = download_greedily(&site, "/large", 0);
    await_free_descriptors(&site.node);
    assert_eq!(site.get("/small").text(), "small");
    assert_operator_gets_in(&site.node);
}

#[lab::test]
fn a_crowd_that_fills_the_descriptors_keeps_its_flows_and_the_operator_gets_in() {
    let _origin = named_origin("127.0.0.1:81", 'a');
    let node = format!("threads = 1\n[admin]\nlisten = '{ADMIN}'");
    let testbed = Testbed::new(Local, ForwardOptions { node: &node, ..TCP }, "127.0.0.1:81");
    testbed.entry().limit_descriptors(Some(DESCRIPTORS as u64));
    let open = |network| try_flow(&format!("127.0.{network}.1"), 0, testbed.address);
    let flows: Vec<_> = (1..=200).filter_map(open).collect();
    assert!((100..160).contains(&flows.len()), "{} were served", flows.len());
    testbed.entry().record("out_of_descriptors");
    assert_operator_gets_in(testbed.entry());
    flows.iter().for_each(|flow| assert_delivers(flow, flow, b"still open"));
}

#[lab::test]
fn a_client_that_takes_every_source_port_keeps_nobody_out() {
    let _origin = named_origin("127.0.0.1:81", 'a');
    let testbed = Testbed::new(Local, TCP, "127.0.0.1:81");
    Host::current().sysctl("ipv4/ip_local_port_range", "20000 20063");
    let open = |source, port| try_flow(source, port, testbed.address);
    let greedy: Vec<_> = (2000..2100).filter_map(|port| open(GREEDY, port)).collect();
    await_shedding(testbed.entry(), "out_of_ports");
    assert!(open(GREEDY, 3000).is_none());
    assert!(open("127.0.0.1", 3000).is_some());
    assert_delivers(&greedy[0], &greedy[0], b"its oldest flow stays");
}

#[lab::test]
fn a_client_that_has_lost_source_ports_gets_more_once_others_have_freed_theirs() {
    let _origin = named_origin("127.0.0.1:81", 'a');
    let testbed = Testbed::new(Local, TCP, "127.0.0.1:81");
    Host::current().sysctl("ipv4/ip_local_port_range", "20000 20063");
    let open = |source, port| try_flow(source, port, testbed.address);
    let others: Vec<_> = (2000..2020).filter_map(|port| open("127.0.1.1", port)).collect();
    let _greedy: Vec<_> = (2000..2100).filter_map(|port| open(GREEDY, port)).collect();
    await_shedding(testbed.entry(), "out_of_ports");
    assert!(open(GREEDY, 3000).is_none());
    others.into_iter().for_each(reset);
    let mut ports = 3001..;
    eventually("the client to be served", || open(GREEDY, ports.next()?));
}

#[lab::test]
fn idle_connections_that_fill_a_clients_limit_make_room_for_its_new_ones() {
    const LIMIT: usize = 4096;
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let _app = app(8001, None);
    let proxy = Proxy::new(false, LOOPBACK, "");
    let request = "GET http://127.0.0.1:8001/ HTTP/1.1\r\nHost: 127.0.0.1:8001\r\n\r\n";
    let open_idle = |_| {
        let connection = connect(proxy.address);
        assert_eq!(round_trip(&connection, request).status(), 200);
        connection
    };
    let idle: Vec<_> = (0..LIMIT + 10).map(open_idle).collect();
    assert_eq!((&idle[0]).read(&mut [0]).unwrap(), 0);
    assert_eq!(round_trip(&idle[LIMIT / 8], request).status(), 200);
    assert!(proxy.node.record("client_limit")["error"].to_string().contains("idle"));
}
