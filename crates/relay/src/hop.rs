//! One relay of a chain: its address, TLS settings and credentials, and the requests sent to it.

use anyhow::{Result, ensure};
use base64::prelude::*;
use farspan_http::proto::masque;
use farspan_http::proto::masque::{ExtendedConnect, IP_TEMPLATE, MasqueKind, UDP_TEMPLATE};
use farspan_model::{
    Authority, CloseCode, CloseReason, HttpVersion, Party, RelayUrl, Scheme, TunnelScope,
};
use farspan_net::proto::socks;
use farspan_net::tls::TlsOriginator;
use farspan_quic::ClientTls;
use http::header::{PROXY_AUTHORIZATION, VIA};
use http::{HeaderValue, Request};

use super::{RelayConfig, Via};

pub struct RelayHop {
    pub(super) name: String,
    pub(super) url: RelayUrl,
    /// `None` means the best version that works.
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
    /// `secret` is a password if the URL names a user, and otherwise a bearer token.
    pub(super) fn new(config: &RelayConfig, secret: Option<&str>) -> Result<Self> {
        let RelayConfig { name, url, http, ca, .. } = config;
        let alpn: &[&str] = match http {
            Some(HttpVersion::One) => &["http/1.1"],
            Some(HttpVersion::Two) => &["h2"],
            _ => &["h2", "http/1.1"],
        };
        let mut hop = Self {
            name: name.into(),
            url: url.clone(),
            http: *http,
            tls: None,
            authorization: None,
            socks_login: None,
        };
        if url.scheme == Scheme::Https {
            let originator = TlsOriginator::new(ca.as_ref(), alpn)?;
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
        target: TunnelTarget<'_>,
        via: Via<'_>,
    ) -> Result<Request<()>, CloseReason> {
        let extended_connect = |kind: MasqueKind, path: String| {
            let request = Request::connect(format!("https://{}{path}", self.url.authority));
            request.header("capsule-protocol", "?1").extension(ExtendedConnect::from(kind))
        };
        let mut request = match target {
            TunnelTarget::Tcp(target) => Request::connect(target.to_string()),
            TunnelTarget::Udp(target) => extended_connect(
                MasqueKind::Udp,
                masque::udp_path(self.url.udp_template().unwrap_or(UDP_TEMPLATE), target),
            ),
            TunnelTarget::Ip { scope, device } => extended_connect(
                MasqueKind::Ip,
                masque::ip_path(self.url.ip_template().unwrap_or(IP_TEMPLATE), scope),
            )
            .header(masque::DEVICE_HEADER, device),
        };
        for value in via {
            request = request.header(VIA, value);
        }
        if let Some(value) = &self.authorization {
            request = request.header(PROXY_AUTHORIZATION, value);
        }
        request.body(()).map_err(|error| self.relay_error(error))
    }

    /// A failure of the relay itself, for which the target is not to blame.
    pub(super) fn relay_error(&self, detail: impl std::fmt::Display) -> CloseReason {
        CloseReason::new(CloseCode::RelayError, Party::Peer)
            .with_detail(format_args!("relay {}: {detail}", self.name))
    }

    pub(super) fn refusal_error(
        &self,
        target: TunnelTarget<'_>,
        close_reason: CloseReason,
    ) -> CloseReason {
        let detail = match target {
            TunnelTarget::Tcp(target) | TunnelTarget::Udp(target) => {
                format!("relay {} did not connect to {target}: {close_reason}", self.name)
            }
            TunnelTarget::Ip { .. } => {
                format!("relay {} opened no tunnel: {close_reason}", self.name)
            }
        };
        close_reason.with_detail(detail)
    }
}
