//! Tasks that sleep in the kernel and cannot be woken, as on a dead disk or a lock that is held.

use std::collections::BTreeMap;

use crate::{Finding, HostFiles, Level, examples};

/// By process and thread, with how often each has been switched to.
pub(crate) type BlockedTasks = BTreeMap<(u32, String), String>;

pub(crate) fn blocked(host: &HostFiles) -> BlockedTasks {
    let tasks = host
        .processes()
        .flat_map(|pid| host.list(&format!("proc/{pid}/task")).map(move |task| (pid, task)));
    tasks
        .filter_map(|(pid, task)| {
            let status = host.read(&format!("proc/{pid}/task/{task}/status"))?;
            status.contains("\nState:\tD").then(|| {
                (
                    (pid, task),
                    status.lines().filter(|line| line.contains("ctxt_switches")).collect(),
                )
            })
        })
        .collect()
}

pub(crate) fn check(host: &HostFiles, before: &BlockedTasks, after: &BlockedTasks) -> Finding {
    let stuck: Vec<_> = after
        .iter()
        .filter(|(task, switches)| before.get(task) == Some(switches))
        .map(|(task, _)| task)
        .collect();
    let line = |(pid, task): &&(u32, String)| {
        let place = host.read(&format!("proc/{pid}/task/{task}/wchan")).filter(|name| name != "0");
        format!(
            "thread {task} of {}, in {}",
            host.process_name(*pid),
            place.unwrap_or("a place that only root sees".into())
        )
    };
    let ever = host.sysctl_int("kernel.hung_task_detect_count");
    let history = ever
        .map(|count| format!("; the kernel has reported {count} since the boot"))
        .unwrap_or_default();
    let heading = format!("blocked for a whole second: {}{history}", stuck.len());
    Finding::ok("hung_tasks", examples(heading, stuck.iter().map(line))).at(
        Level::Warning.when(!stuck.is_empty()).max(Level::Note.when(ever > Some(0))),
        "Such a task cannot be killed, and whatever needs its disk or its lock stops too.",
        "Run this again, since a busy disk looks the same for a moment. /proc/PID/stack and `dmesg` show what it waits for.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_task_that_has_not_run_between_two_looks_is_hung() {
        let look = |switches: [u8; 2]| {
            let [one, two] = switches.map(|count| {
                format!("Name:\tx\nState:\tD (disk sleep)\nvoluntary_ctxt_switches:\t{count}")
            });
            HostFiles::with(
                (6, 1),
                &[
                    ("proc/7/task/7/status", &one),
                    ("proc/7/task/8/status", &two),
                    ("proc/7/task/9/status", "Name:\tx\nState:\tS"),
                    ("proc/7/comm", "nfs\x1b"),
                    ("proc/7/task/8/wchan", "rpc_wait"),
                ],
            )
        };
        let (before, _one) = look([1, 1]);
        let (after, _two) = look([2, 1]);
        let finding = check(&after, &blocked(&before), &blocked(&after));
        assert_eq!(
            finding.evidence,
            "blocked for a whole second: 1\nthread 8 of nfs\\u{1b} (7), in rpc_wait"
        );
        assert_eq!(finding.level, Level::Warning);
    }
}
