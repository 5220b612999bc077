//! Other people's clients, and the JavaScript package, through a forward, a proxy and a site.

use std::fs;

use peers::{installed, ssh, sshd};

use crate::support::*;

#[lab::test(Local, Transit)]
fn ssh_carries_a_file_there_and_back(topology: Topology) {
    let _server = sshd("127.0.0.1:2222");
    let testbed = Testbed::new(topology, TCP, "127.0.0.1:2222");
    fs::write("sent", random_bytes(1, 8 << 20)).unwrap();
    let mut ssh = ssh();
    ssh.args(["-p", &testbed.address.port().to_string(), "lab@127.0.0.1", "cat"]);
    run(ssh.stdin(fs::File::open("sent").unwrap()).stdout(fs::File::create("back").unwrap()))
        .success();
    assert!(fs::read("back").unwrap() == random_bytes(1, 8 << 20));
}

#[lab::test]
fn the_javascript_package_passes_its_tests() {
    let mut npm = tool("npm");
    npm.args(["test", "--prefix", concat!(env!("CARGO_MANIFEST_DIR"), "/../../sdk/js")])
        .env("FARSPAN_BIN", env!("CARGO_BIN_EXE_farspan"));
    run(npm.env("PG_BIN", peers::postgres_folder())).success();
}

#[lab::test]
fn git_pip_and_apt_work_with_http_proxy() {
    let _site = website(&Ca::new("site"));
    let proxy = Proxy::plain(&format!("{LOOPBACK}\n{USER}"));
    let shell = |script: &str| {
        let url = format!("http://ci:s3cret@{}", proxy.address);
        let mut shell = tool("sh");
        shell
            .env("PYTHONPATH", installed("usr/lib/python3/dist-packages/pip").parent().unwrap())
            .env("GIT_EXEC_PATH", installed("usr/lib/git-core"));
        let before = proxy.node.service("test")["ended"]["finished"].as_u64();
        run(shell.args(["-ec", script]).env("http_proxy", url)).success();
        wait_until("its flows", || {
            proxy.node.service("test")["ended"]["finished"].as_u64() > before
        });
    };
    shell(
        "git init -q a; cd a; echo hi >f; git add f; git -c user.name=a -c user.email=a@a.test commit -qm a\n\
           git update-server-info; cd ..; git clone -q http://localhost/a/.git b; cmp a/f b/f",
    );
    shell(
        "mkdir p-1.dist-info; printf 'Metadata-Version: 2.1\\nName: p\\nVersion: 1\\n' >p-1.dist-info/METADATA\n\
           echo 'Wheel-Version: 1.0' >p-1.dist-info/WHEEL; python3 -m zipfile -c p-1-py3-none-any.whl p-1.dist-info\n\
           python3 -m pip --isolated download --no-index -d got http://localhost/p-1-py3-none-any.whl; cmp got/*.whl *.whl",
    );
    shell(
        "echo 'Acquire::http::Proxy::localhost \"'$http_proxy'\"; APT::Sandbox::User root; Dir::Etc::Parts /nowhere;' >apt.conf\n\
           APT_CONFIG=apt.conf /usr/lib/apt/apt-helper download-file http://localhost/a/f $PWD/fetched; cmp a/f fetched",
    );
}

#[lab::test]
fn pysocks_carries_tcp_and_udp() {
    let proxy = Proxy::plain(&format!("{LOOPBACK}\n{USER}"));
    let load = LoadGenerator::start();
    let script = format!(
        "import socket, socks\n\
         socks.set_default_proxy(socks.SOCKS5, '127.0.0.1', {}, True, 'ci', 's3cret')\n\
         for kind in socket.SOCK_STREAM, socket.SOCK_DGRAM:\n\
         \x20   for host in '127.0.0.1', 'localhost':\n\
         \x20       it = socks.socksocket(type=kind); it.settimeout(30); it.connect((host, {})); it.send(b'echo'); print(it.recv(9))",
        proxy.address.port(),
        load.echo_origin().port()
    );
    let library = installed("usr/lib/python3/dist-packages/socks.py");
    assert_eq!(
        run(tool("python3").env("PYTHONPATH", library.parent().unwrap()).args(["-c", &script]))
            .success(),
        "b'echo'\n".repeat(4)
    );
}

#[lab::test]
fn curl_moves_five_gigabytes_each_way_through_a_site() {
    assert_streams(5_000_000_000);
}
