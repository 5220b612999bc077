//! farspan as a client of other people's proxies.

use crate::support::*;

fn relay(url: &str, more: &str) -> [String; 1] {
    [format!("[relay.peer]\nurl = '{url}'\n{more}\n")]
}

/// Checks that a megabyte goes each way, the server's greeting first, and that a dead target is
/// named.
fn carries(relay: &[String]) {
    let origin = Origin::on("127.0.0.1:0");
    let entry = through(relay, origin.address);
    let [client, target] = [connect(entry.address("test")), origin.accept()];
    assert_delivers(&target, &client, &random_bytes(1, 1 << 20));
    assert_delivers(&client, &target, &random_bytes(2, 1 << 20));
    drop((target, origin));
    assert_eq!(read_to_end(&client), "");
    expect_refusal(entry.address("test"));
    entry.find_record(|record| {
        record["error"].as_str().is_some_and(|error| error.contains("relay peer did not connect"))
    });
}

#[lab::test]
fn our_client_goes_through_squid_and_nghttpx() {
    let ca = Ca::new("peer");
    let _peers = (peers::squid(3128, ""), peers::nghttpx(4443, 3128, &ca.issue("127.0.0.1"), &[]));
    carries(&relay("http://127.0.0.1:3128", ""));
    for version in ["auto", "1.1", "2"] {
        carries(&relay(
            "https://127.0.0.1:4443",
            &format!("ca = {:?}\nhttp = '{version}'", ca.file),
        ));
    }
}

#[lab::test]
fn our_client_goes_through_dante_and_quic_go() {
    let ca = Ca::new("peer");
    let load = LoadGenerator::start();
    let _dante = peers::dante(1080);
    let issued = ca.issue("127.0.0.1");
    let go = Process::start(&mut masque(&format!(
        "proxy -listen 127.0.0.1:4443 -cert {} -key {}",
        issued.cert.display(),
        issued.key.display()
    )));
    go.await_log("listening");
    for relay in [
        relay("socks5://127.0.0.1", ""),
        relay("https://127.0.0.1:4443", &format!("ca = {:?}", ca.file)),
    ] {
        carries(&relay);
        echoes(&through(&relay, load.echo_origin()));
    }
}
