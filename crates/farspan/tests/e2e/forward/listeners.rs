//! Ranges, several addresses, Unix sockets and MPTCP.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixListener;

use socket2::{Domain, Protocol, Socket, Type};

use crate::support::*;

#[lab::test]
fn a_range_maps_one_to_one_on_every_address_here_and_over_a_trunk() {
    let _origins = [
        named_origin("127.0.0.1:9000", 'a'),
        named_origin("127.0.0.1:9001", 'b'),
        named_origin("127.0.0.1:9300", 'c'),
    ];
    let forward = |name, listen, to| {
        format!("[[forward]]\nname = '{name}'\nprotocol = 'both'\nlisten = {listen}\nto = '{to}'\n")
    };
    let config =
        forward("here", "['127.0.0.1:7000-7300', '[::1]:7000-7300']", "127.0.0.1:9000-9300")
            + &forward("there", "'127.0.0.2:7000-7300'", "127.0.0.1:9000@exit");
    let [entry, _exit] = start_pair(
        ["entry", "exit"],
        &format!("[mesh]\n{HUB}\n{config}"),
        "[mesh]\nexpose = '127.0.0.1:9000-9300'",
    );
    for host in ["127.0.0.1", "[::1]", "127.0.0.2"] {
        for (port, name) in [(7000, 'a'), (7001, 'b'), (7300, 'c')] {
            let to = address(&format!("{host}:{port}"));
            assert_eq!(
                [
                    origin_of_new_flow(to).unwrap(),
                    origin_of_datagram(&udp(&format!("{host}:0")), to)
                ],
                [name; 2]
            );
        }
        expect_refusal(address(&format!("{host}:7002")));
    }
    assert_eq!(
        entry.service("here")["listen"],
        serde_json::json!(["127.0.0.1:7000-7300", "[::1]:7000-7300"])
    );
    assert_eq!(
        entry.service("here")["targets"][0]["up"],
        true,
        "an unused port says nothing of the rest"
    );
}

#[lab::test]
fn a_unix_target_carries_a_large_transfer_and_a_missing_one_is_named() {
    let testbed = Testbed::new(Local, TCP, "unix:app.sock");
    expect_refusal(testbed.address);
    assert_contains(&testbed.entry().record("connection_refused")["error"], "app.sock");

    let listener = UnixListener::bind(testbed.entry().path("app.sock")).unwrap();
    let client = connect(testbed.address);
    let data = random_bytes(1, 16 << 20);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut target = listener.accept().unwrap().0;
            let mut all = Vec::new();
            target.read_to_end(&mut all).unwrap();
            target.write_all(&all).unwrap();
        });
        (&client).write_all(&data).unwrap();
        client.shutdown(std::net::Shutdown::Write).unwrap();
        expect(&client, &data);
    });
    assert_eq!(testbed.entry().record("finished")["bytes_down"], data.len());
}

#[lab::test]
fn mptcp_runs_on_both_sides_and_falls_back_to_tcp() {
    let multipath = || Socket::new(Domain::IPV4, Type::STREAM, Some(Protocol::MPTCP)).unwrap();
    let listener = multipath();
    listener.bind(&address("127.0.0.1:80").into()).unwrap();
    listener.listen(8).unwrap();
    let origin = Origin { address: address("127.0.0.1:80"), listener: listener.into() };
    let options = ForwardOptions { forward: "mptcp = true", ..TCP };
    let testbed = Testbed::new(Local, options, origin.address);

    let client = multipath();
    client.connect(&testbed.address.into()).unwrap();
    let flow = [with_timeouts(TcpStream::from(client)), origin.accept()];
    ping_pong(&flow);
    let counters = run(tool("nstat").args(["-as", "MPTcpExtMPCapableACKRX"])).success();
    assert_eq!(counters.split_whitespace().nth(2), Some("2"), "{counters}");
    exchange(&flow, 8 << 20);
    exchange(&testbed.flow(&origin), 1 << 20);

    Host::current().sysctl("mptcp/enabled", "0");
    let (testbed, origin) = Testbed::with_origin(Local, options);
    ping_pong(&testbed.flow(&origin));
}
