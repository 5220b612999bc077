//! What a process can and cannot do in the sandbox, tried only on its own files and its own child.

#![allow(clippy::unwrap_used, reason = "this is a test")]

use std::fs;
use std::io::ErrorKind::PermissionDenied;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Command, Stdio};

use farspan_sandbox::Sandbox;
use nix::errno::Errno::{ENOSYS, EPERM};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::{ptrace, signal};

type Test = fn(&Path);

const TESTS: [(&str, Test); 2] = [
    ("a_sandboxed_process_keeps_only_what_it_was_given", keeps_only_what_it_was_given),
    ("a_guarded_file_cannot_be_read_changed_or_replaced", cannot_touch_a_guarded_file),
];

/// Each test runs in a process of its own.
fn main() {
    let chosen = std::env::var("SANDBOX_TEST").ok();
    for (name, test) in TESTS {
        if chosen.as_deref() == Some(name) {
            test(&std::env::current_dir().unwrap());
        } else if chosen.is_none() {
            let folder = tempfile::tempdir().unwrap();
            let mut again = Command::new(std::env::current_exe().unwrap());
            assert!(
                again.env("SANDBOX_TEST", name).current_dir(&folder).status().unwrap().success()
            );
            println!("test {name} ... ok");
        }
    }
}

fn cannot_touch_a_guarded_file(folder: &Path) {
    let at = |name| folder.join(name);
    fs::create_dir_all(at("state/own")).unwrap();
    ["state/key", "beside"].into_iter().for_each(|name| fs::write(at(name), "text").unwrap());
    symlink("state", at("alias")).unwrap();
    // With no `readable`, every folder above the protected one would be granted.
    let sandbox = Sandbox {
        writable: vec![at("state/own")],
        protected_dir: Some(at("state")),
        ..Sandbox::default()
    };
    assert!(sandbox.enter().unwrap().landlock);

    assert_eq!(fs::read(at("beside")).unwrap(), b"text");
    fs::write(at("state/own/forged"), "other").unwrap();
    symlink("../key", at("state/own/link")).unwrap();
    UnixListener::bind("state/socket").unwrap();
    for outcome in [
        fs::read(at("state/key")).map(drop),
        fs::read(at("alias/key")).map(drop),
        fs::read(at("state/own/link")).map(drop),
        fs::write(at("state/key"), ""),
        fs::write(at("state/own/link"), ""),
        fs::write(at("state/new"), ""),
        fs::remove_file(at("state/key")),
        fs::rename(at("state/own/forged"), at("state/key")),
        fs::rename(at("state/key"), at("state/own/key")),
        fs::rename(at("state"), at("moved")),
        symlink("own/forged", at("state/new")),
    ] {
        assert_eq!(outcome.unwrap_err().kind(), PermissionDenied);
    }
    assert!(fs::hard_link(at("state/key"), at("state/own/key")).is_err());
}

fn keeps_only_what_it_was_given(folder: &Path) {
    let at = |name| folder.join(name);
    ["state", "state/inner"].into_iter().for_each(|name| fs::create_dir(at(name)).unwrap());
    ["named", "other"].into_iter().for_each(|name| fs::write(at(name), "text").unwrap());
    let mut outsider = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let pid = nix::unistd::Pid::from_raw(outsider.id() as i32);

    let sandbox = Sandbox {
        readable: Some(vec![at("named")]),
        writable: vec![at("state")],
        ..Sandbox::default()
    };
    let report = sandbox.enter().unwrap();
    assert!(report.landlock && report.seccomp, "{report:?}");
    assert!(report.capabilities.iter().all(|name| name == "CAP_DAC_OVERRIDE"), "{report:?}");

    // A thread that starts later is inside too.
    let attempts = || {
        assert_eq!(fs::read(at("named")).unwrap(), b"text");
        fs::write(at("state/new"), "text").unwrap();
        fs::rename(at("state/new"), at("state/inner/new")).unwrap();
        for outcome in [
            fs::read(at("other")).map(drop),
            fs::write(at("named"), ""),
            fs::write(at("new"), ""),
            fs::remove_file(at("other")),
        ] {
            assert_eq!(outcome.unwrap_err().kind(), PermissionDenied);
        }
        assert!(fs::hard_link(at("other"), at("state/link")).is_err());
        assert!(
            fs::set_permissions(at("other"), std::os::unix::fs::PermissionsExt::from_mode(0o777))
                .is_err()
        );
        assert!(Command::new("true").status().is_err());
        let file = fs::File::open(at("named")).unwrap();
        for outcome in [
            unshare(CloneFlags::CLONE_NEWUSER),
            setns(&file, CloneFlags::empty()),
            ptrace::seize(pid, ptrace::Options::empty()),
            nix::kmod::init_module(&[], c""),
            nix::kmod::finit_module(&file, c"", nix::kmod::ModuleInitFlags::empty()),
            nix::mount::umount(&at("other")),
            nix::unistd::execv(c"", &[c""]).map(drop),
        ] {
            assert_eq!(outcome, Err(ENOSYS));
        }
        assert!(matches!(signal::kill(pid, None), Err(ENOSYS | EPERM)));
    };
    std::thread::scope(|scope| _ = scope.spawn(attempts));
    drop(outsider.stdin.take());
    assert!(outsider.wait().unwrap().success());
}
