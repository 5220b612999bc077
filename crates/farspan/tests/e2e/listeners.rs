//! Ranges, several addresses, Unix sockets and MPTCP.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixListener;

use farspan_lab::{Host, Node, run, sandbox, tool};
use socket2::{Domain, Protocol, Socket, Type};

use crate::crowd::{ask, call, named};
use crate::rig::{Rig, Setup, TCP, Way};
use crate::traffic::*;

#[test]
fn a_range_maps_one_to_one_on_every_address_here_and_over_a_trunk() {
    sandbox::test(|| {
        let _origins = [
            named("127.0.0.1:9000", 'a'),
            named("127.0.0.1:9001", 'b'),
            named("127.0.0.1:9300", 'c'),
        ];
        let forward = |name, listen, to| {
            format!(
                "[[forward]]\nname = '{name}'\nprotocol = 'both'\nlisten = {listen}\nto = '{to}'\n"
            )
        };
        let config =
            forward("here", "['127.0.0.1:7000-7300', '[::1]:7000-7300']", "127.0.0.1:9000-9300")
                + &forward("there", "'127.0.0.2:7000-7300'", "127.0.0.1:9000@exit");
        let mut entry = Node::new("entry", &format!("[mesh]\n{}\n{config}", crate::rig::HUB));
        let mut exit = Node::new("exit", "[mesh]\nexpose = '127.0.0.1:9000-9300'");
        farspan_lab::form_mesh(&mut entry, &mut exit);
        for host in ["127.0.0.1", "[::1]", "127.0.0.2"] {
            for (port, name) in [(7000, 'a'), (7001, 'b'), (7300, 'c')] {
                let to = address(&format!("{host}:{port}"));
                assert_eq!([call(to).unwrap(), ask(&udp(&format!("{host}:0")), to)], [name; 2]);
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
    });
}

#[test]
fn a_unix_target_carries_a_large_transfer_and_a_missing_one_is_named() {
    sandbox::test(|| {
        let rig = Rig::new(Way::Local, TCP, "unix:app.sock");
        expect_refusal(rig.address);
        assert!(
            rig.entry().record("connection_refused")["error"]
                .as_str()
                .unwrap()
                .contains("app.sock")
        );

        let listener = UnixListener::bind(rig.entry().path("app.sock")).unwrap();
        let (client, data) = (connect(rig.address), noise(1, 16 << 20));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let (mut target, mut all) = (listener.accept().unwrap().0, Vec::new());
                target.read_to_end(&mut all).unwrap();
                target.write_all(&all).unwrap();
            });
            (&client).write_all(&data).unwrap();
            client.shutdown(std::net::Shutdown::Write).unwrap();
            expect(&client, &data);
        });
        assert_eq!(rig.entry().record("finished")["bytes_down"], data.len());
    });
}

#[test]
fn mptcp_runs_on_both_sides_and_falls_back_to_tcp() {
    sandbox::test(|| {
        let multipath = || Socket::new(Domain::IPV4, Type::STREAM, Some(Protocol::MPTCP)).unwrap();
        let listener = multipath();
        listener.bind(&address("127.0.0.1:80").into()).unwrap();
        listener.listen(8).unwrap();
        let origin = Origin { address: address("127.0.0.1:80"), listener: listener.into() };
        let setup = Setup { forward: "mptcp = true", ..TCP };
        let rig = Rig::new(Way::Local, setup, origin.address);

        let client = multipath();
        client.connect(&rig.address.into()).unwrap();
        let flow = [patient(TcpStream::from(client)), origin.accept()];
        chat(&flow);
        let counters = run(tool("nstat").args(["-as", "MPTcpExtMPCapableACKRX"])).success();
        assert_eq!(counters.split_whitespace().nth(2), Some("2"), "{counters}");
        exchange(&flow, 8 << 20);
        exchange(&rig.flow(&origin), 1 << 20);

        Host::current().sysctl("mptcp/enabled", "0");
        let (rig, origin) = Rig::with_origin(Way::Local, setup);
        chat(&rig.flow(&origin));
    });
}
