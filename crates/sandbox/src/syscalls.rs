//! The seccomp filter, which allows only the system calls that a node makes. The process then
//! cannot run a program, enter or create a namespace, trace a process, mount, or load a module.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::Privileges;

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Descriptors.
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_preadv2,
    SYS_pwritev, SYS_lseek, SYS_close, SYS_dup, SYS_dup3, SYS_fcntl, SYS_pipe2, SYS_splice,
    // Looking at files.
    SYS_openat, SYS_openat2, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fstatfs, SYS_statfs,
    SYS_getdents64, SYS_readlinkat, SYS_faccessat, SYS_faccessat2, SYS_getcwd,
    // Changing them.
    SYS_mkdirat, SYS_unlinkat, SYS_renameat2, SYS_linkat, SYS_symlinkat, SYS_umask,
    SYS_ftruncate, SYS_fsync, SYS_fdatasync, SYS_flock,
    // Sockets.
    SYS_socketpair, SYS_bind, SYS_listen, SYS_accept4, SYS_connect, SYS_shutdown, SYS_getsockname,
    SYS_getpeername, SYS_getsockopt, SYS_setsockopt, SYS_sendto, SYS_recvfrom, SYS_sendmsg,
    SYS_recvmsg, SYS_sendmmsg, SYS_recvmmsg,
    // Waiting.
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd2, SYS_ppoll,
    SYS_futex, SYS_nanosleep, SYS_clock_nanosleep, SYS_clock_gettime, SYS_clock_getres,
    SYS_gettimeofday, SYS_restart_syscall,
    // Memory.
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise,
    // Threads and signals.
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_exit,
    SYS_exit_group, SYS_set_robust_list, SYS_rseq, SYS_prctl, SYS_sched_yield,
    SYS_sched_getaffinity, SYS_getcpu,
    // Reaping a child that was started before the sandbox.
    SYS_wait4,
    // Information about the process and the machine.
    SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getgroups,
    SYS_capget, SYS_getrandom, SYS_getrusage, SYS_uname, SYS_sysinfo,
];

/// The calls for the same purposes that only this architecture has.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const ARCH_ALLOWED: &[c_long] = &[
    SYS_open, SYS_stat, SYS_lstat, SYS_access, SYS_readlink, SYS_mkdir, SYS_rmdir, SYS_unlink,
    SYS_rename, SYS_renameat, SYS_symlink, SYS_poll, SYS_epoll_wait, SYS_sendfile,
];
/// The numbers of `renameat` and `sendfile` in the generic table, which `libc` does not name
/// everywhere.
#[cfg(not(target_arch = "x86_64"))]
const ARCH_ALLOWED: &[c_long] = &[38, 71];

pub(crate) fn restrict(privileges: Privileges) -> Result<(), seccompiler::Error> {
    let argument = |index, comparison, value: u64| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value)
    };
    let one_of = |values: &[c_int]| -> Result<Vec<_>, _> {
        values.iter().map(|&value| SeccompRule::new(vec![argument(0, Eq, value as u64)?])).collect()
    };
    let namespaces = CLONE_NEWCGROUP
        | CLONE_NEWIPC
        | CLONE_NEWNET
        | CLONE_NEWNS
        | CLONE_NEWPID
        | CLONE_NEWUSER
        | CLONE_NEWUTS;
    let is_thread = argument(0, MaskedEq((namespaces | CLONE_THREAD) as u64), CLONE_THREAD as u64)?;
    // These two requests could inject input into the terminal that started the process.
    let is_harmless = vec![argument(1, Ne, TIOCSTI as _)?, argument(1, Ne, TIOCLINUX as _)?];
    let unconditional =
        ALLOWED.iter().chain(ARCH_ALLOWED).chain(privileges.xdp.then_some(&SYS_bpf));
    let mut rules: BTreeMap<_, _> = unconditional.map(|&call| (call as _, Vec::new())).collect();
    rules.extend([
        (SYS_clone as _, vec![SeccompRule::new(vec![is_thread])?]),
        (SYS_ioctl as _, vec![SeccompRule::new(is_harmless)?]),
        (SYS_tgkill as _, one_of(&[std::process::id().cast_signed()])?),
        (SYS_prlimit64 as _, one_of(&[0])?),
        (SYS_socket as _, one_of(&[AF_INET, AF_INET6, AF_NETLINK, AF_UNIX])?),
    ]);
    // A refused call fails as if the kernel lacked it, so that libraries fall back. In particular
    // they fall back from `clone3`, whose flags no filter can see, to `clone`.
    let refusal = SeccompAction::Errno(ENOSYS as u32);
    let arch = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, refusal, SeccompAction::Allow, arch)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}
