//! This build beside a release, which `make compat` builds and names in `FARSPAN_RELEASE`.

#![allow(clippy::unwrap_used, clippy::panic, reason = "all of this is tests")]

#[allow(dead_code, reason = "it is shared with the end-to-end tests")]
#[path = "../e2e/crowd.rs"]
mod crowd;
#[path = "../e2e/released.rs"]
mod released;
mod rolling;
mod stored;
#[allow(dead_code, reason = "it is shared with the end-to-end tests")]
#[path = "../e2e/traffic.rs"]
mod traffic;

use std::path::PathBuf;

use farspan_lab::Node;

/// A path in the release's folder, which has its binary and its `source`.
fn release(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("FARSPAN_RELEASE").expect("run this by `make compat`"))
        .join(path)
}

fn released_node(name: &str, config: &str) -> Node {
    let node = Node::new(name, config);
    node.install(&release("farspan"));
    node
}
