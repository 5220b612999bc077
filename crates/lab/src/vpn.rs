//! A laptop, a gateway with a VPN, and an office behind that.
//!
//! The gateway is the current host, `vpn.test`. It is 192.0.2.1 to the laptop, and 10.1.0.1 and
//! fd01::1 to the office, which is the next address.

use crate::{Ca, Host, Issued, Node, Process, privileged_farspan, sandbox};

pub const OFFICE: [&str; 2] = ["10.1.0.2", "fd01::2"];
pub const POOL: &str = "pool = ['100.96.0.0/24', 'fd00:96::/64']";
/// The rule that lets clients reach the office.
pub const OPEN: &str = "allow_targets = ['10.1.0.0/16', 'fd01::/64']";

pub struct VpnTestbed {
    pub laptop: Host,
    pub gateway: Host,
    pub office: Host,
    pub ca: Ca,
    pub issued: Issued,
}

impl VpnTestbed {
    pub fn build() -> Self {
        let gateway = Host::current();
        let ca = Ca::new("vpn");
        sandbox::overlay("/etc/hosts", "192.0.2.1 vpn.test\n10.1.0.2 git.corp\n10.1.0.3 hr.corp\n");
        gateway.sysctl("ipv4/ip_forward", "1");
        gateway.sysctl("ipv6/conf/all/forwarding", "1");
        let laptop = gateway.add_neighbour(["wan0", "eth0"], ["192.0.2.", "2001:db8:ffff::"]);
        let office = gateway.add_neighbour(["lan0", "eth0"], ["10.1.0.", "fd01::"]);
        office.ip("route add default via 10.1.0.1");
        office.ip("route add default via fd01::1");
        Self { laptop, gateway, office, issued: ca.issue("vpn.test"), ca }
    }

    /// Runs a proxy called `vpn` with these keys. Unless they have others, its users are ana and
    /// bob.
    pub fn serve(&self, keys: &str) -> Node {
        let users = if keys.contains("users =") {
            ""
        } else {
            "users = [{ name = 'ana', secret = 'ana-s3cret' }, { name = 'bob', secret = 'bob-s3cret' }]"
        };
        let mut node = Node::new(
            "hub",
            &format!(
                "threads = 2\n[[proxy]]\nname = 'vpn'\nlisten = '[::]:443'\n{}\n{users}\n{keys}",
                self.issued.setting()
            ),
        );
        node.start_by(privileged_farspan().arg("run"));
        node
    }

    /// `farspan vpn` as `user`, by this version of HTTP or `auto`.
    pub fn client(&self, user: &str, http: &str, flags: &str) -> std::process::Command {
        let file = format!("{user}-{http}.toml");
        let ca = &self.ca.file;
        std::fs::write(&file, format!("[relay.hq]\nurl = 'https://{user}@vpn.test'\nsecret = '{user}-s3cret'\nhttp = '{http}'\nca = {ca:?}")).unwrap();
        let mut command = privileged_farspan();
        command.args(["vpn", "hq", "-c", &file]).args(flags.split_whitespace());
        command
    }

    /// Starts [`Self::client`] on `host`, and waits until it has its addresses and routes.
    #[track_caller]
    pub fn join(&self, host: &Host, user: &str, http: &str, flags: &str) -> Process {
        let client = host.within(|| Process::start(&mut self.client(user, http, flags)));
        client.await_log(", by HTTP/");
        client
    }

    /// Another laptop, whose number is from 1.
    pub fn client_host(&self, number: u8) -> Host {
        let client_host = self.gateway.add_neighbour(
            [&format!("wan{number}"), "eth0"],
            [&format!("198.19.{number}."), &format!("2001:db8:{number}::")],
        );
        client_host.ip(&format!("route add default via 198.19.{number}.1"));
        client_host
    }
}
