//! The flow record: what is known of a flow. Its JSON form is public.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::units::millis;
use crate::words::words;
use crate::{ClientDetail, CloseReason, NodeName, ParseError, RequestSummary, Target};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    pub id: FlowId,
    pub start: SystemTime,
    pub duration: Duration,
    pub node: NodeName,
    pub service: Arc<str>,
    pub protocol: Protocol,
    pub client: SocketAddr,
    /// These are thin pointers, since every idle flow holds its record.
    pub user: Option<Arc<String>>,
    pub sni: Option<Arc<String>>,
    /// On a site, where each request is a flow.
    pub request: Option<Arc<RequestSummary>>,
    /// Absent when the flow was refused before one was chosen.
    pub target: Option<Arc<Target>>,
    /// The target's address, once this node has connected to it. An IP tunnel has its client's own here.
    pub address: Option<SocketAddr>,
    /// The node that the flow entered at, when that is not this one.
    pub entry: Option<NodeName>,
    /// The transit nodes that it crossed last, in order from this node.
    pub via: Option<Arc<Vec<NodeName>>>,
    pub bytes_up: u64,
    pub bytes_down: u64,
    /// Datagrams that found no room, in either direction.
    pub dropped: u64,
    /// How long the target took to accept, if it did.
    pub connect: Option<Duration>,
    /// Rules that only watch would have refused it.
    pub would_refuse: bool,
    /// Absent while the flow is open.
    pub close_reason: Option<CloseReason>,
}

/// Names a flow in the records of every node that carried it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FlowId(pub u64);

words! {
    Protocol {
        Tcp = "tcp",
        Udp = "udp",
        Ip = "ip",
    }
}

impl Protocol {
    /// Those that have ports.
    pub const TCP_AND_UDP: &[Self] = &[Self::Tcp, Self::Udp];
}

impl Record {
    /// Whether an operator would want to look into it.
    pub fn is_notable(&self) -> bool {
        self.would_refuse || self.close_reason.as_ref().is_some_and(CloseReason::is_fault)
    }

    /// Keeps a /24 or a /48 of the client's address, or nothing. What is left out becomes zero.
    pub fn anonymize_client(&mut self, detail: ClientDetail) {
        let ip = match (detail, self.client.ip()) {
            (ClientDetail::Full, _) => return,
            (ClientDetail::Prefix, IpAddr::V4(ip)) => {
                Ipv4Addr::from_bits(ip.to_bits() >> 8 << 8).into()
            }
            (ClientDetail::Prefix, IpAddr::V6(ip)) => {
                Ipv6Addr::from_bits(ip.to_bits() >> 80 << 80).into()
            }
            (ClientDetail::None, _) => Ipv4Addr::UNSPECIFIED.into(),
        };
        self.client = SocketAddr::new(ip, 0);
    }

    /// The nodes that the flow crossed, from entry to exit.
    pub fn path(&self) -> Vec<&NodeName> {
        let exit = self.target.as_ref().and_then(|target| target.exit());
        let exit = exit.filter(|&exit| *exit != self.node);
        let via = self.via.as_deref().map_or(&[][..], Vec::as_slice);
        match &self.entry {
            Some(entry) => [entry]
                .into_iter()
                .chain(via.iter().rev())
                .chain([&self.node])
                .chain(exit)
                .collect(),
            None => [&self.node].into_iter().chain(via).chain(exit).collect(),
        }
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let start = humantime::format_rfc3339_millis(self.start.max(SystemTime::UNIX_EPOCH));
        let mut out = serializer.serialize_struct("Record", 25)?;
        out.serialize_field("id", &self.id)?;
        out.serialize_field("start", &format_args!("{start}"))?;
        out.serialize_field("duration_ms", &millis(self.duration))?;
        out.serialize_field("node", &self.node)?;
        out.serialize_field("service", &self.service)?;
        out.serialize_field("protocol", &self.protocol)?;
        out.serialize_field("client", &self.client)?;
        out.serialize_field("user", &self.user)?;
        out.serialize_field("sni", &self.sni)?;
        let request = self.request.as_deref();
        out.serialize_field("method", &request.map(RequestSummary::method))?;
        out.serialize_field("host", &request.map(RequestSummary::host))?;
        out.serialize_field("url_path", &request.map(RequestSummary::path))?;
        out.serialize_field("status", &request.and_then(RequestSummary::status))?;
        out.serialize_field("weight", &1)?;
        out.serialize_field("target", &self.target)?;
        out.serialize_field("address", &self.address)?;
        out.serialize_field("path", &self.path())?;
        out.serialize_field("bytes_up", &self.bytes_up)?;
        out.serialize_field("bytes_down", &self.bytes_down)?;
        out.serialize_field("dropped", &self.dropped)?;
        out.serialize_field("connect_ms", &self.connect.map(millis))?;
        out.serialize_field("would_refuse", &self.would_refuse)?;
        let close_reason = self.close_reason.as_ref();
        out.serialize_field("end", &close_reason.map(|it| it.code))?;
        out.serialize_field("ended_by", &close_reason.map(|it| it.by))?;
        out.serialize_field("error", &close_reason.and_then(|it| it.detail.as_ref()))?;
        out.end()
    }
}

impl FromStr for FlowId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        u64::from_str_radix(text, 16).map(Self).map_err(|_| {
            ParseError::new(format!("{text:?} is not a flow's ID"), "`farspan flows` lists them")
        })
    }
}

impl fmt::Display for FlowId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{CloseCode, Party};

    #[test]
    fn the_json_form_has_the_published_fields() {
        let record = Record {
            id: FlowId(0xab),
            start: SystemTime::UNIX_EPOCH + Duration::from_millis(1500),
            duration: Duration::from_micros(2500),
            node: "ams".parse().unwrap(),
            service: "ssh".into(),
            protocol: Protocol::Tcp,
            client: "192.0.2.1:4000".parse().unwrap(),
            target: Some(Arc::new("127.0.0.1:22@home".parse().unwrap())),
            user: None,
            would_refuse: false,
            sni: None,
            address: None,
            entry: None,
            request: None,
            via: Some(vec!["fra".parse().unwrap()].into()),
            bytes_up: 1,
            bytes_down: 2,
            dropped: 0,
            connect: None,
            close_reason: Some(
                CloseReason::new(CloseCode::NotExposed, Party::Peer).with_detail("no rule"),
            ),
        };
        let expected = json!({
            "id": "00000000000000ab", "start": "1970-01-01T00:00:01.500Z", "duration_ms": 2.5,
            "node": "ams", "service": "ssh", "protocol": "tcp", "client": "192.0.2.1:4000",
            "user": null, "sni": null, "method": null, "host": null, "url_path": null, "status": null, "weight": 1, "target": "127.0.0.1:22@home",
            "address": null, "path": ["ams", "fra", "home"], "bytes_up": 1, "bytes_down": 2, "dropped": 0, "would_refuse": false,
            "connect_ms": null, "end": "not_exposed", "ended_by": "peer", "error": "no rule",
        });
        assert_eq!(serde_json::to_value(record).unwrap(), expected);
    }
}
