//! The mapping from system errors to close reasons.

use std::io;

use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::Errno;

/// Returns the close reason for `error`, which came from the socket that faces `side`.
pub fn close_reason_for(error: &io::Error, side: Party) -> CloseReason {
    let (code, by) = match Errno::from_io_error(error) {
        Some(Errno::CONNRESET | Errno::PIPE | Errno::NOTCONN) => {
            return CloseCode::Reset.by(side);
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
        // With no free port, `connect` returns the first for TCP and the second for UDP.
        Some(Errno::ADDRNOTAVAIL | Errno::AGAIN) => (CloseCode::OutOfPorts, Party::Node),
        Some(Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC) => (CloseCode::OutOfMemory, Party::Node),
        _ => (CloseCode::IoError, side),
    };
    code.by(by).with_detail(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_is_blamed_for_its_own_shortages_and_the_far_side_for_the_rest() {
        for (errno, code, by) in [
            (Errno::PIPE, CloseCode::Reset, Party::Target),
            (Errno::NOENT, CloseCode::ConnectionRefused, Party::Target),
            (Errno::ADDRNOTAVAIL, CloseCode::OutOfPorts, Party::Node),
            (Errno::NOBUFS, CloseCode::OutOfMemory, Party::Node),
            (Errno::PERM, CloseCode::IoError, Party::Target),
        ] {
            let reason = close_reason_for(&errno.into(), Party::Target);
            assert_eq!((reason.code, reason.by), (code, by), "{errno}");
        }
    }
}
