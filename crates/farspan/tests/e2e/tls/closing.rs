//! TLS peers that close between two records with no `close_notify`.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::*;

fn accept(origin: &Origin, issued: &Issued) -> StreamOwned<ServerConnection, TcpStream> {
    let chain = vec![CertificateDer::from_pem_file(&issued.cert).unwrap()];
    let key = PrivateKeyDer::from_pem_file(&issued.key).unwrap();
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let builder = ServerConfig::builder_with_provider(provider);
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = builder.with_single_cert(chain, key).unwrap();
    StreamOwned::new(ServerConnection::new(config.into()).unwrap(), origin.accept())
}

#[lab::test(Local, ToSpoke)]
fn a_client_that_is_cut_has_all_delivered_and_is_not_recorded_as_finished(topology: Topology) {
    let (testbed, origin, ca) = terminating(topology);
    let upload = random_bytes(1, 2 << 20);
    let mut client = tls_connect(testbed.address, "localhost", &ca.file).unwrap();
    let mut target = origin.accept();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            client.write_all(&upload).and_then(|()| client.flush()).unwrap();
            client.sock.shutdown(Shutdown::Write).unwrap();
        });
        expect(&target, &upload);
    });
    // A client that has merely left it out still gets its reply.
    assert_eq!(target.read(&mut [0]).unwrap(), 0);
    target.write_all(b"late reply").unwrap();
    drop(target);
    assert_eq!(std::io::read_to_string(client).unwrap(), "late reply");
    for node in &testbed.nodes {
        assert_eq!(first_end(node), ["incomplete_close", "client"], "on {}", node.name);
    }
    assert_eq!(testbed.entry().service("test")["state"], "up");
}

#[lab::test(Local, ToSpoke)]
fn a_target_that_is_cut_has_all_delivered_and_its_end_is_not_vouched_for(topology: Topology) {
    let ca = Ca::new("ca");
    let issued = ca.issue("127.0.0.1");
    let forward = &format!("{}\ntarget_tls = {{ ca = {:?} }}", issued.setting(), ca.file);
    let (testbed, origin) = Testbed::with_origin(topology, ForwardOptions { forward, ..TCP });
    let download = random_bytes(1, 2 << 20);
    let mut client = tls_connect(testbed.address, "127.0.0.1", &ca.file).unwrap();
    let mut target = accept(&origin, &issued);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            target.write_all(&download).and_then(|()| target.flush()).unwrap();
            target.sock.shutdown(Shutdown::Write).unwrap();
        });
        expect(&mut client, &download);
    });
    assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    client.conn.send_close_notify();
    client.flush().unwrap();
    assert_eq!(first_end(testbed.entry()), ["incomplete_close", "target"]);
}

#[lab::test]
fn a_response_that_only_its_close_ends_is_finished_only_with_close_notify() {
    let ca = Ca::new("ca");
    let origin = Origin::on("127.0.0.1:0");
    let issued = ca.issue("127.0.0.1");
    let config = format!(
        "[[site]]\nname = 'shop'\nlisten = '127.0.0.1:8443'\n{}\n\
         routes = [{{ to = '{}', target_tls = {{ ca = {:?} }} }}]",
        issued.setting(),
        origin.address,
        ca.file
    );
    let node = Node::running("edge", &config);
    let respond = |head: &str, notifies: bool| {
        let mut target = accept(&origin, &issued);
        let mut request = Vec::new();
        while !request.ends_with(b"\r\n\r\n") {
            let mut byte = [0];
            target.read_exact(&mut byte).unwrap();
            request.extend(byte);
        }
        write!(target, "HTTP/1.0 200 OK\r\n{head}\r\nbody").unwrap();
        notifies.then(|| target.conn.send_close_notify());
        target.flush().unwrap();
    };
    let curl =
        || run(tool("curl").args(["-q", "-sS", "--cacert", "ca.ca", "https://127.0.0.1:8443/"]));
    for (head, notifies) in [("", true), ("Content-Length: 4\r\n", false), ("", false)] {
        std::thread::scope(|scope| {
            scope.spawn(|| respond(head, notifies));
            assert_eq!(curl().success(), "body");
        });
    }
    node.await_ended("shop", "incomplete_close", 1);
    node.await_ended("shop", "finished", 2);

    // A client of HTTP/1.0 has only the close to go by.
    let mut client = tls_with_alpn(address("127.0.0.1:8443"), "127.0.0.1", &ca.file, "http/1.1");
    client.write_all(b"GET / HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n").unwrap();
    respond("", false);
    let mut response = Vec::new();
    assert_eq!(client.read_to_end(&mut response).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    assert!(response.ends_with(b"body"));
}

/// How the node's first flow has ended, and by whom.
fn first_end(node: &Node) -> [String; 2] {
    let record = eventually("a record", || node.records().into_iter().next());
    ["end", "ended_by"].map(|field| record[field].as_str().unwrap().into())
}
