//! A ban or a flood rule, in the form that is shown, stored and sent between nodes.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use farspan_model::{NodeName, Signature, Stage, from_unix_millis, unix_millis};
use serde::{Deserialize, Serialize};

/// The node that made a rule, and the rule's ID. It is a pair in the handover's JSON.
pub(crate) type RuleKey = (NodeName, u32);

/// A flood rule, or a ban if it has no service and no stage. Its JSON form is public.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ShieldRule {
    #[serde(with = "id")]
    pub id: u32,
    /// The node that made the rule.
    pub node: NodeName,
    pub service: Option<Arc<str>>,
    pub stage: Option<Stage>,
    pub signature: Signature,
    pub why: String,
    pub enforced: bool,
    /// The connections and datagrams that matched on this node, and the packets that XDP dropped.
    pub matched: u64,
    #[serde(with = "time")]
    pub created: SystemTime,
    #[serde(with = "time")]
    pub expires: SystemTime,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RuleKind {
    Ban,
    Flood,
}

impl ShieldRule {
    pub fn is_ban(&self) -> bool {
        self.service.is_none()
    }

    pub(crate) fn kind(&self) -> RuleKind {
        if self.is_ban() { RuleKind::Ban } else { RuleKind::Flood }
    }

    pub(crate) fn key(&self) -> RuleKey {
        (self.node.clone(), self.id)
    }

    /// Returns when the rule expires. A system clock that is behind does not extend its life.
    pub(crate) fn deadline(&self) -> Instant {
        let left = self.expires.duration_since(now().max(self.created));
        Instant::now() + left.unwrap_or_default()
    }
}

/// Returns the time in whole milliseconds, so that it is unchanged after being stored.
pub(crate) fn now() -> SystemTime {
    from_unix_millis(unix_millis(SystemTime::now()))
}

mod id {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(id: &u32, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{id:08x}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
        u32::from_str_radix(&String::deserialize(deserializer)?, 16).map_err(Error::custom)
    }
}

pub(crate) mod time {
    use std::time::SystemTime;

    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
        serializer
            .collect_str(&humantime::format_rfc3339_millis((*time).max(SystemTime::UNIX_EPOCH)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SystemTime, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(deserializer)?).map_err(Error::custom)
    }
}
