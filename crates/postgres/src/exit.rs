//! The exit's side of the mesh: sessions, health checks and cancel requests from entry nodes, for
//! the databases that this node exposes to them.

use std::sync::Arc;

use farspan_flow::Permit;
use farspan_mesh::{IncomingFlow, Mesh};
use farspan_model::codec::Message;
use farspan_model::{NodeName, Party, Protocol};
use farspan_service::{Exit, FlowOrigin};

use crate::backend::DialVia;
use crate::connection::PgConnection;
use crate::error::SessionError;
use crate::health::report_change;
use crate::pools::{AttachRequest, PostgresPools};
use crate::proto::wire::PoolMessage;
use crate::proto::wire::request::{CancelRequest, PoolRequest, PoolRequestKind};
use crate::proto::{PoolMessageLevel, SessionSettings, digest};
use crate::session::PooledSession;

/// A request from an entry node that has yet to be answered.
struct EntryRequest {
    pools: Arc<PostgresPools>,
    exit: Arc<Exit>,
    entry: NodeName,
    request: PoolRequest,
}

/// Registers the handlers for PostgreSQL's requests with `mesh`.
pub fn serve(pools: &Arc<PostgresPools>, mesh: &Arc<Mesh>, exit: &Arc<Exit>) {
    let request_pools = pools.clone();
    let exit = exit.clone();
    mesh.serve(move |incoming| on_pool_request(request_pools.clone(), exit.clone(), incoming));
    let pools = pools.clone();
    let weak_mesh = Arc::downgrade(mesh);
    mesh.serve(move |IncomingFlow { request: CancelRequest(ticket), channel, .. }| {
        let Some(mesh) = weak_mesh.upgrade() else { return };
        let pools = pools.clone();
        tokio::spawn(async move {
            pools.cancels.cancel(ticket.into(), &mesh, &pools.budget).await;
            PgConnection::new(channel.into_stream(), Party::Client, &pools.budget).close().await;
        });
    });
}

fn on_pool_request(
    pools: Arc<PostgresPools>,
    exit: Arc<Exit>,
    incoming: IncomingFlow<PoolRequest>,
) {
    let IncomingFlow { entry, request, channel, .. } = incoming;
    let Some(target) = request.login.target.authority() else { return };
    let PoolRequest { id, ref service, client, .. } = request;
    let origin = FlowOrigin { entry: &entry, id, service, client };
    let mut permit = exit.open(origin, Protocol::Tcp, target);
    let conn = PgConnection::new(channel.into_stream(), Party::Client, &pools.budget);
    if request.kind != PoolRequestKind::Session {
        permit.discard();
    }
    let request = Box::new(EntryRequest { pools, exit, entry, request });
    permit.spawn(|permit| async move {
        if let Some(mut session) = Box::pin(request.answer(&permit, conn)).await {
            session.run(&permit).await;
        }
    });
}

impl EntryRequest {
    /// Sends the server parameters or the failure, and returns the session if the entry wants one.
    async fn answer(
        self: Box<Self>,
        permit: &Permit,
        mut conn: PgConnection,
    ) -> Option<Box<PooledSession>> {
        let Self { pools, exit, entry, request } = *self;
        let PoolRequest { service, kind, ticket, login, options, settings, .. } = request;
        let mut session_handle = None;
        let mut changes = None;
        let server_params = async {
            if let Some(target) = login.target.authority() {
                exit.admit(permit, &entry, target)?;
            }
            let service = format!("{service}@{entry}");
            let via = DialVia::Exit(exit, entry);
            if kind == PoolRequestKind::Check {
                return pools.check_login(login, via).await;
            }
            let key = digest(&[&login.encode()]);
            let settings = SessionSettings::new(settings).into();
            let request =
                AttachRequest { key, login: &login, route: "", via, service, options, settings };
            let handle = pools.attach(request)?;
            if kind == PoolRequestKind::Warm {
                changes = Some(handle.pool.changes.subscribe());
                return handle.warm(permit).await;
            }
            let server_params = handle.server_params(permit).await?;
            session_handle = Some(handle);
            Ok::<_, SessionError>(server_params)
        };
        let level = options.ttl.map_or(PoolMessageLevel::Writes, |_| PoolMessageLevel::All);
        match server_params.await {
            Ok(server_params) => {
                conn.stream.confirm_connected();
                PoolMessage::ServerParams(&server_params).put(&mut conn.output);
                if let Some(handle) = session_handle {
                    permit.record().connect = Some(permit.age());
                    return Some(PooledSession::new(conn, handle, level, ticket, &pools.cancels));
                } else if let Some(changes) = changes {
                    // A stopping node waits for the flow's task, and must not wait for this.
                    tokio::spawn(report_change(conn, changes));
                    return None;
                }
            }
            Err(failure) => {
                failure.put(level, &mut conn.output);
                permit.record().close_reason.get_or_insert(failure.close_reason().clone());
            }
        }
        conn.close().await;
        None
    }
}
