//! What a process can and cannot do once it is inside. It tries only on files and a child of its own.

#![allow(clippy::unwrap_used, reason = "this is a test")]

use std::fs;
use std::io::ErrorKind::PermissionDenied;
use std::process::{Command, Stdio};

use farspan_sandbox::Sandbox;
use nix::errno::Errno::{ENOSYS, EPERM};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::{ptrace, signal};

fn main() {
    let Some(folder) = std::env::var_os("SANDBOX_FOLDER").map(std::path::PathBuf::from) else {
        let folder = tempfile::tempdir().unwrap();
        assert!(
            Command::new(std::env::current_exe().unwrap())
                .env("SANDBOX_FOLDER", folder.path())
                .status()
                .unwrap()
                .success()
        );
        return println!("test a_sandboxed_process_keeps_only_what_it_was_given ... ok");
    };
    let at = |name| folder.join(name);
    ["state", "state/inner"].into_iter().for_each(|name| fs::create_dir(at(name)).unwrap());
    ["named", "other"].into_iter().for_each(|name| fs::write(at(name), "text").unwrap());
    let mut outsider = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let pid = nix::unistd::Pid::from_raw(outsider.id() as i32);

    let sandbox = Sandbox {
        readable: Some(vec![at("named")]),
        writable: Some(at("state")),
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
    // It may not even wait for it.
    assert!(outsider.wait().is_err());
}
