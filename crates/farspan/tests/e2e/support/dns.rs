//! A real DNS server in the sandbox.

use super::*;

/// The sandbox's resolver. Each record is `NAME,ADDRESS[,ADDRESS][,TTL]`.
pub fn dnsmasq(records: &[&str]) -> Process {
    sandbox::overlay("/etc/resolv.conf", "nameserver 127.0.0.1\n");
    dns_server("127.0.0.1", records, &[])
}

/// Runs dnsmasq on `ip`. It is authoritative for `.test`, and refuses other names.
pub fn dns_server(ip: &str, records: &[&str], flags: &[&str]) -> Process {
    let mut command = tool("dnsmasq");
    command.args(["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"]);
    command.args(["--local=/test/", &format!("--listen-address={ip}"), "--bind-interfaces"]);
    command.args(flags);
    let server = Process::start(
        command.args(records.iter().map(|record| format!("--host-record={record}"))),
    );
    server.await_log("started");
    server
}
