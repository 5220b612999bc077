//! Runs this program again in new user, network, mount and process namespaces. It is root there,
//! with nothing but loopback, and when it exits the kernel ends all that it started.

use std::process::Command;
use std::{env, fs, thread};

use crate::{run, tool};

const MARK: &str = "FARSPAN_LAB_SANDBOX";

/// Runs the calling test, which is `body`, in a sandbox of its own.
pub fn test(body: impl FnOnce()) {
    if settle_in() {
        return body();
    }
    let name = thread::current().name().expect("the harness names a test's thread").to_owned();
    let scratch = tempfile::tempdir().unwrap();
    let outcome = run(again(scratch.path()).args(["--exact", &name, "--nocapture"]));
    assert!(outcome.stdout.contains(" 1 passed;"), "{outcome}");
}

/// Returns only inside a sandbox. Outside, it runs the program in one, and exits as that did.
pub fn enter() {
    if !settle_in() {
        let scratch = tempfile::tempdir().unwrap();
        let status = again(scratch.path()).args(env::args_os().skip(1)).status().unwrap();
        drop(scratch);
        std::process::exit(status.code().unwrap_or(1));
    }
}

/// Makes the file at `path` read as `text`, within the sandbox.
pub fn overlay(path: &str, text: &str) {
    assert!(env::var_os(MARK).is_some(), "only a sandbox has mounts of its own");
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path().keep().unwrap();
    fs::write(&file, text).unwrap();
    rustix::mount::mount_bind(&file, path).unwrap();
}

fn again(scratch: &std::path::Path) -> Command {
    let mut command = tool("unshare");
    command
        .args(["--map-root-user", "--net", "--mount-proc", "--pid", "--fork", "--kill-child"])
        .arg(env::current_exe().unwrap())
        .env(MARK, "1");
    // No file or proxy of whoever runs the lab may take part in it.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy().to_lowercase();
        if text.ends_with("_proxy") || text.starts_with("xdg_") || text == "farspan_config" {
            command.env_remove(name);
        }
    }
    command.env("TMPDIR", scratch).env("HOME", scratch).current_dir(scratch);
    command
}

/// Returns whether this is a sandbox.
fn settle_in() -> bool {
    let inside = env::var_os(MARK).is_some();
    if inside {
        farspan_sys::host::raise_descriptor_limit().unwrap();
        crate::Host::current().ip("link set lo up");
    }
    inside
}
