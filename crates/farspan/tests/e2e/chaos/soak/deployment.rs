//! Clients are beside `ams`, and origins beside `home`, which is behind NAT. `fra` is a proxy and a
//! transit node. A laptop reaches an office by the VPN of `ams`.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use farspan_lab::postgres::{PASSWORD, Postgres};
use farspan_lab::vpn::{OPEN, POOL, VpnTestbed};

use crate::support::*;

pub const DISK: usize = 64 << 20;
pub const FILE_LENGTH: usize = 700_000;
pub const RELAYS: [&str; 4] = ["1.1", "2", "3", "socks"];

pub struct Deployment {
    pub network: Network,
    pub testbed: VpnTestbed,
    /// Where `ams` stores its records.
    pub disk: PathBuf,
    fragile: Option<LoadGenerator>,
    _rest: ([LoadGenerator; 2], [Process; 2], Postgres),
}

/// The shape of a link. Links 0, 1 and 2 join ams to fra, ams to home, and fra to home.
pub fn shape(link: usize) -> LinkParams {
    LinkParams { loss: 0.002, ..LinkParams::new(Duration::from_millis([10, 16, 12][link]), 100.0) }
}

impl Deployment {
    pub fn build() -> Self {
        let testbed = VpnTestbed::build();
        let node = "threads = 2\nmemory_limit = '128MiB'";
        let hub = format!("{node}\n{LISTENS}\naccept_publish = '20007'\n");
        let mut network = Network::new(
            &[("ams", &hub), ("fra", &hub), ("home", node)],
            &[([0, 1], shape(0)), ([0, 2], shape(1)), ([1, 2], shape(2))],
        );
        let (echo, app, database) = network.hosts[2].within(|| {
            let socket = udp("127.0.0.1:9");
            std::thread::spawn(move || {
                let mut buffer = vec![0; 1 << 16];
                loop {
                    let _ = socket
                        .recv_from(&mut buffer)
                        .and_then(|(length, from)| socket.send_to(&buffer[..length], from));
                }
            });
            (named_origin("127.0.0.1:7", 'e'), peers::app(8001, None), Postgres::start())
        });
        fs::create_dir("files").unwrap();
        fs::write("files/noise", random_bytes(0, FILE_LENGTH)).unwrap();

        let far = network.links[0].addresses[1];
        let proxy = |name, port, tls| {
            format!(
                "[[proxy]]\nname = '{name}'\nlisten = '{far}:{port}'\nallow = '198.18.0.0/15'\nallow_targets = '127.0.0.1'\nexit = 'home'\nidle_timeout = '20s'\n{tls}\n"
            )
        };
        network.nodes[1].configure(
            &[
                hub.clone(),
                proxy("secure", 4443, testbed.ca.issue(&far.to_string()).setting()),
                proxy("plain", 1080, String::new()),
            ]
            .concat(),
        );
        network.nodes[2].configure(&format!(
            "{node}\n[mesh]\nexpose = '127.0.0.1'\n\
             [[publish]]\nname = 'port'\non = 'ams:20007'\nto = '127.0.0.1:7'\n\
             [[publish]]\nname = 'host'\non = 'ams:a.apps.test'\nto = '127.0.0.1:8001'"
        ));
        network.nodes[0].configure(&(hub + &services(&testbed, far)));
        let disk = network.nodes[0].path("state/flows");
        network.nodes[0].kill();
        fs::create_dir_all(&disk).unwrap();
        run(tool("mount").args(["-t", "tmpfs", "-o", &format!("size={DISK}"), "none"]).arg(&disk))
            .success();
        network.nodes[0].start_by(privileged_farspan().arg("run"));
        network.nodes[1..].iter().for_each(|node| _ = node.cli("reload").success());
        for (node, peer) in [(0, "fra"), (0, "home"), (1, "home")] {
            network.nodes[node].await_trunk(peer);
        }
        wait_until("the claims", || {
            ["port", "host"]
                .iter()
                .all(|name| network.nodes[2].service(name)["claims"][0]["state"] == "held")
        });
        let office = testbed.office.within(|| named_origin("10.1.0.2:7", 'e'));
        let tunnel = testbed.join(&testbed.laptop, "ana", "auto", "");
        let mut deployment = Self {
            network,
            testbed,
            disk,
            fragile: None,
            _rest: ([echo, office], [app, tunnel], database),
        };
        deployment.without_fragile_origin(|| {});
        deployment
    }

    /// Runs `work` while the fragile origin is down.
    pub fn without_fragile_origin(&mut self, work: impl FnOnce()) {
        self.fragile = None;
        work();
        self.fragile = Some(self.network.hosts[2].within(|| named_origin("127.0.0.1:8", 'e')));
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        run(tool("umount").arg("-l").arg(&self.disk));
    }
}

/// The services of `ams`, on the ports that the clients use.
fn services(testbed: &VpnTestbed, far: std::net::Ipv4Addr) -> String {
    let forward = |name: &str, port: usize, keys: &str| {
        format!("[[forward]]\nname = '{name}'\nlisten = '127.0.0.1:{port}'\n{keys}\n")
    };
    let ca = &testbed.ca.file;
    let tls = testbed.issued.setting();
    let files = std::path::absolute("files").unwrap();
    let datagrams = "protocol = 'udp'\nidle_timeout = '2s'";
    let mut text = [
        forward("direct", 7001, "to = '10.1.0.2:7'"),
        forward("trunk", 7002, "to = '127.0.0.1:7@home'"),
        forward(
            "to-tls",
            7003,
            &format!("to = '127.0.0.1:7004'\ntarget_tls = {{ ca = {ca:?}, name = 'vpn.test' }}"),
        ),
        forward(
            "tls",
            7004,
            &format!("to = '127.0.0.1:7@auto'\nexits = 'home'\n{tls}\nsni = 'vpn.test'"),
        ),
        forward("fragile", 7005, "to = '127.0.0.1:8@home'"),
        forward("udp", 7002, &format!("to = '127.0.0.1:9@home'\n{datagrams}")),
        forward("udp-relayed", 7012, &format!("to = '127.0.0.1:9'\nthrough = 'by-3'\n{datagrams}")),
    ]
    .concat();
    for (index, path) in RELAYS.iter().enumerate() {
        text += &forward(
            &format!("by-{path}"),
            7010 + index,
            &format!("to = '127.0.0.1:7'\nthrough = 'by-{path}'"),
        );
        text += &match *path {
            "socks" => format!("[relay.by-socks]\nurl = 'socks5://{far}:1080'\n"),
            _ => format!(
                "[relay.'by-{path}']\nurl = 'https://{far}:4443'\nhttp = '{path}'\nca = {ca:?}\n"
            ),
        };
    }
    text + &format!(
        "[[site]]\nname = 'site'\nlisten = '127.0.0.1:8080'\nhosts = 'shop.test'\naccept_publish = '*.apps.test'\n\
         routes = [{{ path = '/files', files = {files:?} }}, {{ to = '127.0.0.1:8001@home' }}]\n\
         [[postgres]]\nname = 'app'\nlisten = '127.0.0.1:6432'\nto = '127.0.0.1:5432@home'\ndatabase = 'app'\npool_size = 2\n\
         users = {{ name = 'app', secret = '{PASSWORD}' }}\ncache = {{ ttl = '2s' }}\n\
         [[proxy]]\nname = 'vpn'\nlisten = '[::]:443'\n{tls}\nusers = {{ name = 'ana', secret = 'ana-s3cret' }}\n{OPEN}\nvpn = {{ {POOL} }}\n"
    )
}
