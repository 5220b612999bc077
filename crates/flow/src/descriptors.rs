//! The process's descriptors, of which clients never get the last. Those are for commands,
//! `[admin]`, trunks and the node's own files.
//!
//! The kernel hands out the lowest free number, so a new descriptor's number shows how full the
//! table is, and nothing has to be counted until it is nearly full.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use farspan_sys::{Errno, descriptors};

use crate::owner::{CURRENT, FlowFlag};
use crate::shedding::SHEDDER;

/// Numbers below this were far from the limit when that was last read. `prlimit` can change it.
static UNCHECKED_BELOW: AtomicUsize = AtomicUsize::new(0);
static IS_LOW: AtomicBool = AtomicBool::new(false);

/// Fails as the kernel would with a full table, if a client must not keep the new `descriptor`.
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

/// Whether descriptors should not be spent on what only saves time, such as pipes and idle connections.
pub fn are_low() -> bool {
    IS_LOW.load(Relaxed)
}

/// The same as [`admit`] in the task of a flow. Any other task works for the node itself.
pub(crate) fn admit_if_owned(descriptor: impl AsFd) -> io::Result<()> {
    CURRENT.try_with(|_| ()).map_or(Ok(()), |()| admit(descriptor))
}

/// The descriptors that only the node itself may use. As many again are kept free for new clients.
pub(crate) fn reserve(limit: usize) -> usize {
    (limit / 16).clamp(16, 512)
}

pub(crate) fn report_shortage() {
    if let Some(shedder) = SHEDDER.get() {
        IS_LOW.store(true, Relaxed);
        shedder.unpark();
    }
}

/// Counts the free descriptors, up to `enough`. With that many, the shortage is over.
pub(crate) fn count_free(limit: usize, enough: usize) -> usize {
    // It is cleared first, so that a shortage which begins during the count is not missed.
    IS_LOW.store(false, Relaxed);
    UNCHECKED_BELOW.store(0, Relaxed);
    let free = descriptors::count_free(limit, enough).unwrap_or(enough);
    IS_LOW.fetch_or(free < enough, Relaxed);
    free
}
