//! The flow record: what is known of a flow once it has ended. Its JSON form is public.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::ending::words;
use crate::units::millis;
use crate::{Ending, NodeName, Target};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    pub id: FlowId,
    pub start: SystemTime,
    pub duration: Duration,
    pub node: NodeName,
    pub service: Arc<str>,
    pub protocol: Protocol,
    pub client: SocketAddr,
    /// Absent when the flow was refused before one was chosen.
    pub target: Option<Arc<Target>>,
    /// The node that the flow entered at, when that is not this one.
    pub entry: Option<NodeName>,
    pub bytes_up: u64,
    pub bytes_down: u64,
    /// Datagrams that found no room, in either direction.
    pub dropped: u64,
    /// How long the target took to accept, if it did.
    pub connect: Option<Duration>,
    pub ending: Ending,
}

/// Names a flow in the records of every node that carried it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FlowId(pub u64);

words! {
    Protocol {
        Tcp = "tcp",
        Udp = "udp",
    }
}

impl Record {
    /// The nodes that the flow crossed, from entry to exit.
    fn path(&self) -> Vec<&NodeName> {
        let exit = self.target.as_ref().and_then(|target| target.exit.as_ref());
        let exit = exit.filter(|&exit| *exit != self.node);
        self.entry.iter().chain([&self.node]).chain(exit).collect()
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let start = humantime::format_rfc3339_millis(self.start.max(SystemTime::UNIX_EPOCH));
        let mut out = serializer.serialize_struct("Record", 19)?;
        out.serialize_field("id", &self.id)?;
        out.serialize_field("start", &format_args!("{start}"))?;
        out.serialize_field("duration_ms", &millis(self.duration))?;
        out.serialize_field("node", &self.node)?;
        out.serialize_field("service", &self.service)?;
        out.serialize_field("protocol", &self.protocol)?;
        out.serialize_field("client", &self.client)?;
        // A forward authenticates nobody and reads no ClientHello, and no record is sampled away.
        out.serialize_field("user", &None::<&str>)?;
        out.serialize_field("sni", &None::<&str>)?;
        out.serialize_field("weight", &1)?;
        out.serialize_field("target", &self.target)?;
        out.serialize_field("path", &self.path())?;
        out.serialize_field("bytes_up", &self.bytes_up)?;
        out.serialize_field("bytes_down", &self.bytes_down)?;
        out.serialize_field("dropped", &self.dropped)?;
        out.serialize_field("connect_ms", &self.connect.map(millis))?;
        out.serialize_field("end", &self.ending.reason)?;
        out.serialize_field("ended_by", &self.ending.by)?;
        out.serialize_field("error", &self.ending.detail)?;
        out.end()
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
    use crate::{Party, Reason};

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
            entry: None,
            bytes_up: 1,
            bytes_down: 2,
            dropped: 0,
            connect: None,
            ending: Ending::new(Reason::NotExposed, Party::Peer).because("no rule"),
        };
        let expected = json!({
            "id": "00000000000000ab", "start": "1970-01-01T00:00:01.500Z", "duration_ms": 2.5,
            "node": "ams", "service": "ssh", "protocol": "tcp", "client": "192.0.2.1:4000",
            "user": null, "sni": null, "weight": 1, "target": "127.0.0.1:22@home",
            "path": ["ams", "home"], "bytes_up": 1, "bytes_down": 2, "dropped": 0,
            "connect_ms": null, "end": "not_exposed", "ended_by": "peer", "error": "no rule",
        });
        assert_eq!(serde_json::to_value(record).unwrap(), expected);
    }
}
