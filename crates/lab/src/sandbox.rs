//! Runs this program again in new network, mount and process namespaces. It is root there,
//! with nothing but loopback, and when it exits the kernel ends all that it started.

use std::io::Write;
use std::process::Command;
use std::{env, fs, thread};

use rustix::mount::MountFlags;

use crate::{run, tool};

const MARK: &str = "FARSPAN_LAB_SANDBOX";

/// Whose root the sandbox has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Root {
    /// The root of a user namespace, which anyone can have.
    Own,
    /// The machine's root, which loading BPF needs.
    Real,
}

impl Root {
    pub fn is_available(self) -> bool {
        self == Self::Own || rustix::process::geteuid().is_root()
    }
}

/// Runs the calling test, which is `body`, in a sandbox of its own. [`crate::test`] calls this.
/// Without that root the test is left out, except in CI, where it fails.
pub fn test(root: Root, body: impl FnOnce()) {
    if init() {
        keep_scratch_in_memory();
        return body();
    }
    let name = thread::current().name().expect("the harness names a test's thread").to_owned();
    if !root.is_available() {
        assert!(env::var_os("CI").is_none(), "{name} needs root");
        // Past the harness, which hides what a passing test prints.
        let _ = writeln!(std::io::stderr(), "{name} is left out, since it needs root");
        return;
    }
    let scratch = tempfile::tempdir().unwrap();
    let output = run(reexec(root, scratch.path()).args(["--exact", &name, "--nocapture"]));
    assert!(output.stdout.contains(" 1 passed;"), "{output}");
    // The harness shows it only with `--nocapture`.
    eprint!("{}", output.stderr);
}

/// Runs this program in a sandbox with `argument`, and returns whether it has succeeded.
pub fn enter(root: Root, argument: &str) -> bool {
    let scratch = tempfile::tempdir().unwrap();
    reexec(root, scratch.path()).arg(argument).status().unwrap().success()
}

/// Makes the file at `path` read as `text`, within the sandbox.
pub fn overlay(path: &str, text: &str) {
    assert!(env::var_os(MARK).is_some(), "only a sandbox has mounts of its own");
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path().keep().unwrap();
    fs::write(&file, text).unwrap();
    rustix::mount::mount_bind(&file, path).unwrap();
}

/// Mounts a tmpfs on the working folder, so that no test waits for another's `fsync`.
fn keep_scratch_in_memory() {
    let scratch = env::temp_dir();
    rustix::mount::mount("none", &scratch, "tmpfs", MountFlags::empty(), c"mode=0700").unwrap();
    env::set_current_dir(scratch).unwrap();
}

fn reexec(root: Root, scratch: &std::path::Path) -> Command {
    let mut command = tool("env");
    // A shell ignores these signals in a background job, and its children would inherit that.
    command
        .args(["--default-signal=INT,QUIT", "unshare"])
        .args((root == Root::Own).then_some("--map-root-user"))
        .args(["--net", "--mount-proc", "--pid", "--fork", "--kill-child"])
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
pub fn init() -> bool {
    let inside = env::var_os(MARK).is_some();
    if inside {
        farspan_sys::host::raise_descriptor_limit().unwrap();
        crate::Host::current().ip("link set lo up");
    }
    inside
}
