//! The relays that the one-node rows compare. Each has one thread, on the first core.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use farspan_lab::{Process, eventually, farspan, on_core, tool, tools_folder};

pub const ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 8000));

/// With no tuning, and logging every flow, as it does by default.
pub fn ours(protocol: &[&str], origin: SocketAddr) -> Process {
    let [listen, to] = [ADDRESS, origin].map(|address| address.to_string());
    start(farspan().args(["forward", &listen, &to, "--threads", "1"]).args(protocol))
}

pub fn haproxy(global: &str, proxy: &str, origin: SocketAddr) -> Process {
    let config = format!(
        "global\n nbthread 1\n maxconn 9100\n maxpipes 16\n {global}\n\
         listen relay\n mode tcp\n bind {ADDRESS}\n timeout connect 10s\n timeout client 1h\n \
         timeout server 1h\n {proxy}\n server origin {origin}\n"
    );
    fs::write("haproxy.cfg", config).unwrap();
    start(tool("haproxy").args(["-db", "-f", "haproxy.cfg"]))
}

pub fn nginx(listen: &str, server: &str, origin: SocketAddr) -> Process {
    let module = "usr/lib/nginx/modules/ngx_stream_module.so";
    let module = Some(tools_folder().join(module))
        .filter(|path| path.exists())
        .unwrap_or(format!("/{module}").into());
    let config = format!(
        "load_module {}; daemon off; master_process off; pid nginx.pid; error_log stderr;\n\
         events {{ worker_connections 19000; multi_accept on; }}\n\
         stream {{ server {{ listen {ADDRESS} {listen}; proxy_pass {origin}; {server} }} }}\n",
        module.display()
    );
    fs::write("nginx.conf", config).unwrap();
    start(tool("nginx").args(["-e", "stderr", "-p", ".", "-c", "nginx.conf"]))
}

/// Waits until something on this host listens on `port`, without connecting to it.
pub fn await_port(port: u16) {
    eventually(&format!("a listener on port {port}"), || {
        let filter = format!("sport = {port}");
        let listeners = farspan_lab::run(tool("ss").args(["-Hlntu", &filter])).success();
        (!listeners.is_empty()).then_some(())
    });
}

fn start(command: &mut std::process::Command) -> Process {
    let relay = on_core(0, || Process::start(command));
    await_port(ADDRESS.port());
    relay
}
