//! How many descriptors this process may have, and how many of those are free.

use std::io;

use rustix::process::{Resource, getrlimit};

/// The number of descriptors that one call of `poll` asks about.
const BATCH: usize = 1024;

/// Returns the soft `RLIMIT_NOFILE`. Every new descriptor has a number below it.
pub fn limit() -> usize {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(i32::MAX as u64) as usize
}

/// Counts the unused numbers below `limit`, and stops once it has found `enough`.
///
/// This uses `poll`, which needs neither a free descriptor nor `/proc`.
pub fn count_free(limit: usize, enough: usize) -> io::Result<usize> {
    let mut free = 0;
    let mut end = limit;
    // The kernel hands out the lowest free number, so free ones are most likely at the top.
    while end > 0 && free < enough {
        let start = end.saturating_sub(BATCH);
        let mut entries: Vec<_> =
            (start..end).map(|fd| libc::pollfd { fd: fd as i32, events: 0, revents: 0 }).collect();
        // SAFETY: the pointer and the length describe `entries`. Polling a descriptor neither
        // changes it nor takes an event from its owner.
        if unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as libc::nfds_t, 0) } < 0 {
            return Err(io::Error::last_os_error());
        }
        free += entries.iter().filter(|entry| entry.revents & libc::POLLNVAL != 0).count();
        end = start;
    }
    Ok(free)
}
