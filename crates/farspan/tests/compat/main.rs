//! This build beside a release, which `make compat` builds and names in `FARSPAN_RELEASE`.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "all of this is tests")]

mod rolling;
mod stored;
#[allow(dead_code, unused_imports, reason = "the end-to-end tests use the rest")]
#[path = "../e2e/support/mod.rs"]
mod support;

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
