//! The types that every other crate shares: addresses, targets, rules, units, close reasons and the
//! flow record. Text is parsed once, here, and the other crates handle only typed values.

mod acl;
mod address;
mod advertised;
mod ca_file;
mod claim;
mod close_reason;
pub mod codec;
mod field;
mod generation;
mod ip_net_set;
mod node_name;
mod policy;
mod ports;
mod public_address;
mod record;
mod relay;
mod request;
mod rule;
mod server_name;
mod signature;
mod target;
mod tunnel;
pub mod units;
mod uplink;
mod words;

pub use acl::{ClientAcl, ClientRule, Limits, client_key};
pub use address::{Authority, Host, parse_listen};
pub use advertised::{AdvertisedAddress, TransportKind, WebSocketPath};
pub use ca_file::CaFile;
pub use claim::{ClaimResource, ClaimRule, ClaimScope, PortRange, PublishTarget};
pub use close_reason::{CloseCode, CloseReason, DropCause, Party};
pub use field::{
    ClientDetail, FieldKind, FieldText, FieldVisitor, Presence, from_unix_millis, unix_millis,
};
pub use generation::Generation;
pub use ip_net_set::IpNetSet;
pub use node_name::{NamePattern, NodeName};
pub use policy::{DialPolicy, TargetPolicy};
pub use ports::{SourceAddress, WithPortRange};
pub use public_address::{embedded_ipv4, is_public};
pub use record::{Field, FlowId, Protocol, Record};
pub use relay::{HttpVersion, RelayUrl, Scheme};
pub use request::RequestSummary;
pub use rule::{AddressMatch, AddressRule, NameTrust, TargetRule, TargetRules};
pub use server_name::{NameRoutes, NameRule};
pub use signature::{Ja4, PayloadPrefix, Sample, ShieldMode, Signature, Stage};
pub use target::{Balance, Target};
pub use tunnel::{
    IpRange, IpRoutes, MAX_DEVICE_NAME, ScopeTarget, TunnelScope, overlap, parse_device,
};
pub use uplink::Uplink;

/// Why some text is not a valid value, in terms for the person who typed it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{problem}; {hint}")]
pub struct ParseError {
    /// What is wrong.
    pub problem: String,
    /// What to write instead.
    pub hint: String,
}

impl ParseError {
    pub fn new(problem: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { problem: problem.into(), hint: hint.into() }
    }

    /// Creates an error whose hint is the one of `choices` that is nearest to `typed`.
    pub fn with_suggestion(problem: impl Into<String>, typed: &str, choices: &[&str]) -> Self {
        let typed = typed.to_lowercase();
        let distances =
            choices.iter().map(|choice| (strsim::damerau_levenshtein(choice, &typed), choice));
        let nearest = distances.min().filter(|&(distance, choice)| {
            distance <= choice.len().div_ceil(3) || typed.contains(choice) && choice.len() > 3
        });
        Self::new(
            problem,
            nearest.map_or_else(
                || format!("the ones here are {}", choices.join(", ")),
                |(_, choice)| format!("did you mean `{choice}`?"),
            ),
        )
    }
}

/// Escapes the control characters in `text`, so that it cannot steer a terminal or forge a log
/// line.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Serialises each listed type as the string that it displays as.
macro_rules! serialize_as_display {
    ($($type:ty),*) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}
serialize_as_display!(
    Authority,
    FlowId,
    HttpVersion,
    Ja4,
    PayloadPrefix,
    NodeName,
    Party,
    Protocol,
    CloseCode,
    ShieldMode,
    Stage,
    Target
);

/// Deserialises each listed type from a string, with the given function.
macro_rules! deserialize_with {
    ($($type:ty: $parse:expr),*) => {$(
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let parse: fn(&str) -> Option<Self> = $parse;
                parse(&String::deserialize(deserializer)?)
                    .ok_or_else(|| serde::de::Error::custom(concat!("not a ", stringify!($type))))
            }
        }
    )*};
}
deserialize_with!(
    Ja4: Ja4::new,
    PayloadPrefix: PayloadPrefix::parse,
    NodeName: |text| text.parse().ok(),
    ShieldMode: ShieldMode::from_word,
    Stage: Stage::from_word
);
