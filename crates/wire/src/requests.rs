//! The kinds of flow that one node opens to another, and the request that opens each.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use farspan_model::{Authority, Clearance, FlowId, Grant, NodeName, Plot, Protocol, printable};

use crate::Malformed;
use crate::fields::{Reader, encoded};
use crate::trunk::Generation;

/// The most transit nodes on one path.
pub const MAX_TRANSIT: usize = 7;

/// The most prefixes in the clearance of one [`Dial`], which must fit a message.
pub const MAX_PREFIXES: usize = 1000;

pub trait Request: Sized {
    /// The [`Open::kind`](crate::trunk::Open::kind) that carries it.
    const KIND: u64;

    fn encode(&self) -> Bytes;
    fn decode(request: Bytes) -> Result<Self, Malformed>;
}

/// Asks the exit to dial a target.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dial {
    pub id: FlowId,
    pub service: String,
    pub client: SocketAddr,
    pub target: Authority,
    /// The entry's own rules, if it is a proxy.
    pub clearance: Option<Clearance>,
    /// Datagrams that do not fit the path are to be dropped.
    pub is_unfragmented: bool,
}

/// One hop of a circuit. The node that gets it passes it on to the first of `ahead`, or else is its end.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Relay {
    /// The transit nodes that it has crossed, the latest first.
    pub behind: Vec<NodeName>,
    pub ahead: Vec<NodeName>,
    /// The worker at the end, if not the one that serves.
    pub generation: Option<Generation>,
}

/// Asks the CA for a new certificate, which is the whole reply.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Renew;

/// Asks for bytes without end, or to count those that it is sent.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Speedtest {
    pub is_download: bool,
}

/// Claims ports or a host name for as long as the flow lasts. The reply is a line for each change: `+` and the
/// public address, or `-` and why not.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Claim {
    pub service: String,
    pub plot: Plot,
    pub protocols: &'static [Protocol],
    pub backup: bool,
}

/// A flow that has come in by a claimed port or host name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Visit {
    pub id: FlowId,
    pub service: String,
    pub client: SocketAddr,
    pub server: SocketAddr,
    pub host: Option<Arc<str>>,
}

/// Asks for the 32 bytes that answer an ACME challenge about this name. The reply may be empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Challenge(pub String);

/// Asks for the records of flows as they end, as lines of JSON.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tail {
    /// Empty for all.
    pub filter: String,
    /// The most in a second.
    pub rate: u64,
}

/// Asks for the shield's bans and rules, now and whenever they change, as lines of JSON.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rules;

/// Asks how long a dial takes. The reply is that in microseconds, as eight bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Measure(pub Authority);

impl Request for Dial {
    const KIND: u64 = 1;

    fn encode(&self) -> Bytes {
        let Self { id, service, client, target, clearance, is_unfragmented } = self;
        encoded(|out| {
            out.array(&id.0.to_be_bytes())
                .text(service)
                .text(client)
                .text(target)
                .number((*is_unfragmented).into());
            let grants =
                clearance.iter().flat_map(|it| [&it.denied].into_iter().chain(&it.allowed));
            out.number(grants.clone().count() as u64);
            for Grant { any, public, prefixes, named } in grants {
                out.number(u64::from(*any) | u64::from(*public) << 1 | u64::from(*named) << 2)
                    .texts(&prefixes.iter().collect::<Vec<_>>());
            }
        })
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        let fields = &mut Reader(request);
        Ok(Self {
            id: id(fields)?,
            service: name(fields)?,
            client: fields.text()?,
            target: fields.text()?,
            is_unfragmented: fields.number()? & 1 != 0,
            clearance: clearance(fields)?,
        })
    }
}

impl Request for Relay {
    const KIND: u64 = 2;

    fn encode(&self) -> Bytes {
        encoded(|out| {
            out.texts(&self.behind).texts(&self.ahead).number(self.generation.is_some().into());
            self.generation.map(|generation| generation.encode(out));
        })
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        let fields = &mut Reader(request);
        let behind = fields.list(MAX_TRANSIT, Reader::text)?;
        let ahead = fields.list(MAX_TRANSIT - behind.len(), Reader::text)?;
        Ok(Self { behind, ahead, generation: fields.list(1, Generation::decode)?.pop() })
    }
}

impl Request for Renew {
    const KIND: u64 = 3;

    fn encode(&self) -> Bytes {
        Bytes::new()
    }

    fn decode(_: Bytes) -> Result<Self, Malformed> {
        Ok(Self)
    }
}

impl Request for Speedtest {
    const KIND: u64 = 4;

    fn encode(&self) -> Bytes {
        encoded(|out| _ = out.number(self.is_download.into()))
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        Ok(Self { is_download: Reader(request).number()? & 1 != 0 })
    }
}

impl Request for Claim {
    const KIND: u64 = 5;

    fn encode(&self) -> Bytes {
        let [tcp, udp] =
            [Protocol::Tcp, Protocol::Udp].map(|it| u64::from(self.protocols.contains(&it)));
        encoded(|out| {
            _ = out
                .text(&self.service)
                .text(&self.plot)
                .number(tcp | udp << 1 | u64::from(self.backup) << 2)
        })
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        let fields = &mut Reader(request);
        let (service, plot, flags) = (name(fields)?, fields.text()?, fields.number()?);
        let protocols = match flags & 3 {
            0 => return Err(Malformed("a claim names no protocol")),
            1 => &[Protocol::Tcp],
            2 => &[Protocol::Udp],
            _ => Protocol::BOTH,
        };
        Ok(Self { service, plot, protocols, backup: flags & 4 != 0 })
    }
}

impl Request for Visit {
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
        let fields = &mut Reader(request);
        Ok(Self {
            id: id(fields)?,
            service: name(fields)?,
            client: fields.text()?,
            server: fields.text()?,
            host: fields.list(1, Reader::text::<String>)?.pop().map(Into::into),
        })
    }
}

impl Request for Challenge {
    const KIND: u64 = 7;

    fn encode(&self) -> Bytes {
        encoded(|out| _ = out.text(&self.0))
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        Reader(request).text().map(Self)
    }
}

impl Request for Tail {
    const KIND: u64 = 8;

    fn encode(&self) -> Bytes {
        encoded(|out| _ = out.bytes(self.filter.as_bytes()).number(self.rate))
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        let fields = &mut Reader(request);
        Ok(Self {
            filter: String::from_utf8_lossy(&fields.bytes()?).into(),
            rate: fields.number()?,
        })
    }
}

impl Request for Rules {
    const KIND: u64 = 9;

    fn encode(&self) -> Bytes {
        Bytes::new()
    }

    fn decode(_: Bytes) -> Result<Self, Malformed> {
        Ok(Self)
    }
}

impl Request for Measure {
    const KIND: u64 = 10;

    fn encode(&self) -> Bytes {
        encoded(|out| _ = out.text(&self.0))
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        Reader(request).text().map(Self)
    }
}

fn clearance(fields: &mut Reader) -> Result<Option<Clearance>, Malformed> {
    let grant = |fields: &mut Reader| {
        let (flags, prefixes) = (fields.number()?, fields.list(MAX_PREFIXES, Reader::text)?);
        let prefixes = prefixes.into_iter().collect();
        Ok(Grant { any: flags & 1 != 0, public: flags & 2 != 0, named: flags & 4 != 0, prefixes })
    };
    let mut grants = fields.list(8, grant)?.into_iter();
    Ok(grants.next().map(|denied| Clearance { denied, allowed: grants.collect() }))
}

pub(crate) fn id(fields: &mut Reader) -> Result<FlowId, Malformed> {
    fields.array().map(u64::from_be_bytes).map(FlowId)
}

/// A service's name ends up in logs, tables and the labels of metrics.
pub(crate) fn name(fields: &mut Reader) -> Result<String, Malformed> {
    Ok(printable(&fields.text::<String>()?).replace(['\\', '"'], "_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip<R: Request + PartialEq + std::fmt::Debug>(request: R) {
        assert_eq!(
            R::decode([&request.encode()[..], b"later fields"].concat().into()),
            Ok(request)
        );
    }

    #[test]
    fn requests_survive_a_round_trip_and_a_path_is_bounded() {
        let (service, address) = (String::from("web"), "[::1]:1".parse().unwrap());
        let relay = |behind, ahead| {
            let [behind, ahead] = [behind, ahead].map(|count| vec!["fra".parse().unwrap(); count]);
            Relay { behind, ahead, generation: Some(Generation { run: 1, number: 2 }) }
        };
        round_trip(relay(3, 4));
        assert!(Relay::decode(relay(4, 4).encode()).is_err());
        round_trip(Speedtest { is_download: true });
        round_trip(Tail { filter: "a".repeat(2000), rate: 20 });
        round_trip(Challenge("a.test".into()));
        round_trip(Claim {
            service: service.clone(),
            plot: "1-9".parse().unwrap(),
            protocols: &[Protocol::Udp],
            backup: true,
        });
        round_trip(Visit {
            id: FlowId(1),
            service,
            client: address,
            server: address,
            host: Some("a.test".into()),
        });
    }
}
