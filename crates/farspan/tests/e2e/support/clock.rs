//! A node whose clock libfaketime sets.

use std::os::unix::fs::DirBuilderExt;
use std::process::Command;
use std::{env, fs};

use super::*;

/// The file is in the state folder, which the worker may read.
pub fn set_clock(node: &Node, offset: &str) {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(node.path("state/shield")).unwrap();
    fs::write(node.path("state/shield/clock.new"), offset).unwrap();
    fs::rename(node.path("state/shield/clock.new"), node.path("state/shield/clock")).unwrap();
}

pub fn run_with_fake_clock(node: &Node) -> Command {
    let library = format!("usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", env::consts::ARCH);
    let mut command = farspan();
    command
        .arg("run")
        .env("LD_PRELOAD", peers::installed(&library))
        .env("FAKETIME_TIMESTAMP_FILE", node.path("state/shield/clock"))
        .envs(
            ["FAKETIME_NO_CACHE", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT"]
                .map(|name| (name, "1")),
        );
    command
}
