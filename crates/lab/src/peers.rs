//! Other people's relays, each as one process with one thread.

use std::fs;

use crate::{Process, eventually, run, tool, tools_folder};

/// Runs HAProxy with `global` settings and the lines of one `listen` section, and waits for `port`.
pub fn haproxy(port: u16, global: &str, section: &str) -> Process {
    let file = format!("haproxy-{port}.cfg");
    let config = format!(
        "global\n nbthread 1\n maxconn 9100\n maxpipes 16\n {global}\n\
         listen relay\n mode tcp\n timeout connect 10s\n timeout client 1h\n timeout server 1h\n {section}\n"
    );
    fs::write(&file, config).unwrap();
    listening(Process::start(tool("haproxy").args(["-db", "-f", &file])), port)
}

/// Runs nginx with the lines of one `server` in `stream`, and waits for `port`.
pub fn nginx(port: u16, server: &str) -> Process {
    nginx_with(port, &format!("stream {{ server {{ {server} }} }}"))
}

/// The same in `http`.
pub fn nginx_http(port: u16, server: &str) -> Process {
    let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path .;"))
        .concat();
    nginx_with(
        port,
        &format!("user root root; http {{ access_log off; {paths} server {{ {server} }} }}"),
    )
}

fn nginx_with(port: u16, section: &str) -> Process {
    let module = "usr/lib/nginx/modules/ngx_stream_module.so";
    let module = Some(tools_folder().join(module))
        .filter(|path| path.exists())
        .unwrap_or(format!("/{module}").into());
    let file = format!("nginx-{port}.conf");
    let config = format!(
        "load_module {}; daemon off; master_process off; pid nginx-{port}.pid; error_log stderr;\n\
         events {{ worker_connections 19000; multi_accept on; }}\n\
         {section}\n",
        module.display()
    );
    fs::write(&file, config).unwrap();
    listening(Process::start(tool("nginx").args(["-e", "stderr", "-p", ".", "-c", &file])), port)
}

/// Waits until something on this host listens on `port`, without connecting to it.
pub fn listening(process: Process, port: u16) -> Process {
    eventually(&format!("a listener on port {port}"), || {
        let listeners = run(tool("ss").args(["-Hlntu", &format!("sport = {port}")])).success();
        (!listeners.is_empty()).then_some(())
    });
    process
}
