//! The one table from a system error to the way that it ends a flow.

use std::io;

use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::Errno;

/// How `error`, from the socket that faces `side`, ends a flow.
pub fn close_reason_for(error: &io::Error, side: Party) -> CloseReason {
    let (reason, by) = match Errno::from_io_error(error) {
        Some(Errno::CONNRESET | Errno::PIPE | Errno::NOTCONN) => {
            return CloseReason::new(CloseCode::Reset, side);
        }
        // A Unix socket that nothing listens on may not exist at all.
        Some(Errno::CONNREFUSED | Errno::NOENT) => (CloseCode::ConnectionRefused, side),
        Some(Errno::TIMEDOUT) => (CloseCode::ConnectionTimeout, side),
        Some(Errno::NETUNREACH | Errno::HOSTUNREACH | Errno::HOSTDOWN | Errno::AFNOSUPPORT) => {
            (CloseCode::Unreachable, side)
        }
        Some(Errno::MFILE | Errno::NFILE) => {
            crate::descriptors::report_shortage();
            (CloseCode::OutOfDescriptors, Party::Node)
        }
        // `connect` says the first for TCP and the second for UDP.
        Some(Errno::ADDRNOTAVAIL | Errno::AGAIN) => (CloseCode::OutOfPorts, Party::Node),
        Some(Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC) => (CloseCode::OutOfMemory, Party::Node),
        _ => (CloseCode::IoError, side),
    };
    CloseReason::new(reason, by).with_detail(error)
}
