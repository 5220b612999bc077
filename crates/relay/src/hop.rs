//! One relay: where it is, whom it must prove to be, and what it is asked.

use anyhow::{Result, ensure};
use base64::prelude::*;
use farspan_http::proto::masque;
use farspan_http::proto::masque::{ExtendedConnect, IP_TEMPLATE, MasqueKind, UDP_TEMPLATE};
use farspan_model::{
    Authority, CaFile, CloseCode, CloseReason, HttpVersion, Party, RelayUrl, Scheme, TunnelScope,
};
use farspan_net::proto::socks;
use farspan_net::tls::TlsOriginator;
use farspan_quic::ClientTls;
use http::header::{PROXY_AUTHORIZATION, VIA};
use http::{HeaderValue, Request};

use super::Via;

pub struct RelayHop {
    pub(super) name: String,
    pub(super) url: RelayUrl,
    /// Whichever works when absent.
    pub(super) http: Option<HttpVersion>,
    pub(super) tls: Option<(TlsOriginator, ClientTls)>,
    authorization: Option<HeaderValue>,
    pub(super) socks_login: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub(super) enum TunnelTarget<'a> {
    Tcp(&'a Authority),
    Udp(&'a Authority),
    Ip { scope: &'a TunnelScope, device: &'a str },
}

impl RelayHop {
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
            let originator = TlsOriginator::new(ca, alpn)?;
            hop.tls = Some(ClientTls::new(originator.for_http3()).map(|quic| (originator, quic))?);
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
        purpose: TunnelTarget<'_>,
        via: Via<'_>,
    ) -> Result<Request<()>, CloseReason> {
        let extended = |kind: MasqueKind, path: String| {
            let request = Request::connect(format!("https://{}{path}", self.url.authority));
            request.header("capsule-protocol", "?1").extension(ExtendedConnect::from(kind))
        };
        let mut request = match purpose {
            TunnelTarget::Tcp(target) => Request::connect(target.to_string()),
            TunnelTarget::Udp(target) => extended(
                MasqueKind::Udp,
                masque::udp_path(self.url.udp_template().unwrap_or(UDP_TEMPLATE), target),
            ),
            TunnelTarget::Ip { scope, device } => extended(
                MasqueKind::Ip,
                masque::ip_path(self.url.ip_template().unwrap_or(IP_TEMPLATE), scope),
            )
            .header(masque::DEVICE_HEADER, device),
        };
        for (name, value) in via
            .iter()
            .map(|value| (VIA, value))
            .chain(self.authorization.iter().map(|value| (PROXY_AUTHORIZATION, value)))
        {
            request = request.header(name, value);
        }
        request.body(()).map_err(|error| self.relay_error(error))
    }

    /// The relay itself has failed, whatever the target would have done.
    pub(super) fn relay_error(&self, why: impl std::fmt::Display) -> CloseReason {
        CloseReason::new(CloseCode::RelayError, Party::Peer)
            .with_detail(format_args!("relay {}: {why}", self.name))
    }

    pub(super) fn refusal_error(
        &self,
        purpose: TunnelTarget<'_>,
        close_reason: CloseReason,
    ) -> CloseReason {
        let why = match purpose {
            TunnelTarget::Tcp(target) | TunnelTarget::Udp(target) => {
                format!("relay {} did not connect to {target}: {close_reason}", self.name)
            }
            TunnelTarget::Ip { .. } => {
                format!("relay {} opened no tunnel: {close_reason}", self.name)
            }
        };
        close_reason.with_detail(why)
    }
}
