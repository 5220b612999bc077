//! How a flow ends: one code and one responsible party. Their words are public, because they appear
//! in records, in `status` and on trunks.

use std::fmt;

use crate::words::words;

/// Why a flow ended, and who ended it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CloseReason {
    pub code: CloseCode,
    pub by: Party,
    /// What failed, for the operator, when the code alone does not say.
    pub detail: Option<Box<str>>,
}

impl CloseCode {
    /// Returns the reason that has this code, and for which `party` is responsible.
    pub const fn by(self, party: Party) -> CloseReason {
        CloseReason { code: self, by: party, detail: None }
    }
}

impl CloseReason {
    pub fn with_detail(self, detail: impl fmt::Display) -> Self {
        Self { detail: Some(detail.to_string().into()), ..self }
    }

    /// Whether an operator would want to look into this. Nothing that any client can cause is a
    /// fault.
    pub fn is_fault(&self) -> bool {
        use CloseCode::*;
        let is_policy = matches!(
            self.code,
            Denied
                | Blocked
                | ClientLimit
                | RateLimit
                | UnknownSni
                | Unauthorized
                | TargetDenied
                | AddressProhibited
        );
        !self.code.is_normal() && !is_policy && self.by != Party::Client
    }
}

impl fmt::Display for CloseReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.detail.as_deref().unwrap_or(self.code.word()))
    }
}

impl std::error::Error for CloseReason {}

words! {
    /// Why a flow ended. `docs/flows.md` explains each.
    CloseCode {
        Finished = "finished",
        IncompleteClose = "incomplete_close",
        Reset = "reset",
        IdleTimeout = "idle_timeout",
        Shutdown = "shutdown",
        Closed = "closed",
        Upgraded = "upgraded",
        Denied = "denied",
        Blocked = "blocked",
        ClientLimit = "client_limit",
        RateLimit = "rate_limit",
        BadHandshake = "bad_handshake",
        HandshakeTimeout = "handshake_timeout",
        UnknownSni = "unknown_sni",
        Unauthorized = "unauthorized",
        TargetDenied = "target_denied",
        AddressProhibited = "address_prohibited",
        BadRequest = "bad_request",
        TlsError = "tls_error",
        ConnectionRefused = "connection_refused",
        ConnectionTimeout = "connection_timeout",
        Unreachable = "unreachable",
        DnsError = "dns_error",
        DnsTimeout = "dns_timeout",
        BadResponse = "bad_response",
        ResponseTimeout = "response_timeout",
        LoopDetected = "loop_detected",
        RelayError = "relay_error",
        NotExposed = "not_exposed",
        UnknownNode = "unknown_node",
        NodeDown = "node_down",
        TrunkLost = "trunk_lost",
        Unsupported = "unsupported",
        FlowLimit = "flow_limit",
        QueueTimeout = "queue_timeout",
        OutOfDescriptors = "out_of_descriptors",
        OutOfPorts = "out_of_ports",
        OutOfAddresses = "out_of_addresses",
        OutOfMemory = "out_of_memory",
        IoError = "io_error",
    }
}

words! {
    /// Who ended a flow.
    Party {
        Client = "client",
        Target = "target",
        /// The node that writes the record.
        Node = "node",
        /// The node at the other end of the trunk, a relay, or the path to either.
        Peer = "peer",
    }
}

words! {
    /// Why a datagram was dropped.
    DropCause {
        QueueFull = "queue_full",
        TooLarge = "too_large",
        Incomplete = "incomplete",
        Bandwidth = "bandwidth",
        BadHeader = "bad_header",
        FlowEnded = "flow_ended",
        Spoofed = "spoofed",
        NoRoute = "no_route",
        TargetDenied = "target_denied",
        TtlExpired = "ttl_expired",
        Blocked = "blocked",
    }
}

impl CloseCode {
    /// Whether a flow that was served may end this way when nothing is wrong.
    pub fn is_normal(self) -> bool {
        use CloseCode::*;
        matches!(
            self,
            Finished | IncompleteClose | Reset | IdleTimeout | Shutdown | Closed | Upgraded
        )
    }

    /// Whether all that both sides sent has been delivered.
    pub fn is_delivered(self) -> bool {
        matches!(self, Self::Finished | Self::IncompleteClose)
    }
}

impl Party {
    /// Returns the name that the node at the other end of the trunk has for this party.
    pub fn seen_from_peer(self) -> Self {
        match self {
            Self::Node => Self::Peer,
            Self::Peer => Self::Node,
            Self::Client | Self::Target => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_failure_that_no_client_can_cause_is_a_fault() {
        for (code, by, is_fault) in [
            (CloseCode::ConnectionRefused, Party::Target, true),
            (CloseCode::OutOfMemory, Party::Node, true),
            (CloseCode::Reset, Party::Target, false),
            (CloseCode::RateLimit, Party::Node, false),
            (CloseCode::TlsError, Party::Client, false),
        ] {
            assert_eq!(code.by(by).is_fault(), is_fault, "{code} by {by}");
        }
    }
}
