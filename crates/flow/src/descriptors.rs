//! Keeps clients from taking the process's last descriptors, which are reserved for commands,
//! `[admin]`, trunks and the node's own files.
//!
//! The kernel hands out the lowest free number, so a new descriptor's number shows how full the
//! table is, and nothing has to be counted until it is nearly full.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use farspan_sys::{Errno, descriptors};

use crate::flow::{CURRENT, FlowFlag};
use crate::shedding::{has_shedder, wake_shedder};

/// Numbers below this were far from the limit when it was last read. The limit is read again for
/// higher numbers, because `prlimit` can change it.
static UNCHECKED_BELOW: AtomicUsize = AtomicUsize::new(0);
static IS_LOW: AtomicBool = AtomicBool::new(false);

/// Fails with `EMFILE` if a client must not keep the new `descriptor`.
pub fn admit(descriptor: impl AsFd) -> io::Result<()> {
    let _ = CURRENT.try_with(|flow| flow.flags.set(FlowFlag::HasDescriptor, true));
    let number = descriptor.as_fd().as_raw_fd() as usize;
    if number < UNCHECKED_BELOW.load(Relaxed) {
        return Ok(());
    }
    let limit = descriptors::limit();
    let ceiling = limit.saturating_sub(reserve(limit));
    let watermark = ceiling.saturating_sub(reserve(limit));
    UNCHECKED_BELOW.store(watermark.min(number + 1), Relaxed);
    if number >= watermark {
        report_shortage();
    }
    if number < ceiling { Ok(()) } else { Err(Errno::MFILE.into()) }
}

/// Whether descriptors are too scarce to spend on optimisations, such as pipes and idle
/// connections.
pub fn are_low() -> bool {
    IS_LOW.load(Relaxed)
}

/// Calls [`admit`] in the task of a flow. Any other task works for the node itself, and is exempt.
pub(crate) fn admit_if_owned(descriptor: impl AsFd) -> io::Result<()> {
    CURRENT.try_with(|_| ()).map_or(Ok(()), |()| admit(descriptor))
}

/// Returns how many descriptors only the node may use. As many again are kept free for new clients.
pub(crate) fn reserve(limit: usize) -> usize {
    (limit / 16).clamp(16, 512)
}

pub(crate) fn report_shortage() {
    // Only the shedding thread clears the flag, so a process without one must not set it.
    if has_shedder() {
        IS_LOW.store(true, Relaxed);
        wake_shedder();
    }
}

/// Counts the free descriptors, up to `enough`. Finding that many ends the shortage.
pub(crate) fn count_free(limit: usize, enough: usize) -> usize {
    // The flag is cleared first, so that a shortage which begins during the count is not missed.
    IS_LOW.store(false, Relaxed);
    UNCHECKED_BELOW.store(0, Relaxed);
    let free = descriptors::count_free(limit, enough).unwrap_or(enough);
    IS_LOW.fetch_or(free < enough, Relaxed);
    free
}
