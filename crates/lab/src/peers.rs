//! Other people's programs. Each relay is one process with one thread.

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

/// Runs an SSH server for the user `lab`, whom [`ssh`] can log in as.
pub fn sshd(listen: &str) -> Process {
    let folder = std::env::current_dir().unwrap().display().to_string();
    crate::sandbox::overlay(
        "/etc/passwd",
        &format!("root:x:0:0::{folder}:/bin/sh\nlab:x:1000:1000::{folder}:/bin/sh\n"),
    );
    run(tool("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", "key"])).success();
    let config = format!(
        "ListenAddress {listen}\nHostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\n\
         StrictModes no\nPidFile none\n"
    );
    fs::write("sshd_config", config).unwrap();
    // As an ordinary user it needs no second account. It insists on being run by its full path.
    let start = "exec \"$(command -v sshd)\" -D -e -f sshd_config";
    let sshd = Process::start(tool("unshare").args([
        "--map-user=1000",
        "--map-group=1000",
        "sh",
        "-c",
        start,
    ]));
    sshd.says("Server listening");
    sshd
}

pub fn ssh() -> std::process::Command {
    let mut ssh = tool("ssh");
    ssh.args([
        "-F",
        "none",
        "-i",
        "key",
        "-oStrictHostKeyChecking=no",
        "-oUserKnownHostsFile=/dev/null",
        "-oBatchMode=yes",
    ]);
    ssh
}
