//! The settings that protect the kernel from an intruder who has become root. The owner may have
//! turned any of them off deliberately, so each finding is only a note.

use crate::{Finding, ProcFs};

/// The address of the kernel's code on x86-64 when it is not randomised.
const DEFAULT_TEXT_ADDRESS: u64 = 0xffff_ffff_8100_0000;

/// The evidence for a protection, as `Ok` if it is in place and as `Err` if it is not.
type Protection<'a> = Result<&'a str, &'a str>;

pub(crate) fn check(host: &ProcFs) -> [Finding; 5] {
    let lockdown = host.lockdown_mode();
    let is_locked = lockdown.as_ref().is_some_and(|mode| mode != "none");
    let finding = |check, protection: Protection<'_>, effect, fix| match protection {
        Ok(evidence) => Finding::ok(check, evidence),
        Err(evidence) => Finding::ok(check, evidence).note(effect, fix),
    };
    let modules = match host.sysctl_int("kernel.modules_disabled") {
        None => Ok("this kernel takes no modules"),
        Some(1..) => Ok("no more modules can be loaded"),
        _ if is_locked || host.enforces_module_signatures() => Ok("modules must be signed"),
        _ => Err("unsigned modules can be loaded"),
    };
    let kexec = match host.sysctl_int("kernel.kexec_load_disabled") {
        None => Ok("this kernel has no kexec"),
        Some(1..) => Ok("it is disabled"),
        _ if is_locked => Ok("lockdown allows only signed kernels"),
        _ => Err("kernel.kexec_load_disabled = 0"),
    };
    let mode = lockdown
        .map_or("/sys/kernel/security/lockdown is absent or hidden".into(), |mode| {
            format!("its mode is {mode}")
        });
    let pointers = host.sysctl_int("kernel.kptr_restrict").unwrap_or(0);
    let log = host.sysctl_int("kernel.dmesg_restrict").unwrap_or(0);
    let restrictions = format!("kptr_restrict = {pointers}, dmesg_restrict = {log}");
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
            if is_locked { Ok(&mode) } else { Err(&mode) },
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
            if pointers > 0 && log > 0 { Ok(&restrictions) } else { Err(&restrictions) },
            "Users may read the kernel's addresses, which undoes their randomisation.",
            "kernel.kptr_restrict = 1\nkernel.dmesg_restrict = 1",
        ),
    ]
}

fn kaslr(host: &ProcFs) -> Protection<'static> {
    match host.is_built_with("CONFIG_RANDOMIZE_BASE") {
        _ if host.has_boot_flag("nokaslr") => Err("the kernel was booted with nokaslr"),
        Some(true) => Ok("the kernel is built with it"),
        Some(false) => Err("the kernel is built without it"),
        None => match host.kernel_text_address().filter(|_| cfg!(target_arch = "x86_64")) {
            Some(DEFAULT_TEXT_ADDRESS) => Err("the kernel is at its default address"),
            Some(1..) => Ok("the kernel is not at its default address"),
            _ => {
                Err("unknown, since /boot has no configuration and the kernel's address is hidden")
            }
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Level::Note;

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
            let (host, _dir) = crate::fake_host((6, 1), &[&common[..], &own].concat());
            assert_eq!(check(&host).iter().filter(|finding| finding.level == Note).count(), notes);
        }
    }
}
