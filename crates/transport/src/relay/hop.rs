//! One relay: where it is, whom it must prove to be, and what it is asked.

use anyhow::{Result, ensure};
use base64::prelude::*;
use farspan_model::{
    Authority, CaFile, Ending, HttpVersion, Party, Reason, RelayUrl, Scheme, Scope,
};
use farspan_wire::masque::{self, Extended, IP_TEMPLATE, Kind, TEMPLATE};
use farspan_wire::socks;
use http::header::{PROXY_AUTHORIZATION, VIA};
use http::{HeaderValue, Request};

use super::Via;
use crate::carrier::ClientTls;
use crate::tls::Originator;

pub struct Hop {
    pub(super) name: String,
    pub(super) url: RelayUrl,
    /// Whichever works when absent.
    pub(super) http: Option<HttpVersion>,
    pub(super) tls: Option<(Originator, ClientTls)>,
    authorization: Option<HeaderValue>,
    pub(super) socks_login: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    Tcp(&'a Authority),
    Udp(&'a Authority),
    Ip { scope: &'a Scope, device: &'a str },
}

impl Hop {
    /// With a user in `url`, `secret` is a password, and otherwise a token.
    pub fn new(
        name: &str,
        url: &RelayUrl,
        secret: Option<&str>,
        http: Option<HttpVersion>,
        ca: Option<&CaFile>,
    ) -> Result<Self> {
        let alpn: &[&str] = match http {
            Some(HttpVersion::One) => &["http/1.1"],
            Some(HttpVersion::Two) => &["h2"],
            _ => &["h2", "http/1.1"],
        };
        let mut hop = Self {
            name: name.into(),
            url: url.clone(),
            http,
            tls: None,
            authorization: None,
            socks_login: None,
        };
        if url.scheme == Scheme::Https {
            let originator = Originator::new(ca, alpn)?;
            hop.tls = Some(originator.for_http3().map(|quic| (originator, quic))?);
        }
        match (&url.user, secret) {
            (_, None) => {}
            (user, Some(secret)) if url.scheme == Scheme::Socks5 => {
                hop.socks_login = socks::encode_login(user.as_deref().unwrap_or_default(), secret);
                ensure!(
                    hop.socks_login.is_some(),
                    "a SOCKS5 user and secret have at most 255 bytes each"
                );
            }
            (user, Some(secret)) => {
                let basic = user.as_ref().map(|user| {
                    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{secret}")))
                });
                hop.authorization =
                    basic.unwrap_or_else(|| format!("Bearer {secret}")).parse().ok();
                hop.authorization.iter_mut().for_each(|value| value.set_sensitive(true));
                ensure!(hop.authorization.is_some(), "its secret has a control character");
            }
        }
        Ok(hop)
    }

    pub(super) fn request(
        &self,
        purpose: Purpose<'_>,
        via: Via<'_>,
    ) -> Result<Request<()>, Ending> {
        let extended = |kind: Kind, path: String| {
            let request = Request::connect(format!("https://{}{path}", self.url.authority));
            request.header("capsule-protocol", "?1").extension(Extended::from(kind))
        };
        let mut request = match purpose {
            Purpose::Tcp(target) => Request::connect(target.to_string()),
            Purpose::Udp(target) => extended(
                Kind::Udp,
                masque::path(self.url.udp_template().unwrap_or(TEMPLATE), target),
            ),
            Purpose::Ip { scope, device } => extended(
                Kind::Ip,
                masque::ip_path(self.url.ip_template().unwrap_or(IP_TEMPLATE), scope),
            )
            .header(masque::DEVICE, device),
        };
        for (name, value) in via
            .iter()
            .map(|value| (VIA, value))
            .chain(self.authorization.iter().map(|value| (PROXY_AUTHORIZATION, value)))
        {
            request = request.header(name, value);
        }
        request.body(()).map_err(|error| self.failure(error))
    }

    /// The relay itself has failed, whatever the target would have done.
    pub(super) fn failure(&self, why: impl std::fmt::Display) -> Ending {
        Ending::new(Reason::RelayError, Party::Peer)
            .because(format_args!("relay {}: {why}", self.name))
    }

    pub(super) fn refusal(&self, purpose: Purpose<'_>, ending: Ending) -> Ending {
        let why = match purpose {
            Purpose::Tcp(target) | Purpose::Udp(target) => {
                format!("relay {} did not connect to {target}: {ending}", self.name)
            }
            Purpose::Ip { .. } => format!("relay {} opened no tunnel: {ending}", self.name),
        };
        ending.because(why)
    }
}
