//! Services that leave flow records, and ways to read those back.

use std::fs;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::*;

pub const WEB: &str = "127.0.0.1:8080";
pub const PROXY: &str = "127.0.0.1:3128";

/// A forward called `web` to an echo, and a proxy that may reach that too.
pub fn services(load: &LoadGenerator, user: &str) -> String {
    format!(
        "[[forward]]\nname = 'web'\nlisten = '{WEB}'\nto = '{}'\n\
         [[proxy]]\nname = 'out'\nlisten = '{PROXY}'\nallow_targets = '127.0.0.1'\n\
         users = [{{ name = {}, secret = 'a-long-enough-secret' }}]\n",
        load.echo_origin(),
        json!(user)
    )
}

/// Echoes `size` bytes on each of `count` flows.
pub fn echo_flows(from: &str, to: SocketAddr, count: usize, size: usize) {
    for _ in 0..count {
        let flow: TcpStream = connect_from(&format!("{from}:0"), to).unwrap();
        assert_delivers(&flow, &flow, &vec![7; size]);
        half_close(&flow, &flow);
    }
}

/// Makes one flow through the proxy of [`services`], as its user.
pub fn connect_as_user() {
    let request = "CONNECT 127.0.0.1:1 HTTP/1.1\r\nHost: a\r\nProxy-Authorization: Bearer a-long-enough-secret\r\n\r\n";
    let mut client = connect(address(PROXY));
    client.write_all(request.as_bytes()).unwrap();
    assert!(read_head(&client).starts_with("HTTP/1.1 502"));
}

pub fn rows(node: &Node, flags: &str) -> Vec<Value> {
    node.cli(&format!("query --json {flags}")).json()["rows"].as_array().unwrap().clone()
}

pub fn count(node: &Node) -> f64 {
    rows(node, "--count")[0]["count"]["estimate"].as_f64().unwrap()
}

pub fn await_count(node: &Node, expected: usize) {
    wait_until(&format!("{expected} records"), || count(node) == expected as f64);
}

/// Waits until a node that has just started has sealed and evicted what it found.
pub fn await_compaction(node: &Node) {
    wait_until("a tidy store that is not empty", || {
        node.status()["records"]["stored_bytes"].as_u64() > Some(0)
    });
}

/// Mounts a small disk at `folder` in the state folder, and fills it. Returns the file that fills
/// it.
pub fn fill_disk(node: &Node, folder: &str) -> PathBuf {
    let disk = node.path("state").join(folder);
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&disk).unwrap();
    run(tool("mount").args(["-t", "tmpfs", "-o", "size=1m", "none"]).arg(&disk)).success();
    let filler = disk.join("filler");
    fs::write(&filler, vec![0; 2 << 20]).unwrap_err();
    filler
}
