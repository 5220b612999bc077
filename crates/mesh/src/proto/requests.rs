//! The requests that open a flow from one node to another. [`kind`] has their numbers and limits.

pub mod kind;

use std::net::SocketAddr;
use std::sync::Arc;

use farspan_model::codec::{
    Decoded, Fixed, Flag, Format, Inline, List, Malformed, Message, Optional, Prefixed, Printable,
    Text, Varint, WireReader, WireWriter,
};
use farspan_model::{
    AddressMatch, Authority, ClaimResource, DialPolicy, FlowId, Generation, NodeName, Protocol,
    formats, message,
};

/// The most transit nodes on one path.
pub const MAX_TRANSIT: usize = 7;
/// The most prefixes in the policy of one [`DialRequest`], which must fit a message.
pub const MAX_PREFIXES: usize = 1000;
/// The most lists of addresses in that policy.
const MAX_ADDRESS_MATCHES: usize = 8;

/// The body of an OPEN frame.
pub trait MeshRequest: Message {
    /// The number in [`kind`] that selects the request's handler.
    const KIND: u64;
}

message! {
    /// Asks the exit to dial a target.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct DialRequest: MeshRequest = kind::DIAL {
        id: FlowId as Fixed,
        service: String as ServiceName,
        client: SocketAddr as Text,
        target: Authority as Text,
        /// Whether the exit must drop datagrams that do not fit the path to the target.
        dont_fragment: bool as Flag,
        /// The entry's own rules, if the entry is a proxy.
        policy: Option<DialPolicy> as Policy,
    }

    /// Opens one hop of a circuit. The receiver forwards it to the first node of `remaining`, or
    /// terminates the circuit if there is none.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct CircuitRequest: MeshRequest = kind::CIRCUIT where check_path_length {
        /// The transit nodes that the circuit has crossed, the latest first.
        traversed: Vec<NodeName> as List<Text, MAX_TRANSIT>,
        remaining: Vec<NodeName> as List<Text, MAX_TRANSIT>,
        /// The worker at the far end, if that is not the one that serves.
        generation: Option<Generation> as Optional<Inline>,
    }

    /// Asks a node to probe this one's addresses, and to accept a trunk. The reply has the same
    /// form, with that node's own nonce and addresses.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct HolePunchRequest: MeshRequest = kind::HOLE_PUNCH {
        nonce: [u8; 16] as Fixed,
        /// One socket's address as a peer sees it, and as its own machine does.
        addresses: Vec<SocketAddr> as List<Text, 2>,
    }

    /// Asks the CA for a new certificate, which is the whole reply.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct RenewRequest: MeshRequest = kind::RENEW;

    /// Asks a node to send an endless stream, or to count the bytes that it receives.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct SpeedtestRequest: MeshRequest = kind::SPEEDTEST {
        is_download: bool as Flag,
    }

    /// Delivers a flow that has arrived at a claimed port or host name.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct PublishedFlowRequest: MeshRequest = kind::PUBLISHED_FLOW {
        id: FlowId as Fixed,
        service: String as ServiceName,
        client: SocketAddr as Text,
        server: SocketAddr as Text,
        host: Option<Arc<str>> as Optional<SharedText>,
    }

    /// Asks for the 32 bytes that answer an ACME challenge about a name. The reply may be empty.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct AcmeChallengeRequest(name: String as Text): MeshRequest = kind::ACME_CHALLENGE;

    /// Asks for the records of flows as they end, as lines of JSON.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct TailRequest: MeshRequest = kind::TAIL {
        /// An empty filter matches every record.
        filter: String as Prefixed,
        /// The most records in a second.
        rate: u64 as Varint,
    }

    /// Asks for the shield's bans and rules as lines of JSON, at once and after each change.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct ShieldRulesRequest: MeshRequest = kind::SHIELD_RULES;

    /// Asks how long a dial takes. The reply is the time in microseconds, as eight bytes.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct DialTimeRequest(target: Authority as Text): MeshRequest = kind::DIAL_TIME;
}

/// Claims ports or a host name for as long as the flow lasts. The reply has a line for each change:
/// `+` and the public address, or `-` and the reason for a refusal.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ClaimRequest {
    pub service: String,
    pub resource: ClaimResource,
    pub protocols: &'static [Protocol],
    pub backup: bool,
}

impl MeshRequest for ClaimRequest {
    const KIND: u64 = kind::CLAIM;
}

/// `protocols` and `backup` share one field of flags, which a declaration cannot express.
impl Message for ClaimRequest {
    fn write(&self, out: &mut WireWriter<'_>) {
        let tcp = self.protocols.contains(&Protocol::Tcp);
        let udp = self.protocols.contains(&Protocol::Udp);
        out.text(&self.service).text(&self.resource).flags([tcp, udp, self.backup]);
    }

    fn read(input: &mut WireReader) -> Decoded<Self> {
        let service = ServiceName::read(input)?;
        let resource = input.text()?;
        let [tcp, udp, backup] = input.flags()?;
        let protocols = match (tcp, udp) {
            (false, false) => return Err(Malformed("a claim names no protocol")),
            (true, false) => &[Protocol::Tcp],
            (false, true) => &[Protocol::Udp],
            (true, true) => Protocol::TCP_AND_UDP,
        };
        Ok(Self { service, resource, protocols, backup })
    }
}

/// Text that is made safe for logs, tables and the labels of metrics when it is read.
pub struct ServiceName;
struct SharedText;
/// A list of address matches. The first denies and the others allow. An empty list is no policy.
struct Policy;

formats! {
    String as ServiceName {
        write(name, out) => out.text(name),
        read(input) => Ok(Printable::read(input)?.replace(['\\', '"'], "_")),
    }
    Arc<str> as SharedText {
        write(text, out) => out.text(text),
        read(input) => input.text::<String>().map(Arc::from),
    }
    Option<DialPolicy> as Policy {
        write(policy, out) => {
            let denied = policy.iter().map(|policy| &policy.denied);
            let allowed = policy.iter().flat_map(|policy| &policy.allowed);
            out.list(denied.chain(allowed).collect::<Vec<_>>(), Self::write)
        },
        read(input) => {
            let mut matches = input.list(MAX_ADDRESS_MATCHES, Self::read)?.into_iter();
            Ok(matches.next().map(|denied| DialPolicy { denied, allowed: matches.collect() }))
        },
    }
    AddressMatch as Policy {
        write(AddressMatch { any, public, named, prefixes }, out) => {
            let prefixes: Vec<_> = prefixes.iter().collect();
            out.flags([*any, *public, *named]).list(&prefixes, Text::write)
        },
        read(input) => {
            let [any, public, named] = input.flags()?;
            let prefixes = input.list(MAX_PREFIXES, Text::read)?.into_iter().collect();
            Ok(AddressMatch { any, public, named, prefixes })
        },
    }
}

fn check_path_length(request: &CircuitRequest) -> Decoded<()> {
    let transit_nodes = request.traversed.len() + request.remaining.len();
    if transit_nodes > MAX_TRANSIT { Err(Malformed("a list is too long")) } else { Ok(()) }
}
