//! The kinds of flow that one node opens to another, and the request that opens each.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use farspan_model::codec::{Malformed, WireReader, encoded};
use farspan_model::{
    AddressMatch, Authority, ClaimResource, DialPolicy, FlowId, Generation, NodeName, Protocol,
    printable,
};

/// The most transit nodes on one path.
pub const MAX_TRANSIT: usize = 7;

/// The most prefixes in the clearance of one [`DialRequest`], which must fit a message.
pub const MAX_PREFIXES: usize = 1000;

/// The kind of the request that opens a session of a PostgreSQL pool.
pub const POSTGRES_POOL: u64 = 11;

pub trait MeshRequest: Sized {
    /// The [`Open::kind`](crate::trunk::Open::kind) that carries it.
    const KIND: u64;

    fn encode(&self) -> Bytes;
    fn decode(request: Bytes) -> Result<Self, Malformed>;
}

/// Asks the exit to dial a target.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DialRequest {
    pub id: FlowId,
    pub service: String,
    pub client: SocketAddr,
    pub target: Authority,
    /// The entry's own rules, if it is a proxy.
    pub policy: Option<DialPolicy>,
    /// Datagrams that do not fit the path are to be dropped.
    pub dont_fragment: bool,
}

/// One hop of a circuit. The node that gets it passes it on to the first of `ahead`, or else is its end.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CircuitRequest {
    /// The transit nodes that it has crossed, the latest first.
    pub traversed: Vec<NodeName>,
    pub remaining: Vec<NodeName>,
    /// The worker at the end, if not the one that serves.
    pub generation: Option<Generation>,
}

/// Asks the CA for a new certificate, which is the whole reply.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RenewRequest;

/// Asks for bytes without end, or to count those that it is sent.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SpeedtestRequest {
    pub is_download: bool,
}

/// Claims ports or a host name for as long as the flow lasts. The reply is a line for each change: `+` and the
/// public address, or `-` and why not.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ClaimRequest {
    pub service: String,
    pub resource: ClaimResource,
    pub protocols: &'static [Protocol],
    pub backup: bool,
}

/// A flow that has come in by a claimed port or host name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PublishedFlowRequest {
    pub id: FlowId,
    pub service: String,
    pub client: SocketAddr,
    pub server: SocketAddr,
    pub host: Option<Arc<str>>,
}

/// Asks for the 32 bytes that answer an ACME challenge about this name. The reply may be empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AcmeChallengeRequest(pub String);

/// Asks for the records of flows as they end, as lines of JSON.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TailRequest {
    /// Empty for all.
    pub filter: String,
    /// The most in a second.
    pub rate: u64,
}

/// Asks for the shield's bans and rules, now and whenever they change, as lines of JSON.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ShieldRulesRequest;

/// Asks how long a dial takes. The reply is that in microseconds, as eight bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DialTimeRequest(pub Authority);

impl MeshRequest for DialRequest {
    const KIND: u64 = 1;

    fn encode(&self) -> Bytes {
        let Self { id, service, client, target, policy, dont_fragment } = self;
        encoded(|out| {
            out.array(&id.0.to_be_bytes())
                .text(service)
                .text(client)
                .text(target)
                .varint((*dont_fragment).into());
            let grants = policy.iter().flat_map(|it| [&it.denied].into_iter().chain(&it.allowed));
            out.varint(grants.clone().count() as u64);
            for AddressMatch { any, public, prefixes, named } in grants {
                out.varint(u64::from(*any) | u64::from(*public) << 1 | u64::from(*named) << 2)
                    .texts(&prefixes.iter().collect::<Vec<_>>());
            }
        })
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        let fields = &mut WireReader(request);
        Ok(Self {
            id: decode_flow_id(fields)?,
            service: decode_service_name(fields)?,
            client: fields.text()?,
            target: fields.text()?,
            dont_fragment: fields.varint()? & 1 != 0,
            policy: decode_policy(fields)?,
        })
    }
}

impl MeshRequest for CircuitRequest {
    const KIND: u64 = 2;

    fn encode(&self) -> Bytes {
        encoded(|out| {
            out.texts(&self.traversed)
                .texts(&self.remaining)
                .varint(self.generation.is_some().into());
            self.generation.map(|generation| generation.encode(out));
        })
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        let fields = &mut WireReader(request);
        let traversed = fields.list(MAX_TRANSIT, WireReader::text)?;
        let remaining = fields.list(MAX_TRANSIT - traversed.len(), WireReader::text)?;
        Ok(Self { traversed, remaining, generation: fields.list(1, Generation::decode)?.pop() })
    }
}

impl MeshRequest for RenewRequest {
    const KIND: u64 = 3;

    fn encode(&self) -> Bytes {
        Bytes::new()
    }

    fn decode(_: Bytes) -> Result<Self, Malformed> {
        Ok(Self)
    }
}

impl MeshRequest for SpeedtestRequest {
    const KIND: u64 = 4;

    fn encode(&self) -> Bytes {
        encoded(|out| _ = out.varint(self.is_download.into()))
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        Ok(Self { is_download: WireReader(request).varint()? & 1 != 0 })
    }
}

impl MeshRequest for ClaimRequest {
    const KIND: u64 = 5;

    fn encode(&self) -> Bytes {
        let [tcp, udp] =
            [Protocol::Tcp, Protocol::Udp].map(|it| u64::from(self.protocols.contains(&it)));
        encoded(|out| {
            _ = out
                .text(&self.service)
                .text(&self.resource)
                .varint(tcp | udp << 1 | u64::from(self.backup) << 2)
        })
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        let fields = &mut WireReader(request);
        let service = decode_service_name(fields)?;
        let resource = fields.text()?;
        let flags = fields.varint()?;
        let protocols = match flags & 3 {
            0 => return Err(Malformed("a claim names no protocol")),
            1 => &[Protocol::Tcp],
            2 => &[Protocol::Udp],
            _ => Protocol::TCP_AND_UDP,
        };
        Ok(Self { service, resource, protocols, backup: flags & 4 != 0 })
    }
}

impl MeshRequest for PublishedFlowRequest {
    const KIND: u64 = 6;

    fn encode(&self) -> Bytes {
        let Self { id, service, client, server, host } = self;
        encoded(|out| {
            _ = out
                .array(&id.0.to_be_bytes())
                .text(service)
                .text(client)
                .text(server)
                .texts(host.as_slice())
        })
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        let fields = &mut WireReader(request);
        Ok(Self {
            id: decode_flow_id(fields)?,
            service: decode_service_name(fields)?,
            client: fields.text()?,
            server: fields.text()?,
            host: fields.list(1, WireReader::text::<String>)?.pop().map(Into::into),
        })
    }
}

impl MeshRequest for AcmeChallengeRequest {
    const KIND: u64 = 7;

    fn encode(&self) -> Bytes {
        encoded(|out| _ = out.text(&self.0))
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        WireReader(request).text().map(Self)
    }
}

impl MeshRequest for TailRequest {
    const KIND: u64 = 8;

    fn encode(&self) -> Bytes {
        encoded(|out| _ = out.bytes(self.filter.as_bytes()).varint(self.rate))
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        let fields = &mut WireReader(request);
        Ok(Self {
            filter: String::from_utf8_lossy(&fields.bytes()?).into(),
            rate: fields.varint()?,
        })
    }
}

impl MeshRequest for ShieldRulesRequest {
    const KIND: u64 = 9;

    fn encode(&self) -> Bytes {
        Bytes::new()
    }

    fn decode(_: Bytes) -> Result<Self, Malformed> {
        Ok(Self)
    }
}

impl MeshRequest for DialTimeRequest {
    const KIND: u64 = 10;

    fn encode(&self) -> Bytes {
        encoded(|out| _ = out.text(&self.0))
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        WireReader(request).text().map(Self)
    }
}

fn decode_policy(fields: &mut WireReader) -> Result<Option<DialPolicy>, Malformed> {
    let grant = |fields: &mut WireReader| {
        let flags = fields.varint()?;
        let prefixes = fields.list(MAX_PREFIXES, WireReader::text)?;
        let prefixes = prefixes.into_iter().collect();
        Ok(AddressMatch {
            any: flags & 1 != 0,
            public: flags & 2 != 0,
            named: flags & 4 != 0,
            prefixes,
        })
    };
    let mut grants = fields.list(8, grant)?.into_iter();
    Ok(grants.next().map(|denied| DialPolicy { denied, allowed: grants.collect() }))
}

pub fn decode_flow_id(fields: &mut WireReader) -> Result<FlowId, Malformed> {
    fields.array().map(u64::from_be_bytes).map(FlowId)
}

/// A service's name ends up in logs, tables and the labels of metrics.
pub fn decode_service_name(fields: &mut WireReader) -> Result<String, Malformed> {
    Ok(printable(&fields.text::<String>()?).replace(['\\', '"'], "_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip<R: MeshRequest + PartialEq + std::fmt::Debug>(request: R) {
        assert_eq!(
            R::decode([&request.encode()[..], b"later fields"].concat().into()),
            Ok(request)
        );
    }

    #[test]
    fn requests_survive_a_round_trip_and_a_path_is_bounded() {
        let service = String::from("web");
        let address = "[::1]:1".parse().unwrap();
        let relay = |behind, ahead| {
            let [traversed, remaining] =
                [behind, ahead].map(|count| vec!["fra".parse().unwrap(); count]);
            CircuitRequest {
                traversed,
                remaining,
                generation: Some(Generation { run: 1, number: 2 }),
            }
        };
        round_trip(relay(3, 4));
        assert!(CircuitRequest::decode(relay(4, 4).encode()).is_err());
        round_trip(SpeedtestRequest { is_download: true });
        round_trip(TailRequest { filter: "a".repeat(2000), rate: 20 });
        round_trip(AcmeChallengeRequest("a.test".into()));
        round_trip(ClaimRequest {
            service: service.clone(),
            resource: "1-9".parse().unwrap(),
            protocols: &[Protocol::Udp],
            backup: true,
        });
        round_trip(PublishedFlowRequest {
            id: FlowId(1),
            service,
            client: address,
            server: address,
            host: Some("a.test".into()),
        });
    }
}
