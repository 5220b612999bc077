//! The limits on file descriptors and on tracked connections.

use crate::Level::Warning;
use crate::{Finding, ProcFs};

/// A TCP flow takes two descriptors, so this allows about thirty thousand flows.
const MIN_DESCRIPTORS: i64 = 65_536;

pub(crate) fn check(host: &ProcFs, worker: Option<u32>) -> impl Iterator<Item = Finding> {
    [descriptors(host, worker), system_descriptors(host), Some(conntrack(host))]
        .into_iter()
        .flatten()
}

/// Without a worker, this process's limit stands in, since both raise it as far as they may.
fn descriptors(host: &ProcFs, worker: Option<u32>) -> Option<Finding> {
    let limit = host.descriptor_limit(worker)?;
    let open = host.open_descriptors(worker) as i64;
    let evidence = match (worker, open) {
        (None, _) => format!("a node started from here may open {limit}"),
        (_, 0) => format!("the node may open {limit}; root can see how many it has"),
        _ => format!("the node has {open} open, of {limit}"),
    };
    Some(Finding::ok("descriptors", evidence).at(
        if is_near_limit(open, limit) {
            Warning
        } else {
            crate::Level::Note.when(limit < MIN_DESCRIPTORS)
        },
        format!("A TCP flow takes two, so new flows are refused from about {} on.", limit / 2),
        "LimitNOFILE=1048576 in the unit, or a higher `nofile` in /etc/security/limits.conf",
    ))
}

fn system_descriptors(host: &ProcFs) -> Option<Finding> {
    let [open, _, limit] = host.sysctl_ints("fs.file-nr")?;
    let evidence = if limit == i64::MAX {
        format!("{open} are open, with no limit")
    } else {
        format!("{open} are open, of {limit}")
    };
    Some(Finding::ok("system_descriptors", evidence).at(
        Warning.when(is_near_limit(open, limit)),
        "At the limit no program but root's can open a file or a socket.",
        format!("fs.file-max = {}", limit.saturating_mul(4)),
    ))
}

fn conntrack(host: &ProcFs) -> Finding {
    let [Some(count), Some(limit)] =
        ["count", "max"].map(|name| host.sysctl_int(&format!("net.netfilter.nf_conntrack_{name}")))
    else {
        return Finding::ok("conntrack", "connections are not tracked");
    };
    Finding::ok("conntrack", format!("{count} connections are tracked, of {limit}")).at(
        Warning.when(is_near_limit(count, limit)),
        "With the table full, the first packet of each new flow is dropped, that of ssh too.",
        format!(
            "net.netfilter.nf_conntrack_max = {}, or a `notrack` rule for the node's ports",
            limit.saturating_mul(4)
        ),
    )
}

fn is_near_limit(used: i64, limit: i64) -> bool {
    limit > 0 && used as f64 >= 0.8 * limit as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_that_are_nearly_full_are_warned_of() {
        for (used, is_warned) in [(3, false), (9, true)] {
            let names = (0..used).map(|number| format!("proc/7/fd/{number}")).collect::<Vec<_>>();
            let used = used.to_string();
            let system = format!("{used}\t0\t10");
            let mut files = vec![
                ("proc/7/limits", "Max open files  10  10  files"),
                ("fs.file-nr", &*system),
                ("net.netfilter.nf_conntrack_count", &*used),
                ("net.netfilter.nf_conntrack_max", "10"),
            ];
            files.extend(names.iter().map(|name| (&**name, "")));
            let (host, _dir) = crate::fake_host((6, 1), &files);
            assert_eq!(
                check(&host, Some(7)).map(|finding| finding.level == Warning).collect::<Vec<_>>(),
                [is_warned; 3]
            );
        }
    }
}
