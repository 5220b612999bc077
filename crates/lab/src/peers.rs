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

/// Runs nginx with the lines of one `server` in `http`, and waits for `port`.
pub fn nginx_http(port: u16, server: &str) -> Process {
    nginx_site(port, "", server)
}

/// As [`nginx_http`], with more lines for the `http` block itself.
pub fn nginx_site(port: u16, http: &str, server: &str) -> Process {
    let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path .;"))
        .concat();
    nginx_with(
        port,
        &format!("user root root; http {{ access_log off; {paths} {http} server {{ {server} }} }}"),
    )
}

fn nginx_with(port: u16, section: &str) -> Process {
    let module = installed("usr/lib/nginx/modules/ngx_stream_module.so");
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
    // As an ordinary user sshd needs no second account. It must be run by its full path.
    let start = "exec \"$(command -v sshd)\" -D -e -f sshd_config";
    let sshd = Process::start(as_user("sh").args(["-c", start]));
    sshd.await_log("Server listening");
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

/// Runs Squid as a proxy for anyone to anywhere, with no cache and no log of requests.
pub fn squid(port: u16, more: &str) -> Process {
    let share = installed("usr/share/squid").display().to_string();
    let config = format!(
        "http_port 127.0.0.1:{port}\nhttp_access allow all\ncache deny all\naccess_log none\ncache_log /dev/stderr\n\
         pid_filename none\nnetdb_filename none\npinger_enable off\nvisible_hostname lab\ndns_nameservers 127.0.0.1\n\
         half_closed_clients on\nclient_db off\nmax_filedescriptors 16000\nmime_table /dev/null\nicon_directory {share}/icons\n\
         error_directory {share}/errors/templates\nerr_page_stylesheet /dev/null\nunlinkd_program /bin/true\n\
         logfile_daemon /bin/true\n{more}\n"
    );
    fs::write("squid.conf", config).unwrap();
    // Squid's shared memory has a fixed name, so each sandbox needs a /dev/shm of its own.
    let _ =
        rustix::mount::mount("none", "/dev/shm", "tmpfs", rustix::mount::MountFlags::empty(), None);
    listening(Process::start(as_user("squid").args(["-N", "-f", "squid.conf"])), port)
}

/// Runs nghttpx as an HTTP/2 front for the proxy on `backend`.
pub fn nghttpx(port: u16, backend: u16, issued: &crate::Issued, more: &[&str]) -> Process {
    let mut command = tool("nghttpx");
    command.args([
        "--conf=/dev/null",
        "--http2-proxy",
        "--single-process",
        "--single-thread",
        "--no-ocsp",
    ]);
    command.args([format!("-f127.0.0.1,{port}"), format!("-b127.0.0.1,{backend}")]).args(more);
    listening(Process::start(command.args([&issued.key, &issued.cert])), port)
}

/// Runs Dante as a SOCKS5 proxy for anyone to anywhere.
pub fn dante(port: u16) -> Process {
    let config = format!(
        "logoutput: stderr\ninternal: 127.0.0.1 port = {port}\nexternal: 127.0.0.1\nclientmethod: none\nsocksmethod: none\n\
         client pass {{ from: 0/0 to: 0/0 }}\nsocks pass {{ from: 0/0 to: 0/0 }}\n"
    );
    fs::write("danted.conf", config).unwrap();
    listening(
        Process::start(as_user("danted").args(["-f", "danted.conf", "-p", "danted.pid"])),
        port,
    )
}

/// Runs the `client` or the `server` of kcptun without FEC or compression, and waits for `port`.
/// `window` is in bytes.
pub fn kcptun(side: &str, port: u16, window: usize, arguments: &str) -> Process {
    const PACKET: usize = 1200;
    // A KCP header has 16 bits for the window.
    let packets = (window / PACKET).clamp(128, u16::MAX.into());
    let buffer = window.max(4 << 20);
    let line = format!(
        "--crypt aes-128 --mode fast --nocomp --datashard 0 --parityshard 0 --quiet --mtu {PACKET} \
         --sndwnd {packets} --rcvwnd {packets} --smuxbuf {buffer} {arguments}"
    );
    listening(Process::start(tool(&format!("kcptun-{side}")).args(line.split(' '))), port)
}

/// The HTTP/3 peer in `crates/lab/masque`, with these arguments.
pub fn masque(arguments: &str) -> std::process::Command {
    let mut command = tool("masque");
    command.args(arguments.split(' ')).env("QUIC_GO_DISABLE_RECEIVE_BUFFER_WARNING", "true");
    command
}

/// Runs the web application of that peer on loopback; see `app.go`.
pub fn app(port: u16, issued: Option<&crate::Issued>) -> Process {
    let tls = issued
        .map(|issued| format!(" -cert {} -key {}", issued.cert.display(), issued.key.display()))
        .unwrap_or_default();
    listening(Process::start(&mut masque(&format!("app -listen 127.0.0.1:{port}{tls}"))), port)
}

/// Python, with the modules `duckdb`, `chdb` and `grpc`.
pub fn python() -> std::process::Command {
    let mut python = tool("python3");
    python.env("PYTHONPATH", tools_folder().with_file_name("python"));
    python
}

/// Python with the oldest DuckDB that must be able to read the flow store.
pub fn python_with_old_duckdb() -> std::process::Command {
    let mut python = python();
    python.env("PYTHONPATH", tools_folder().with_file_name("python-old"));
    python
}

/// Runs ClickHouse's engine behind HTTP; see `crates/lab/clickhouse.py`.
pub fn clickhouse(port: u16) -> Process {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/clickhouse.py");
    listening(Process::start(python().args([script, &port.to_string()])), port)
}

/// Where a package's `path` is, whether `scripts/tools` has fetched it or the machine has it.
pub fn installed(path: &str) -> std::path::PathBuf {
    Some(tools_folder().join(path))
        .filter(|path| path.exists())
        .unwrap_or(format!("/{path}").into())
}

/// Runs `program` as an ordinary user. As root, it would switch to an account that the sandbox
/// lacks.
pub(crate) fn as_user(program: &str) -> std::process::Command {
    let mut command = tool("unshare");
    command.args(["--map-user=1000", "--map-group=1000", program]);
    command
}

/// Where the programs of the newest PostgreSQL are.
pub fn postgres_folder() -> std::path::PathBuf {
    let versions = [tools_folder(), "/".into()]
        .into_iter()
        .flat_map(|root| fs::read_dir(root.join("usr/lib/postgresql")).into_iter().flatten());
    versions
        .map(|version| version.unwrap().path().join("bin"))
        .filter(|folder| folder.join("postgres").exists())
        .max()
        .unwrap()
}

/// Headless Chromium, which keeps its profile in the current folder and accepts any certificate.
pub fn chromium() -> std::process::Command {
    let mut chromium = tool(installed("usr/lib/chromium/chromium").to_str().unwrap());
    chromium.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--no-first-run",
        "--user-data-dir=profile",
    ]);
    chromium.args(["--ignore-certificate-errors", "--disable-background-networking"]);
    chromium.args(["--disable-component-update", "--disable-dev-shm-usage"]);
    chromium
}
