//! A new connection, from its handshake to its session. The session is a [`PooledSession`] if the
//! pool is on this node, and otherwise a [`RemoteSession`] that relays to one.

use std::sync::Arc;

use farspan_flow::{Channel, Permit};
use farspan_model::{CloseReason, NodeName, Party, Protocol};
use farspan_service::targets::{Attempt, RetryState, TargetLease};

use crate::cancel::{CancelGuard, SessionLocation};
use crate::connection::PgConnection;
use crate::error::SessionError;
use crate::handshake::{self, AuthenticatedClient, ClientRequest, Handshake, NewConnection};
use crate::pool::PoolHandle;
use crate::proto::PoolMessageLevel;
use crate::proto::wire::request::{PoolRequest, PoolRequestKind};
use crate::remote::RemoteSession;
use crate::service::PostgresService;
use crate::session::PooledSession;

/// A session, with what it holds for as long as it runs.
struct Client {
    session: Session,
    _target: TargetLease,
    _cancel_key: CancelGuard<Vec<u8>, SessionLocation>,
}

enum Session {
    Local(Box<PooledSession>),
    Remote(Box<RemoteSession>),
}

/// Where a new session's pool is.
enum PoolLocation {
    Local { handle: PoolHandle, server_params: Arc<[u8]> },
    Remote { flow: PgConnection, exit: NodeName },
}

impl PostgresService {
    pub(crate) async fn serve(self: Arc<Self>, mut permit: Permit, new: Box<NewConnection>) {
        // The future is boxed so that an idle client does not carry the state of its handshake.
        let Some(mut client) = Box::pin(self.accept(&mut permit, *new)).await else { return };
        match &mut client.session {
            Session::Local(session) => session.run(&permit).await,
            Session::Remote(session) => session.run(&permit).await,
        }
    }

    /// Returns `None` if the connection has failed, or was only a cancel request.
    async fn accept(self: Arc<Self>, permit: &mut Permit, new: NewConnection) -> Option<Client> {
        let record_close = |permit: &Permit, reason: CloseReason| {
            permit.record().close_reason.get_or_insert(reason);
        };
        if let Some(socket) = new.stream.socket() {
            farspan_sys::tcp::keep_alive(socket.raw());
        }
        let handshake = handshake::run(&self, permit, new).await;
        let Handshake { mut conn, request } =
            handshake.map_err(|reason| record_close(permit, reason)).ok()?;
        let failure = match request {
            Ok(ClientRequest::Session(auth)) => match self.find_pool(permit, &auth).await {
                Ok((pool, target)) => return Some(self.start_session(conn, auth, pool, target)),
                Err(failure) => SessionError::unavailable(failure.close_reason()).or(Some(failure)),
            },
            Ok(ClientRequest::Cancel { key }) => {
                permit.discard();
                let mesh = &self.targets.connector.router.mesh;
                self.pools.cancels.cancel(key, mesh, &self.pools.budget).await;
                None
            }
            Err(failure) => Some(failure),
        };
        if let Some(failure) = failure {
            failure.put(PoolMessageLevel::None, &mut conn.output);
            record_close(permit, failure.close_reason().clone());
        }
        conn.close().await;
        None
    }

    /// Joins the pool on this node, or tries each exit in turn until a flow to one opens.
    async fn find_pool(
        &self,
        permit: &Permit,
        auth: &AuthenticatedClient,
    ) -> Result<(PoolLocation, TargetLease), SessionError> {
        let router = &self.targets.connector.router;
        let login = &auth.user.login;
        let client = permit.record().client;
        let id = permit.record().id;
        let mut retries = RetryState::default();
        loop {
            let Attempt { lease, can_retry, timeout } =
                retries.next_attempt(&self.targets, permit, client.ip())?;
            permit.record().target = Some(lease.endpoint.target.clone());
            let Some(exit) = router.exit_of(&lease.endpoint.target).cloned() else {
                let handle = self.attach(login, auth.settings.clone())?;
                let server_params = handle.server_params(permit).await?;
                permit.record().connect = Some(permit.age());
                return Ok((PoolLocation::Local { handle, server_params }, lease));
            };
            let request = PoolRequest {
                id,
                client,
                ticket: auth.ticket,
                settings: auth.settings.parameters(),
                ..self.pool_request(login, PoolRequestKind::Session)
            };
            match router.mesh.open(&exit, Protocol::Tcp, &request, timeout).await {
                Ok(flow) => {
                    let flow = PgConnection::new(flow.into_stream(), Party::Peer, permit.budget());
                    return Ok((PoolLocation::Remote { flow, exit }, lease));
                }
                Err(_) if can_retry => retries.exclude(&lease),
                Err(reason) => return Err(reason.into()),
            }
        }
    }

    fn start_session(
        &self,
        mut conn: PgConnection,
        auth: AuthenticatedClient,
        pool: PoolLocation,
        target: TargetLease,
    ) -> Client {
        let cancels = &self.pools.cancels;
        let key = auth.cancel_key.clone();
        let ticket = auth.ticket;
        let mut exit_node = None;
        conn.set_idle_timeout(self.targets.service.common.idle_timeout);
        let session = match pool {
            PoolLocation::Local { handle, server_params } => {
                auth.complete_login(&server_params, &mut conn.output);
                let level = PoolMessageLevel::None;
                Session::Local(PooledSession::new(conn, handle, level, ticket, cancels))
            }
            PoolLocation::Remote { flow, exit } => {
                exit_node = Some(exit);
                Session::Remote(RemoteSession::new(self, conn, flow, auth))
            }
        };
        let cancel_key = CancelGuard::insert(&cancels.keys, key, (ticket, exit_node));
        Client { session, _target: target, _cancel_key: cancel_key }
    }
}
