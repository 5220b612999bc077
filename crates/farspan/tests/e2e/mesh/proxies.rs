//! A node whose only way out is a proxy.

use crate::support::*;

/// A hub on the current host, and a host that can reach only the proxy on it.
struct Office {
    hub: Node,
    proxy: Proxy,
    host: Host,
    _origin: LoadGenerator,
}

impl Office {
    fn new() -> Self {
        let host = Host::current().add_neighbour(["edge0", "eth0"], ["192.0.2.", "2001:db8::"]);
        let forward =
            "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:80@desk'";
        let proxy = Proxy::on("192.0.2.1:3128", false, &format!("{USER}\n{LOOPBACK}"), "");
        let _origin = host.within(|| named_origin("127.0.0.1:80", 'a'));
        // The hub's address is on its own loopback, so it means nothing to the other host.
        Self { hub: start_hub("", forward), proxy, host, _origin }
    }

    fn desk(&self, keys: &str) -> Node {
        self.host.within(|| Node::new("desk", &format!("[mesh]\nexpose = '127.0.0.1:80'\n{keys}")))
    }

    fn assert_carries_a_flow(&self) {
        self.hub.await_trunk("desk");
        let stream = connect(self.hub.address("test"));
        assert_eq!(origin_of(&stream).unwrap(), 'a');
        assert_delivers(&stream, &stream, &random_bytes(1, 4 << 20));
        assert_eq!(self.proxy.node.service("test")["flows"], 1);
    }
}

#[lab::test]
fn a_node_joins_and_trunks_through_an_http_or_socks5_relay() {
    for scheme in ["http", "socks5"] {
        Host::create().within(|| {
            let office = Office::new();
            let relay = |secret| format!("url = '{scheme}://ci:{secret}@192.0.2.1:3128'");
            let mut desk =
                office.desk(&format!("through = 'office'\n[relay.office]\n{}", relay("wrong")));
            let join = format!("mesh join {}", office.hub.invite("desk"));
            desk.cli(&join).fails(1, &["through the proxy at 192.0.2.1:3128"]);
            desk.edit(&relay("wrong"), &relay("s3cret"));
            desk.join(&office.hub);
            office.assert_carries_a_flow();
            assert!(!desk.process().log().contains("s3cret"));
        });
    }
}

#[lab::test]
fn https_proxy_is_used_once_the_direct_ways_have_failed_unless_no_proxy_names_the_address() {
    let office = Office::new();
    let mut desk = office.desk("");
    let command = |no_proxy: &str| {
        let mut command = farspan();
        command.env("HTTPS_PROXY", "ci:s3cret@192.0.2.1:3128").env("no_proxy", no_proxy);
        command
    };
    let token = office.hub.invite("desk");
    let join = |no_proxy| {
        let mut command = command(no_proxy);
        office
            .host
            .within(|| run(command.args(["mesh", "join", &token]).current_dir(desk.path(""))))
    };
    join("example.com,127.0.0.0/8").fails(1, &["cannot join"]);
    join("example.com").success();
    desk.start_by(command("").arg("run"));
    office.assert_carries_a_flow();
}
