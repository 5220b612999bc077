//! Reaching one of the targets, and what is said to it before any client's data.

use std::net::SocketAddr;
use std::time::Duration;

use farspan_flow::{OnConnected, Permit, PumpOptions, Stream};
use farspan_model::{CloseCode, CloseReason, Party, Target};
use farspan_net::DialOptions;
use farspan_net::tls::{SecuredStream, TlsOriginator};
use tokio::time::timeout;

use super::{TargetEndpoint, TargetLease, Targets};
use crate::{EndOf, FlowInfo, FlowKind, Tcp, Udp};

/// What is said to a target before the client's data, and how long a flow stays with it.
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
        terms: &mut PumpOptions,
        on_reached: OnConnected<'_>,
        _lease: &TargetLease,
    ) -> impl Future<Output = Result<(), CloseReason>> + Send {
        Self::carry(permit, ends, terms, on_reached)
    }
}

impl Targets {
    /// An end at `target`, which is `place`'s or a port further on, that is ready for data.
    pub async fn connect<K: TargetHandshake>(
        &self,
        flow_info: FlowInfo<'_>,
        place: &TargetEndpoint,
        target: &Target,
        header: &[u8],
        patience: Duration,
    ) -> Result<(EndOf<K>, Option<SocketAddr>), CloseReason> {
        let (end, address) = self.dial::<K>(flow_info, place, target, patience).await?;
        if header.is_empty() && self.originator.is_none() {
            return Ok((end, address));
        }
        Ok((
            Box::pin(timed_handshake(target, patience, K::handshake(end, self, target, header)))
                .await?,
            address,
        ))
    }

    /// The same for a target that is to be spoken to by HTTP/2, which with TLS it must agree to.
    pub async fn connect_for_http2(
        &self,
        flow_info: FlowInfo<'_>,
        place: &TargetEndpoint,
        patience: Duration,
    ) -> Result<(Stream, Option<SocketAddr>), CloseReason> {
        let target = &place.target;
        let (end, address) = self.dial::<Tcp>(flow_info, place, &place.target, patience).await?;
        let Some(originator) = self.originator.as_ref().map(TlsOriginator::for_http2) else {
            return Ok((end, address));
        };
        match timed_handshake(target, patience, self.connect_tls(&originator, end, target)).await? {
            SecuredStream { stream, is_http2: true } => Ok((stream, address)),
            _ => Err(CloseReason::new(CloseCode::BadResponse, Party::Target)
                .with_detail(format_args!("{target} does not offer HTTP/2"))),
        }
    }

    async fn dial<K: FlowKind>(
        &self,
        flow_info: FlowInfo<'_>,
        place: &TargetEndpoint,
        target: &Target,
        timeout: Duration,
    ) -> Result<(EndOf<K>, Option<SocketAddr>), CloseReason> {
        let dial_options = DialOptions {
            resolved: &place.addresses,
            family: place.family,
            timeout,
            ..DialOptions::default()
        };
        self.connector.connect::<K>(flow_info, target, dial_options).await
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
            None => Err(CloseReason::new(CloseCode::TlsError, Party::Node)
                .with_detail("`target_tls` needs a `name`")),
        }
    }
}

pub async fn timed_handshake<T>(
    target: &Target,
    patience: Duration,
    steps: impl Future<Output = Result<T, CloseReason>>,
) -> Result<T, CloseReason> {
    let late = |_| {
        Err(CloseReason::new(CloseCode::HandshakeTimeout, Party::Target)
            .with_detail(format_args!("no handshake with {target} within {patience:?}")))
    };
    timeout(patience, steps).await.unwrap_or_else(late)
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
        terms: &mut PumpOptions,
        on_reached: OnConnected<'_>,
        lease: &TargetLease,
    ) -> Result<(), CloseReason> {
        let _watched = lease.close_when_down(permit.handle());
        Self::carry(permit, ends, terms, on_reached).await
    }
}
