//! The connections to `[admin]`: how many there may be, and for how long.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farspan_flow::{Budget, End, FlowRegistry, ServiceState, Socket};
use farspan_http::http2::ConnectionMode;
use farspan_http::server::{ServeContext, ServerStream, serve_tcp};
use farspan_model::{Party, Protocol};
use farspan_net::{BoundSockets, ReadAhead};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::AdminHandler;
use crate::node::NodePhase;
use crate::worker::Worker;

/// The limit for an untrusted request and its response together.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Past this, a new client replaces the oldest untrusted one, so that idle clients cannot keep a
/// monitor out.
const MAX_CLIENTS: usize = 256;
/// Admin requests do not count against `memory_limit`. This only sizes their buffers.
const BUDGET: usize = 1 << 30;
/// The pause after a failed accept, which most likely means that descriptors are short.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

struct Client {
    task: AbortHandle,
    handler: Arc<AdminHandler>,
}

/// Returns a future that serves until the worker has a successor.
pub fn start(
    mut bound: BoundSockets,
    worker: Arc<Worker>,
) -> std::io::Result<impl Future<Output = ()>> {
    let listener = TcpListener::from_std(bound.sockets.remove(0).into())?;
    Ok(async move {
        let mut phase = worker.node.phase.subscribe();
        tokio::select! {
            () = accept(&listener, &worker) => {}
            _ = phase.wait_for(|&phase| phase == NodePhase::Retired) => {}
        }
        drop((listener, bound));
    })
}

async fn accept(listener: &TcpListener, worker: &Arc<Worker>) {
    // A registry of their own keeps admin requests out of the node's records, counts and limits.
    let registry = FlowRegistry::new(worker.node.registry.node.clone(), Budget::new(BUDGET), drop);
    let state = registry.service_state(&"admin".into());
    let mut oldest_first = VecDeque::<Client>::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        oldest_first.retain(|client| !client.task.is_finished());
        if oldest_first.len() == MAX_CLIENTS {
            let untrusted =
                oldest_first.iter().position(|client| !client.handler.is_trusted.load(Relaxed));
            oldest_first.remove(untrusted.unwrap_or(0)).inspect(|client| client.task.abort());
        }
        let handler = Arc::new(AdminHandler { worker: worker.clone(), is_trusted: false.into() });
        let task = tokio::spawn(serve(stream, peer, handler.clone(), state.clone())).abort_handle();
        oldest_first.push_back(Client { task, handler });
    }
}

async fn serve(
    stream: TcpStream,
    peer: SocketAddr,
    handler: Arc<AdminHandler>,
    state: Arc<ServiceState>,
) {
    let Ok(socket) = stream.into_std().and_then(|stream| Socket::stream(stream.into())) else {
        return;
    };
    let _ = farspan_sys::tcp::disable_reset_on_close(socket.raw());
    let on_request = |head, stream: ServerStream| {
        stream.disable_keep_alive();
        stream.serve(head, handler.clone(), state.open(Protocol::Tcp, peer), ())
    };
    let budget = state.budget();
    let (_never_stops, is_stopping) = watch::channel(false);
    let context = ServeContext { on_request: &on_request, budget, is_stopping };
    let read_ahead = ReadAhead::new(Party::Client, budget);
    let mut connection = pin!(serve_tcp(
        End::Socket(socket),
        read_ahead,
        Some(false),
        ConnectionMode::Requests,
        context
    ));
    let is_trusted = || handler.is_trusted.load(Relaxed);
    let served = async {
        if timeout(REQUEST_TIMEOUT, &mut connection).await.is_err() && is_trusted() {
            let _ = connection.await;
        }
    };
    // What a token has opened, such as a tail, ends when a reload changes the token.
    let withdrawn = async {
        let mut token = handler.worker.admin_token.subscribe();
        while token.changed().await.is_ok() && !is_trusted() {}
    };
    tokio::select! {
        biased;
        () = withdrawn => {}
        () = served => {}
    }
}
