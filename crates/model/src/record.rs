//! The flow record, and the one table of its public fields. The JSON form, filters, queries,
//! Parquet files and ClickHouse's schema all follow from that table.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::field::{FieldKind, FieldText, FieldVisitor, Presence, fields, unix_millis};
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
    /// The optional values are thin pointers, since every idle flow holds its record.
    pub user: Option<Arc<String>>,
    pub sni: Option<Arc<String>>,
    /// Only a site sets this. Each of its requests is a flow.
    pub request: Option<Arc<RequestSummary>>,
    /// `None` if the flow was refused before a target was chosen.
    pub target: Option<Arc<Target>>,
    /// The target's address, once this node has connected. For an IP tunnel it is the client's.
    pub address: Option<SocketAddr>,
    /// The node that the flow entered at, when that is not this one.
    pub entry: Option<NodeName>,
    /// The transit nodes that the flow crossed last, in order from this node.
    pub via: Option<Arc<Vec<NodeName>>>,
    pub bytes_up: u64,
    pub bytes_down: u64,
    /// The datagrams that were dropped because a queue was full, in either direction.
    pub dropped: u64,
    /// How long the target took to accept, if it did.
    pub connect: Option<Duration>,
    /// Rules in watch mode would have refused the flow.
    pub would_refuse: bool,
    /// `None` while the flow is open.
    pub close_reason: Option<CloseReason>,
}

// The order of the rows is the order of the stored columns, so a new field goes at the end.
fields! {
    Id: "id", Required, Id, |record| Some(record.id.0 as i64);
    Start: "start", Required, Time, |record| Some(unix_millis(record.start));
    EndedAt: "ended_at", Required, Time, |record| Some(unix_millis(record.start + record.duration));
    DurationMs: "duration_ms", Required, Duration, |record| Some(record.duration.as_micros() as i64);
    Node: "node", Required, Text, |record| Some(&record.node);
    Service: "service", Required, Text, |record| Some(&record.service);
    Protocol: "protocol", Required, Text, |record| Some(record.protocol);
    Client: "client", Optional, Text, |record| Some(record.client.ip()).filter(|ip| !ip.is_unspecified());
    ClientPort: "client_port", Optional, Count, |record| Some(record.client.port().into()).filter(|&port| port > 0);
    User: "user", Optional, Text, |record| record.user.as_ref();
    Sni: "sni", Optional, Text, |record| record.sni.as_ref();
    Method: "method", Optional, Text, |record| Some(record.request.as_ref()?.method());
    Host: "host", Optional, Text, |record| Some(record.request.as_ref()?.host());
    UrlPath: "url_path", Optional, Text, |record| Some(record.request.as_ref()?.path());
    Status: "status", Optional, Count, |record| Some(record.request.as_ref()?.status()?.into());
    Target: "target", Optional, Text, |record| record.target.as_ref();
    Address: "address", Optional, Text, |record| record.address;
    Path: "path", Required, Text, |record| Some(NodePath(record.path()));
    BytesUp: "bytes_up", Required, Count, |record| Some(record.bytes_up as i64);
    BytesDown: "bytes_down", Required, Count, |record| Some(record.bytes_down as i64);
    Dropped: "dropped", Required, Count, |record| Some(record.dropped as i64);
    ConnectMs: "connect_ms", Optional, Duration, |record| Some(record.connect?.as_micros() as i64);
    WouldRefuse: "would_refuse", Required, Flag, |record| Some(record.would_refuse.into());
    End: "end", Required, Text, |record| Some(record.close_reason.as_ref()?.code);
    EndedBy: "ended_by", Required, Text, |record| Some(record.close_reason.as_ref()?.by);
    Error: "error", Optional, Text, |record| record.close_reason.as_ref()?.detail.as_ref();
    Weight: "weight", Required, Count, |_| Some(1);
}

/// Identifies a flow in the records of every node that carried it.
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
    /// The protocols that have ports.
    pub const TCP_AND_UDP: &[Self] = &[Self::Tcp, Self::Udp];
}

impl Record {
    /// Returns the record of a flow that has just opened.
    pub fn new(
        id: FlowId,
        start: SystemTime,
        node: NodeName,
        service: Arc<str>,
        protocol: Protocol,
        client: SocketAddr,
    ) -> Self {
        Self {
            id,
            start,
            duration: Duration::ZERO,
            node,
            service,
            protocol,
            client,
            user: None,
            sni: None,
            request: None,
            target: None,
            address: None,
            entry: None,
            via: None,
            bytes_up: 0,
            bytes_down: 0,
            dropped: 0,
            connect: None,
            would_refuse: false,
            close_reason: None,
        }
    }

    /// Whether an operator would want to look into this flow.
    pub fn is_notable(&self) -> bool {
        self.would_refuse || self.close_reason.as_ref().is_some_and(CloseReason::is_fault)
    }

    /// Keeps a /24 or a /48 of the client's address, or none of it. The other bits become zero.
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

    /// Returns the nodes that the flow crossed, from entry to exit.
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

/// The form in the log and in the list of open flows. It has no `ended_at`, its `client` includes
/// the port, and its `weight` follows `status`.
impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for &field in Field::ALL {
            let mut write =
                |field: Field| field.visit(JsonEntry { record: self, field, map: &mut map });
            match field {
                Field::EndedAt | Field::ClientPort | Field::Weight => {}
                Field::Client => map.serialize_entry(field.word(), &self.client)?,
                Field::Status => write(field).and_then(|()| write(Field::Weight))?,
                _ => write(field)?,
            }
        }
        map.end()
    }
}

/// Serializes one field of a record.
struct JsonEntry<'a, M> {
    record: &'a Record,
    field: Field,
    map: &'a mut M,
}

impl<'a, M: SerializeMap> FieldVisitor<'a> for JsonEntry<'a, M> {
    type Output = Result<(), M::Error>;

    fn number(self, read: impl Fn(&'a Record) -> Option<i64>) -> Self::Output {
        let value = read(self.record).map(|number| self.field.kind().format(number));
        self.map.serialize_entry(self.field.word(), &value)
    }

    fn text<T: FieldText>(self, read: impl Fn(&'a Record) -> Option<T>) -> Self::Output {
        self.map.serialize_entry(self.field.word(), &read(self.record))
    }
}

/// A flow's path, which is an array in JSON and is stored with commas between the names.
#[derive(Clone, PartialEq, Eq, Hash, serde::Serialize)]
struct NodePath<'a>(Vec<&'a NodeName>);

impl fmt::Display for NodePath<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(|node| node.as_str()).collect::<Vec<_>>().join(","))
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
    use super::*;
    use crate::{CloseCode, Party};

    fn open_flow(client: &str) -> Record {
        let start = SystemTime::UNIX_EPOCH + Duration::from_millis(1500);
        Record::new(
            FlowId(0xab),
            start,
            "ams".parse().unwrap(),
            "ssh".into(),
            Protocol::Tcp,
            client.parse().unwrap(),
        )
    }

    #[test]
    fn the_json_form_has_the_published_fields_in_their_order() {
        let record = Record {
            duration: Duration::from_micros(2500),
            target: Some(Arc::new("127.0.0.1:22@home".parse().unwrap())),
            via: Some(vec!["fra".parse().unwrap()].into()),
            bytes_up: 1,
            bytes_down: 2,
            close_reason: Some(CloseCode::NotExposed.by(Party::Peer).with_detail("no rule")),
            ..open_flow("192.0.2.1:4000")
        };
        let expected = concat!(
            r#"{"id":"00000000000000ab","start":"1970-01-01T00:00:01.500Z","duration_ms":2.5,"#,
            r#""node":"ams","service":"ssh","protocol":"tcp","client":"192.0.2.1:4000","#,
            r#""user":null,"sni":null,"method":null,"host":null,"url_path":null,"status":null,"#,
            r#""weight":1,"target":"127.0.0.1:22@home","address":null,"path":["ams","fra","home"],"#,
            r#""bytes_up":1,"bytes_down":2,"dropped":0,"connect_ms":null,"would_refuse":false,"#,
            r#""end":"not_exposed","ended_by":"peer","error":"no rule"}"#,
        );
        assert_eq!(serde_json::to_string(&record).unwrap(), expected);
    }

    #[test]
    fn anonymizing_keeps_only_a_prefix_of_the_client_or_nothing() {
        for (client, detail, expected) in [
            ("192.0.2.1:4000", ClientDetail::Prefix, "192.0.2.0:0"),
            ("[2001:db8:1:2::3]:4000", ClientDetail::Prefix, "[2001:db8:1::]:0"),
            ("[2001:db8::1]:4000", ClientDetail::None, "0.0.0.0:0"),
        ] {
            let mut record = open_flow(client);
            record.anonymize_client(detail);
            assert_eq!(record.client.to_string(), expected);
        }
    }
}
