//! Tasks in uninterruptible sleep, as on a dead disk or behind a kernel lock.

use farspan_sys::procfs::{BlockedTasks, TaskId};

use crate::{Finding, Level, ProcFs, examples};

pub(crate) fn check(host: &ProcFs, before: &BlockedTasks, after: &BlockedTasks) -> Finding {
    let stuck: Vec<_> = after
        .iter()
        .filter(|(task, switches)| before.get(task) == Some(switches))
        .map(|(task, _)| task)
        .collect();
    let line = |&task: &TaskId| {
        let function = host.wait_channel(task).unwrap_or("a place that only root sees".into());
        format!("thread {} of {}, in {function}", task.tid, host.process_name(task.pid))
    };
    let reported = host.sysctl_int("kernel.hung_task_detect_count");
    let history = reported
        .map(|count| format!("; the kernel has reported {count} since the boot"))
        .unwrap_or_default();
    let heading = format!("blocked for a whole second: {}{history}", stuck.len());
    Finding::ok("hung_tasks", examples(heading, stuck.iter().copied().map(line))).at(
        Level::Warning.when(!stuck.is_empty()).max(Level::Note.when(reported > Some(0))),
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
            crate::fake_host(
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
        let finding = check(&after, &before.blocked_tasks(), &after.blocked_tasks());
        assert_eq!(
            finding.evidence,
            "blocked for a whole second: 1\nthread 8 of nfs\\u{1b} (7), in rpc_wait"
        );
        assert_eq!(finding.level, Level::Warning);
    }
}
