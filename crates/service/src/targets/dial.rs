//! Connects to one of a pool's targets, and sends the PROXY header and TLS handshake that precede any data.

use std::net::SocketAddr;
use std::time::Duration;

use farspan_flow::{OnConnected, Permit, PumpOptions, Stream};
use farspan_model::{CloseCode, CloseReason, Party, Target};
use farspan_net::DialOptions;
use farspan_net::tls::{SecuredStream, TlsOriginator};

use super::{TargetEndpoint, TargetLease, Targets};
use crate::{EndOf, FlowInfo, FlowKind, Tcp, Udp};

/// How TCP and UDP differ in their use of a pool's target.
pub trait TargetHandshake: FlowKind {
    fn handshake(
        end: EndOf<Self>,
        targets: &Targets,
        target: &Target,
        header: &[u8],
    ) -> impl Future<Output = Result<EndOf<Self>, CloseReason>> + Send;

    /// As [`FlowKind::carry`], for a flow whose target has been leased from a pool.
    fn carry_leased(
        permit: &Permit,
        ends: [&EndOf<Self>; 2],
        options: &mut PumpOptions,
        on_connected: OnConnected<'_>,
        _lease: &TargetLease,
    ) -> impl Future<Output = Result<(), CloseReason>> + Send {
        Self::carry(permit, ends, options, on_connected)
    }
}

impl Targets {
    /// Returns an end that is ready for data. `target` is that of `endpoint`, or a later port of its range.
    pub async fn connect<K: TargetHandshake>(
        &self,
        flow: FlowInfo<'_>,
        endpoint: &TargetEndpoint,
        target: &Target,
        header: &[u8],
        timeout: Duration,
    ) -> Result<(EndOf<K>, Option<SocketAddr>), CloseReason> {
        let (end, address) = self.dial::<K>(flow, endpoint, target, timeout).await?;
        if header.is_empty() && self.originator.is_none() {
            return Ok((end, address));
        }
        let handshake = timed_handshake(target, timeout, K::handshake(end, self, target, header));
        Ok((Box::pin(handshake).await?, address))
    }

    /// Connects for HTTP/2. A target with TLS must agree to that by ALPN.
    pub async fn connect_for_http2(
        &self,
        flow: FlowInfo<'_>,
        endpoint: &TargetEndpoint,
        timeout: Duration,
    ) -> Result<(Stream, Option<SocketAddr>), CloseReason> {
        let target = &endpoint.target;
        let (end, address) = self.dial::<Tcp>(flow, endpoint, target, timeout).await?;
        let Some(originator) = self.originator.as_ref().map(TlsOriginator::for_http2) else {
            return Ok((end, address));
        };
        match timed_handshake(target, timeout, self.connect_tls(&originator, end, target)).await? {
            SecuredStream { stream, is_http2: true } => Ok((stream, address)),
            _ => Err(CloseCode::BadResponse
                .by(Party::Target)
                .with_detail(format_args!("{target} does not offer HTTP/2"))),
        }
    }

    async fn dial<K: FlowKind>(
        &self,
        flow: FlowInfo<'_>,
        endpoint: &TargetEndpoint,
        target: &Target,
        timeout: Duration,
    ) -> Result<(EndOf<K>, Option<SocketAddr>), CloseReason> {
        let options = DialOptions {
            resolved: &endpoint.addresses,
            family: endpoint.family,
            timeout,
            ..DialOptions::default()
        };
        self.connector.connect::<K>(flow, target, options).await
    }

    async fn connect_tls(
        &self,
        originator: &TlsOriginator,
        end: Stream,
        target: &Target,
    ) -> Result<SecuredStream, CloseReason> {
        let name = self.config.target_tls.as_ref().and_then(|tls| tls.name.as_ref());
        match name.or(target.authority().map(|authority| &authority.host)) {
            Some(host) => originator.connect(end, host, self.state.budget()).await,
            None => {
                Err(CloseCode::TlsError.by(Party::Node).with_detail("`target_tls` needs a `name`"))
            }
        }
    }
}

pub async fn timed_handshake<T>(
    target: &Target,
    timeout: Duration,
    handshake: impl Future<Output = Result<T, CloseReason>>,
) -> Result<T, CloseReason> {
    let timed_out = |_| {
        Err(CloseCode::HandshakeTimeout
            .by(Party::Target)
            .with_detail(format_args!("no handshake with {target} within {timeout:?}")))
    };
    tokio::time::timeout(timeout, handshake).await.unwrap_or_else(timed_out)
}

impl TargetHandshake for Tcp {
    async fn handshake(
        end: Stream,
        targets: &Targets,
        target: &Target,
        header: &[u8],
    ) -> Result<Stream, CloseReason> {
        end.write_all(Party::Target, header).await?;
        match &targets.originator {
            Some(originator) => Ok(targets.connect_tls(originator, end, target).await?.stream),
            None => Ok(end),
        }
    }
}

/// The pump puts the header before each datagram.
impl TargetHandshake for Udp {
    async fn handshake(
        end: EndOf<Self>,
        _: &Targets,
        _: &Target,
        _: &[u8],
    ) -> Result<EndOf<Self>, CloseReason> {
        Ok(end)
    }

    /// A UDP client cannot tell that its target has died, and its flow lasts while it keeps
    /// sending. So the flow is closed, and the next datagram opens one to a healthy target.
    async fn carry_leased(
        permit: &Permit,
        ends: [&EndOf<Self>; 2],
        options: &mut PumpOptions,
        on_connected: OnConnected<'_>,
        lease: &TargetLease,
    ) -> Result<(), CloseReason> {
        let _watched = lease.close_when_down(permit.handle());
        Self::carry(permit, ends, options, on_connected).await
    }
}
