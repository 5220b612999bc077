//! A supervisor's side of one worker: its process, its desk and its lines.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use farspan_net::SocketStore;
use farspan_sys::Errno;
use parking_lot::Mutex;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::Command;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::file_broker::FileBroker;
use super::protocol::{
    SupervisorRequest, WorkerCommand, WorkerEvent, WorkerInit, recv_with_fds, send_with_fds,
};

/// Packets that wait for a draining worker. The kernel lowers it to `net.core.wmem_max`.
const PACKET_BUFFER: usize = 4 << 20;
/// For the last words of a worker that has exited, should something else hold its lines open.
const EXIT_READ_TIMEOUT: Duration = Duration::from_millis(100);

/// Dropping it kills the worker.
pub(super) struct WorkerProcess {
    pub pid: u32,
    pub generation: u64,
    /// Where later workers pass its QUIC packets.
    pub packet_socket: Arc<UnixDatagram>,
    commands: OwnedWriteHalf,
    _kill_on_drop: oneshot::Sender<()>,
}

/// What outlasts each worker.
pub(super) struct FdStore {
    pub sockets: SocketStore,
    /// Names, and a descriptor for each: the links that keep XDP attached.
    pub named_fds: (Vec<String>, Vec<OwnedFd>),
}

pub(super) enum ProcessEvent {
    Message(WorkerEvent),
    Exited(io::Result<ExitStatus>),
}

impl WorkerProcess {
    /// `elders` are the inlets of the generations in `welcome`.
    pub fn spawn(
        mut command: Command,
        welcome: WorkerInit,
        elders: Vec<Arc<UnixDatagram>>,
        holdings: Arc<Mutex<FdStore>>,
        porter: FileBroker,
        news: mpsc::Sender<(u32, ProcessEvent)>,
    ) -> io::Result<Self> {
        let (desk, their_desk) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        let (lines, their_lines) = UnixStream::pair()?;
        let (inlet, their_inlet) = UnixDatagram::pair()?;
        lines.set_nonblocking(true)?;
        [&inlet, &their_inlet].into_iter().try_for_each(|end| end.set_nonblocking(true))?;
        SockRef::from(&inlet).set_send_buffer_size(PACKET_BUFFER)?;
        let process = command
            .stdin(OwnedFd::from(their_desk))
            .stdout(OwnedFd::from(their_lines))
            .kill_on_drop(true)
            .spawn()?;
        let pid = process.id().unwrap_or(0);
        let generation = welcome.generation;
        let inlets = [their_inlet.into()].into_iter().chain(elders).collect();
        std::thread::Builder::new()
            .name("desk".into())
            .spawn(move || serve_requests(&desk, pid, &welcome, inlets, &holdings, porter))?;
        let (events, commands) = tokio::net::UnixStream::from_std(lines)?.into_split();
        let (lifeline, cut) = oneshot::channel();
        tokio::spawn(watch(process, pid, events, cut, news));
        Ok(Self { pid, generation, packet_socket: inlet.into(), commands, _kill_on_drop: lifeline })
    }

    pub async fn send(&mut self, order: &WorkerCommand) {
        super::send_line(&mut self.commands, order).await;
    }
}

/// Reports what the worker says, and last of all that it has exited.
async fn watch(
    mut process: tokio::process::Child,
    pid: u32,
    events: OwnedReadHalf,
    cut: oneshot::Receiver<()>,
    news: mpsc::Sender<(u32, ProcessEvent)>,
) {
    let mut listen = std::pin::pin!(async {
        let mut lines = BufReader::new(events).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            if let Ok(event) = serde_json::from_str(&line) {
                let _ = news.send((pid, ProcessEvent::Message(event))).await;
            }
        }
    });
    let end = async {
        tokio::select! {
            status = process.wait() => return status,
            _ = cut => {}
        }
        process.kill().await?;
        process.wait().await
    };
    let mut end = std::pin::pin!(end);
    let status = tokio::select! {
        () = &mut listen => end.await,
        status = &mut end => {
            let _ = timeout(EXIT_READ_TIMEOUT, listen).await;
            status
        }
    };
    let _ = news.send((pid, ProcessEvent::Exited(status))).await;
}

/// Runs errands until the worker has gone.
fn serve_requests(
    desk: &Socket,
    pid: u32,
    welcome: &WorkerInit,
    mut inlets: Vec<Arc<UnixDatagram>>,
    holdings: &Mutex<FdStore>,
    mut porter: FileBroker,
) {
    porter.load_references();
    let reply = |outcome: Result<&[Socket], String>| {
        send_with_fds(desk, &outcome.as_ref().map(drop), outcome.as_ref().unwrap_or(&&[][..]))
    };
    loop {
        let sent = match recv_with_fds(desk) {
            // The inlet must close with its worker, for the others to learn of that.
            Ok((SupervisorRequest::Hello, _)) => {
                send_with_fds(desk, &Ok::<_, String>(welcome), &std::mem::take(&mut inlets))
            }
            Ok((SupervisorRequest::Bind { spot: listen_key, count }, _)) => {
                // The lock is not held while sending, which a stopped worker could make last.
                let copies =
                    holdings.lock().sockets.bind(pid, &listen_key, count).and_then(|all| {
                        all.iter().map(Socket::try_clone).collect::<io::Result<Vec<_>>>()
                    });
                reply(copies.as_deref().map_err(ToString::to_string))
            }
            Ok((SupervisorRequest::Release { spot: listen_key }, _)) => {
                holdings.lock().sockets.release(pid, &listen_key);
                reply(Ok(&[]))
            }
            Ok((SupervisorRequest::Keep { names }, descriptors)) => {
                holdings.lock().named_fds = (names, descriptors);
                reply(Ok(&[]))
            }
            Ok((SupervisorRequest::Kept, _)) => {
                let copy = |(names, all): &(Vec<String>, Vec<OwnedFd>)| {
                    (
                        names.clone(),
                        all.iter().map(OwnedFd::try_clone).collect::<io::Result<Vec<_>>>(),
                    )
                };
                let (names, copies) = copy(&holdings.lock().named_fds);
                send_with_fds(desk, &Ok::<_, String>(names), &copies.unwrap_or_default())
            }
            Ok((SupervisorRequest::Open { wish }, _)) => {
                let file = porter.open(&wish);
                let errno = file
                    .as_ref()
                    .err()
                    .map(|error| error.raw_os_error().unwrap_or(Errno::INVAL.raw_os_error()));
                send_with_fds(desk, &Ok::<_, String>(errno), file.ok().as_slice())
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                reply(Err("the supervisor is too old for this; restart the node".into()))
            }
            Err(error) => Err(error),
        };
        if sent.is_err() {
            return;
        }
    }
}
