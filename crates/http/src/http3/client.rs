//! The HTTP/3 client, which opens tunnels at a proxy.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use farspan_flow::{Budget, Datagrams, DrainGuard, End};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_quic::{ClientTls, Disconnect};
use http::{Request, Response};
use noq_proto::VarInt;
use tokio::time::timeout;

use super::channel::Http3Stream;
use super::driver::Http3Driver;
use super::session::Http3Session;
use super::{INITIAL_MTU, transport_config};
use crate::Tunnel;
use crate::client::TunnelError;
use crate::proto::h3::{self, Side};
use crate::proto::masque::ExtendedConnect;

/// A connection's packets must be this much larger for each connection that runs inside it.
const NESTING_OVERHEAD: u16 = 48;
/// While a request waits, its connection is given up if the server acknowledges nothing for this
/// long plus four round trips.
const ACK_TIMEOUT: Duration = Duration::from_secs(2);

/// A connection to a proxy. It closes once this has been dropped and its tunnels have ended.
pub struct Http3Client(Arc<Http3Session>);

impl Http3Client {
    /// Returns once the server's settings have come. `nested` more connections will run inside
    /// this one. It keeps `guard` until it closes.
    pub async fn handshake(
        end: Datagrams,
        server_name: &str,
        tls: &ClientTls,
        nested: usize,
        budget: &Budget,
        guard: DrainGuard,
    ) -> Result<Self, CloseReason> {
        let mut config = transport_config(INITIAL_MTU + NESTING_OVERHEAD * nested as u16, budget);
        config.max_concurrent_bidi_streams(VarInt::from_u32(0));
        let mut connection = farspan_quic::dial_through(end, server_name, (tls, config), budget)
            .map_err(relay_error)?;
        let mut driver = Http3Driver::new(Side::Client, budget);
        let client = Self(driver.session.clone());
        poll_fn(|cx| match connection.poll_drive(cx, &mut driver) {
            Poll::Pending if client.0.lock().settings.is_some() => Poll::Ready(Ok(())),
            turn => turn.map(|closed| Err(relay_error(closed))),
        })
        .await?;
        tokio::spawn(async move {
            let _guard = guard;
            let disconnect = poll_fn(|cx| connection.poll_drive(cx, &mut driver)).await;
            driver.session.lock().on_connection_lost(&disconnect);
        });
        Ok(client)
    }

    pub fn is_usable(&self) -> bool {
        !self.0.lock().is_closing
    }

    pub fn has_capacity(&self) -> bool {
        self.0.lock().has_capacity()
    }

    pub async fn open_tunnel(&self, head: Request<()>) -> Result<Tunnel, TunnelError> {
        let is_extended = head.extensions().get::<ExtendedConnect>().is_some();
        if is_extended
            && !self.0.lock().settings.is_some_and(|settings| settings.has_extended_connect)
        {
            return Err(TunnelError::no_datagrams());
        }
        let channel = Http3Stream::open(&self.0, h3::encode_request(&head), is_extended)
            .ok_or_else(|| relay_error("it takes no more requests"))?;
        let response = self.response(&channel).await?;
        match response.status().is_success() {
            true => Ok(Tunnel {
                datagrams: is_extended.then(|| channel.handle()),
                stream: End::Boxed(channel),
            }),
            false => Err(TunnelError::Refused(response)),
        }
    }

    /// Waits for the response while the path is alive. A proxy that is still dialling is silent too,
    /// so each wait after the first starts with a PING, which the proxy's QUIC must acknowledge.
    async fn response(&self, stream: &Http3Stream) -> Result<Box<Response<()>>, CloseReason> {
        loop {
            let sent_at = Instant::now();
            let ack_timeout = ACK_TIMEOUT + 4 * self.0.lock().rtt;
            if let Ok(response) = timeout(ack_timeout, stream.response()).await {
                return response;
            }
            let mut state = self.0.lock();
            if state.last_ack < sent_at {
                state.close();
                return Err(relay_error(Disconnect::TimedOut));
            }
            state.wants_ping = true;
            state.wake();
        }
    }
}

impl Drop for Http3Client {
    fn drop(&mut self) {
        self.0.lock().close();
    }
}

fn relay_error(detail: impl std::fmt::Display) -> CloseReason {
    CloseCode::RelayError.by(Party::Peer).with_detail(detail)
}
