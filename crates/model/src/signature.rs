//! The samples that the shield takes of traffic, and the signatures that its rules match them with.
//! The JSON form of a [`Signature`] is public.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::words::words;
use crate::{RequestSummary, printable};

words! {
    /// Whether the shield derives rules against floods, and whether it enforces them.
    ShieldMode {
        Off = "off",
        Watch = "watch",
        Enforce = "enforce",
    }
}

words! {
    /// The points at which the shield checks a client. Each has its own baseline, since a pattern
    /// that is rare among all datagrams may still open every flow.
    Stage {
        Hello = "hello",
        Connection = "connection",
        FirstDatagram = "first_datagram",
        Datagram = "datagram",
        Request = "request",
    }
}

/// One arrival at a [`Stage`]. The fields that do not apply to the stage are zero or `None`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sample {
    pub client: SocketAddr,
    /// The destination port.
    pub port: u16,
    pub ja4: Option<Ja4>,
    /// The ClientHello has the extensions that browsers send.
    pub is_browser: bool,
    pub sni: Option<Arc<String>>,
    pub request: Option<Arc<RequestSummary>>,
    pub size: u16,
    /// The first bytes of a datagram, padded with zeros.
    pub lead: [u8; PayloadPrefix::LENGTH],
    /// `never_block` covers the client.
    pub is_exempt: bool,
}

/// Matches the samples that meet all of its conditions. A signature with an unknown condition fails
/// to deserialize, since it would match too much without that condition.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Signature {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<IpNet>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ja4: Option<Ja4>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sni: Option<Arc<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lead: Option<PayloadPrefix>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<Box<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Box<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url_path: Option<Box<str>>,
}

/// The fingerprint of a TLS client, such as `t13d1516h2_8daaf6152771_e5627efa2ab1`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ja4([u8; 36]);

/// A masked pattern for the first bytes of a datagram, which is written like `17 00 ?? 2a`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PayloadPrefix {
    /// The bits outside the mask are zero.
    bytes: u128,
    mask: u128,
}

impl Stage {
    /// Whether the source address at this stage can be spoofed.
    pub fn is_spoofable(self) -> bool {
        matches!(self, Self::FirstDatagram | Self::Datagram)
    }

    pub fn plural(self) -> &'static str {
        match self {
            Self::Hello => "TLS handshakes",
            Self::Connection => "connections",
            Self::FirstDatagram => "new UDP flows",
            Self::Datagram => "datagrams",
            Self::Request => "requests",
        }
    }
}

impl Sample {
    pub fn new(client: SocketAddr, port: u16) -> Self {
        Self {
            client: SocketAddr::new(client.ip().to_canonical(), client.port()),
            port,
            ja4: None,
            is_browser: false,
            sni: None,
            request: None,
            size: 0,
            lead: [0; _],
            is_exempt: false,
        }
    }

    pub fn with_datagram(mut self, datagram: &[u8]) -> Self {
        let length = datagram.len().min(PayloadPrefix::LENGTH);
        self.lead[..length].copy_from_slice(&datagram[..length]);
        self.size = datagram.len() as u16;
        self
    }
}

impl Signature {
    pub fn from_prefix(prefix: IpNet) -> Self {
        Self { client: Some(prefix), ..Self::default() }
    }

    /// Returns the client prefix, if that is the only condition.
    pub fn as_prefix(&self) -> Option<IpNet> {
        self.client.filter(|&prefix| *self == Self::from_prefix(prefix))
    }

    pub fn matches(&self, sample: &Sample) -> bool {
        let has = |wanted: &Option<Box<str>>, part: fn(&RequestSummary) -> &str| {
            wanted.is_none() || wanted.as_deref() == sample.request.as_deref().map(part)
        };
        self.size.is_none_or(|size| size == sample.size)
            && self.lead.is_none_or(|lead| lead.matches(sample.lead))
            && self.client.is_none_or(|prefix| prefix.contains(&sample.client.ip()))
            && self.client_port.is_none_or(|port| port == sample.client.port())
            && self.port.is_none_or(|port| port == sample.port)
            && (self.ja4.is_none() || self.ja4 == sample.ja4)
            && (self.sni.is_none() || self.sni == sample.sni)
            && has(&self.method, RequestSummary::method)
            && has(&self.host, RequestSummary::host)
            && has(&self.url_path, RequestSummary::path)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let conditions = [
            self.client.map(|prefix| format!("client in {prefix}")),
            self.client_port.map(|port| format!("client_port {port}")),
            self.port.map(|port| format!("port {port}")),
            self.ja4.map(|ja4| format!("ja4 {ja4}")),
            self.sni.as_ref().map(|sni| format!("sni {}", printable(sni))),
            self.size.map(|size| format!("size {size}")),
            self.lead.map(|lead| format!("lead {lead}")),
            self.method.as_ref().map(|text| format!("method {}", printable(text))),
            self.host.as_ref().map(|text| format!("host {}", printable(text))),
            self.url_path.as_ref().map(|text| format!("url_path {}", printable(text))),
        ];
        f.write_str(&conditions.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

impl Ja4 {
    pub fn new(text: &str) -> Option<Self> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        text.as_bytes().try_into().ok().filter(|_| is_plain).map(Self)
    }
}

impl fmt::Display for Ja4 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_ascii().fmt(f)
    }
}

impl PayloadPrefix {
    pub const LENGTH: usize = 16;

    /// Fixes the bytes at the positions for which `kept` holds. Returns `None` if there are none.
    pub fn new(bytes: [u8; Self::LENGTH], kept: impl Fn(usize) -> bool) -> Option<Self> {
        let mask = u128::from_be_bytes(std::array::from_fn(|at| if kept(at) { 0xff } else { 0 }));
        (mask != 0).then(|| Self { bytes: u128::from_be_bytes(bytes) & mask, mask })
    }

    pub fn matches(self, bytes: [u8; Self::LENGTH]) -> bool {
        u128::from_be_bytes(bytes) & self.mask == self.bytes
    }

    /// Returns how many bytes the pattern fixes.
    pub fn fixed_bytes(self) -> usize {
        self.mask.count_ones() as usize / 8
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut bytes = [0; Self::LENGTH];
        let mut kept = [false; Self::LENGTH];
        for (at, pair) in text.split(' ').enumerate().filter(|(_, pair)| *pair != "??") {
            *bytes.get_mut(at)? = u8::from_str_radix(pair, 16).ok()?;
            kept[at] = true;
        }
        Self::new(bytes, |at| kept[at])
    }
}

impl fmt::Display for PayloadPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let length = Self::LENGTH - self.mask.trailing_zeros() as usize / 8;
        let pairs = self.bytes.to_be_bytes().into_iter().zip(self.mask.to_be_bytes()).take(length);
        let show = |(byte, mask)| if mask == 0 { "??".into() } else { format!("{byte:02x}") };
        f.write_str(&pairs.map(show).collect::<Vec<_>>().join(" "))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json, to_value};

    use super::*;

    #[test]
    fn a_signature_reads_back_and_one_with_an_unknown_condition_does_not() {
        let form = json!({ "size": 5, "lead": "17 ?? 2a" });
        let signature: Signature = from_value(form.clone()).unwrap();
        assert_eq!(to_value(&signature).unwrap(), form);
        let sample = |data| Sample::new(([192, 0, 2, 1], 1).into(), 1).with_datagram(data);
        assert!(signature.matches(&sample(b"\x17x\x2a..")));
        assert!(
            !signature.matches(&sample(b"\x17x\x2b.."))
                && !signature.matches(&sample(b"\x17x\x2a"))
        );
        for bad in [json!({ "size": 5, "ttl": 3 }), json!({ "lead": "00 ".repeat(17).trim() })] {
            assert!(from_value::<Signature>(bad).is_err());
        }
    }
}
