//! Opening a new connection to one of an origin's targets.

use std::time::Instant;

use farspan_http::client::{Connection, MultiplexedConnection};
use farspan_http::http2::ConnectionMode;
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_service::targets::{Attempt, timed_handshake};
use farspan_service::{FlowInfo, Tcp, wait_connected};

use super::keepalive::{ConnectionMeta, OriginConnection, ReuseKey};
use super::retry::OriginRequest;
use crate::counts::SiteCounter;

impl OriginRequest<'_> {
    /// An exit reports the outcome of its dial only a round trip later. If `must_confirm`, this
    /// waits for that report, so that a request which cannot be repeated can still fail over.
    pub(super) async fn connect(
        &self,
        attempt: &Attempt,
        key: ReuseKey,
        must_confirm: bool,
    ) -> Result<OriginConnection, CloseReason> {
        let targets = &self.origin.targets;
        let endpoint = &attempt.lease.endpoint;
        let target = &endpoint.target;
        let timeout = attempt.timeout;
        let id = self.context.permit.record().id;
        let flow_info = FlowInfo {
            id,
            client: self.context.meta.client,
            server: Some(self.context.meta.connection.http.server),
            host: targets.service.claimed_host(),
            ..FlowInfo::internal(&self.site.service.name)
        };
        let (stream, address) = match key.is_http2 {
            true => targets.connect_for_http2(flow_info, endpoint, timeout).await?,
            false => targets.connect::<Tcp>(flow_info, endpoint, target, &[], timeout).await?,
        };
        if must_confirm || key.is_http2 {
            timed_handshake(target, timeout, wait_connected(&stream)).await?;
        }
        self.site.counters.add(SiteCounter::OriginConnections, 1);
        let meta = ConnectionMeta { key, address, created_at: Instant::now() };
        if !key.is_http2 {
            return Ok(OriginConnection { io: Connection::Http1(stream), meta });
        }
        let budget = self.context.permit.budget();
        let guard = targets.state.drain_guard();
        let handshake =
            MultiplexedConnection::http2(stream, ConnectionMode::Requests, budget, guard);
        let connection = timed_handshake(target, timeout, handshake).await.map_err(|_| {
            CloseCode::BadResponse
                .by(Party::Target)
                .with_detail(format_args!("{target} does not speak HTTP/2"))
        })?;
        self.origin
            .idle
            .put(OriginConnection { io: Connection::Multiplexed(connection.clone()), meta });
        Ok(OriginConnection { io: Connection::Multiplexed(connection), meta })
    }
}
