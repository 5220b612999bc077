//! What stands between an intruder who has become root and the kernel itself. Each is a trade that
//! the owner may have made knowingly, so each is a note.

use crate::Level::Note;
use crate::{Finding, HostFiles};

pub(crate) fn check(host: &HostFiles) -> [Finding; 5] {
    let lockdown = host
        .read("sys/kernel/security/lockdown")
        .and_then(|modes| Some(modes.split_once('[')?.1.split_once(']')?.0.to_owned()));
    let is_locked = lockdown.as_ref().is_some_and(|mode| mode != "none");
    let finding = |check, (is_well, evidence): (bool, &str), effect, fix| {
        Finding::ok(check, evidence).at(Note.when(!is_well), effect, fix)
    };
    let modules = match host.sysctl_int("kernel.modules_disabled") {
        None => (true, "this kernel takes no modules"),
        Some(1..) => (true, "no more modules can be loaded"),
        _ if is_locked
            || host.read("sys/module/module/parameters/sig_enforce").as_deref() == Some("Y") =>
        {
            (true, "modules must be signed")
        }
        _ => (false, "unsigned modules can be loaded"),
    };
    let kexec = match host.sysctl_int("kernel.kexec_load_disabled") {
        None => (true, "this kernel has no kexec"),
        Some(1..) => (true, "it is disabled"),
        _ if is_locked => (true, "lockdown allows only signed kernels"),
        _ => (false, "kernel.kexec_load_disabled = 0"),
    };
    let mode = lockdown
        .map_or("/sys/kernel/security/lockdown is absent or hidden".into(), |mode| {
            format!("its mode is {mode}")
        });
    let [pointers, log] = ["kernel.kptr_restrict", "kernel.dmesg_restrict"]
        .map(|name| host.sysctl_int(name).unwrap_or(0));
    [
        finding(
            "module_signing",
            modules,
            "Root can put any code into the kernel, where it outlasts and hides from every program.",
            "module.sig_enforce=1 on the kernel's command line",
        ),
        finding(
            "kexec",
            kexec,
            "Root can boot another kernel, past Secure Boot and module signing.",
            "kernel.kexec_load_disabled = 1, once any crash kernel is loaded",
        ),
        finding(
            "lockdown",
            (is_locked, &mode),
            "Root may be able to write to the kernel's memory.",
            "lockdown=integrity on the kernel's command line; `confidentiality` also restricts BPF",
        ),
        finding(
            "kaslr",
            kaslr(host),
            "An exploit knows where the kernel's code is.",
            "Use a kernel with CONFIG_RANDOMIZE_BASE, and no `nokaslr` on its command line.",
        ),
        finding(
            "pointer_restriction",
            (
                pointers > 0 && log > 0,
                &format!("kptr_restrict = {pointers}, dmesg_restrict = {log}"),
            ),
            "Users may read the kernel's addresses, which undoes their randomisation.",
            "kernel.kptr_restrict = 1\nkernel.dmesg_restrict = 1",
        ),
    ]
}

fn kaslr(host: &HostFiles) -> (bool, &'static str) {
    let config = host
        .sysctl("kernel.osrelease")
        .and_then(|release| host.read(&format!("boot/config-{release}")));
    let start = || {
        host.read("proc/kallsyms")?
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_suffix(" T _text")?, 16).ok())
    };
    match config.map(|config| config.lines().any(|line| line == "CONFIG_RANDOMIZE_BASE=y")) {
        _ if host
            .read("proc/cmdline")
            .is_some_and(|line| line.split(' ').any(|word| word == "nokaslr")) =>
        {
            (false, "the kernel was booted with nokaslr")
        }
        Some(true) => (true, "the kernel is built with it"),
        Some(false) => (false, "the kernel is built without it"),
        None => match start().filter(|_| cfg!(target_arch = "x86_64")) {
            Some(0xffff_ffff_8100_0000) => (false, "the kernel is at its default address"),
            Some(1..) => (true, "the kernel is not at its default address"),
            _ => (
                false,
                "unknown, since /boot has no configuration and the kernel's address is hidden",
            ),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_kernel_gets_five_notes_and_a_hardened_one_none() {
        let common = [
            ("kernel.modules_disabled", "0"),
            ("kernel.kexec_load_disabled", "0"),
            ("kernel.osrelease", "6.1"),
            ("boot/config-6.1", "CONFIG_RANDOMIZE_BASE=y"),
            ("kernel.dmesg_restrict", "1"),
        ];
        for (lockdown, command, pointers, notes) in
            [("[none] integrity", "ro nokaslr", "0", 5), ("none [integrity]", "ro", "1", 0)]
        {
            let own = [
                ("sys/kernel/security/lockdown", lockdown),
                ("proc/cmdline", command),
                ("kernel.kptr_restrict", pointers),
            ];
            let (host, _folder) = HostFiles::with((6, 1), &[&common[..], &own].concat());
            assert_eq!(check(&host).iter().filter(|it| it.level == Note).count(), notes);
        }
    }
}
