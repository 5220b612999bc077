//! Socket buffers as small as most kernels have them. A namespace cannot lower
//! `net.core.rmem_max`, so a preloaded `setsockopt` applies the limit instead.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, fs};

use crate::{Host, run, tool};

/// The usual `net.core.rmem_max` and `wmem_max`.
pub const CAP: usize = 208 << 10;

/// Compiles the library, once in each sandbox.
pub(crate) fn library() -> PathBuf {
    static LIBRARY: OnceLock<PathBuf> = OnceLock::new();
    let compile = || {
        let source = env::temp_dir().join("socket_buffers.c");
        let library = source.with_extension("so");
        fs::write(&source, include_str!("socket_buffers.c")).unwrap();
        let flags = ["-shared", "-fPIC", "-Wall", "-Werror", &format!("-DCAP={CAP}"), "-o"];
        run(tool("cc").args(flags).args([&library, &source])).success();
        library
    };
    LIBRARY.get_or_init(compile).clone()
}

/// Checks that no UDP socket of a node on `host` has got past the cap, as it would by a system call
/// that avoids the C library.
#[track_caller]
pub fn assert_capped(host: &Host) {
    let sockets = host.run("ss -HOuanmp").success();
    let lines = sockets.lines().filter(|line| line.contains("farspan"));
    let sizes: Vec<usize> = lines
        .flat_map(|line| line.split(','))
        .filter_map(|field| field.strip_prefix("rb").or(field.strip_prefix("tb"))?.parse().ok())
        .collect();
    // The kernel doubles what it is asked for, to allow for its own overhead (socket(7)).
    assert!(!sizes.is_empty() && sizes.iter().all(|&size| size <= 2 * CAP), "{sockets}");
}
