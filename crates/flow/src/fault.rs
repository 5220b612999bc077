//! The one table from a system error to the way that it ends a flow.

use std::io;

use farspan_model::{Ending, Party, Reason};
use farspan_sys::Errno;

/// How `error`, from the socket that faces `side`, ends a flow.
pub fn ending_for(error: &io::Error, side: Party) -> Ending {
    let (reason, by) = match Errno::from_io_error(error) {
        Some(Errno::CONNRESET | Errno::PIPE | Errno::NOTCONN) => {
            return Ending::new(Reason::Reset, side);
        }
        // A Unix socket that nothing listens on may not exist at all.
        Some(Errno::CONNREFUSED | Errno::NOENT) => (Reason::ConnectionRefused, side),
        Some(Errno::TIMEDOUT) => (Reason::ConnectionTimeout, side),
        Some(Errno::NETUNREACH | Errno::HOSTUNREACH | Errno::HOSTDOWN | Errno::AFNOSUPPORT) => {
            (Reason::Unreachable, side)
        }
        Some(Errno::MFILE | Errno::NFILE) => {
            crate::descriptors::note_shortage();
            (Reason::OutOfDescriptors, Party::Node)
        }
        // `connect` says the first for TCP and the second for UDP.
        Some(Errno::ADDRNOTAVAIL | Errno::AGAIN) => (Reason::OutOfPorts, Party::Node),
        Some(Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC) => (Reason::OutOfMemory, Party::Node),
        _ => (Reason::IoError, side),
    };
    Ending::new(reason, by).because(error)
}
