//! Reaching one of the targets, and what is said to it before any client's data.

use std::net::SocketAddr;
use std::time::Duration;

use farspan_flow::{OnReached, Permit, Stream, Terms};
use farspan_model::{Ending, Party, Reason, Target};
use farspan_transport::Dialing;
use farspan_transport::tls::{Originator, Secured};
use tokio::time::timeout;

use super::{Lease, Place, Targets};
use crate::kind::{EndOf, Kind, Tcp, Udp};
use crate::route::Errand;

/// What is said to a target before the client's data, and how long a flow stays with it.
pub(crate) trait Introduced: Kind {
    fn introduce(
        end: EndOf<Self>,
        targets: &Targets,
        target: &Target,
        header: &[u8],
    ) -> impl Future<Output = Result<EndOf<Self>, Ending>> + Send;

    /// As [`Kind::carry`], for a flow whose target has been leased from a pool.
    fn carry_leased(
        permit: &Permit,
        ends: [&EndOf<Self>; 2],
        terms: &mut Terms,
        on_reached: OnReached<'_>,
        _lease: &Lease,
    ) -> impl Future<Output = Result<(), Ending>> + Send {
        Self::carry(permit, ends, terms, on_reached)
    }
}

impl Targets {
    /// An end at `target`, which is `place`'s or a port further on, that is ready for data.
    pub async fn connect<K: Introduced>(
        &self,
        errand: Errand<'_>,
        place: &Place,
        target: &Target,
        header: &[u8],
        patience: Duration,
    ) -> Result<(EndOf<K>, Option<SocketAddr>), Ending> {
        let (end, address) = self.dial::<K>(errand, place, target, patience).await?;
        if header.is_empty() && self.originator.is_none() {
            return Ok((end, address));
        }
        Ok((
            Box::pin(handshake(target, patience, K::introduce(end, self, target, header))).await?,
            address,
        ))
    }

    /// The same for a target that is to be spoken to by HTTP/2, which with TLS it must agree to.
    pub async fn connect_for_http2(
        &self,
        errand: Errand<'_>,
        place: &Place,
        patience: Duration,
    ) -> Result<(Stream, Option<SocketAddr>), Ending> {
        let (target, (end, address)) =
            (&place.target, self.dial::<Tcp>(errand, place, &place.target, patience).await?);
        let Some(originator) = self.originator.as_ref().map(Originator::for_http2) else {
            return Ok((end, address));
        };
        match handshake(target, patience, self.secure(&originator, end, target)).await? {
            Secured { stream, is_http2: true } => Ok((stream, address)),
            _ => Err(Ending::new(Reason::BadResponse, Party::Target)
                .because(format_args!("{target} does not offer HTTP/2"))),
        }
    }

    async fn dial<K: Kind>(
        &self,
        errand: Errand<'_>,
        place: &Place,
        target: &Target,
        timeout: Duration,
    ) -> Result<(EndOf<K>, Option<SocketAddr>), Ending> {
        let dialing = Dialing {
            known: &place.addresses,
            family: place.family,
            timeout,
            ..Dialing::default()
        };
        self.way_out.reach::<K>(errand, target, dialing).await
    }

    async fn secure(
        &self,
        originator: &Originator,
        end: Stream,
        target: &Target,
    ) -> Result<Secured, Ending> {
        let name = self.plan.target_tls.as_ref().and_then(|tls| tls.name.as_ref());
        match name.or(target.authority().map(|authority| &authority.host)) {
            Some(host) => originator.connect(end, host, self.account.budget()).await,
            None => {
                Err(Ending::new(Reason::TlsError, Party::Node)
                    .because("`target_tls` needs a `name`"))
            }
        }
    }
}

pub(crate) async fn handshake<T>(
    target: &Target,
    patience: Duration,
    steps: impl Future<Output = Result<T, Ending>>,
) -> Result<T, Ending> {
    let late = |_| {
        Err(Ending::new(Reason::HandshakeTimeout, Party::Target)
            .because(format_args!("no handshake with {target} within {patience:?}")))
    };
    timeout(patience, steps).await.unwrap_or_else(late)
}

impl Introduced for Tcp {
    async fn introduce(
        end: Stream,
        targets: &Targets,
        target: &Target,
        header: &[u8],
    ) -> Result<Stream, Ending> {
        end.write_all(Party::Target, header).await?;
        match &targets.originator {
            Some(originator) => Ok(targets.secure(originator, end, target).await?.stream),
            None => Ok(end),
        }
    }
}

/// The pump puts the header before each datagram.
impl Introduced for Udp {
    async fn introduce(
        end: EndOf<Self>,
        _: &Targets,
        _: &Target,
        _: &[u8],
    ) -> Result<EndOf<Self>, Ending> {
        Ok(end)
    }

    /// A UDP client cannot tell that its target has died, and its flow lasts while it keeps
    /// sending. So the flow is closed, and the next datagram opens one to a healthy target.
    async fn carry_leased(
        permit: &Permit,
        ends: [&EndOf<Self>; 2],
        terms: &mut Terms,
        on_reached: OnReached<'_>,
        lease: &Lease,
    ) -> Result<(), Ending> {
        let _watched = lease.close_when_down(permit.owner());
        Self::carry(permit, ends, terms, on_reached).await
    }
}
