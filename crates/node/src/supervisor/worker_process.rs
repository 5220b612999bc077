//! The supervisor's handle to one worker. It starts the process, sends it commands, and reports its
//! events and its exit.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::pin::pin;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::protocol::{WorkerCommand, WorkerEvent, recv_line, send_line};
use super::requests::{RequestServer, WorkerResources};

/// Room for the packets that wait for a draining worker. Linux caps it at `net.core.wmem_max`.
const PACKET_BUFFER: usize = 4 << 20;
/// How long to read events after a worker has exited, in case another process holds its socket open.
const EXIT_READ_TIMEOUT: Duration = Duration::from_millis(100);

/// A running worker. Dropping this kills it.
pub(super) struct WorkerProcess {
    pub pid: u32,
    pub generation: u64,
    /// The socket on which newer workers pass this one the QUIC packets of its connections.
    pub packet_socket: Arc<UnixDatagram>,
    commands: OwnedWriteHalf,
    _kill_on_drop: oneshot::Sender<()>,
}

pub(super) enum ProcessEvent {
    Message { pid: u32, event: WorkerEvent },
    Exited { pid: u32, status: io::Result<ExitStatus> },
}

impl WorkerProcess {
    pub fn spawn(
        mut command: Command,
        mut resources: WorkerResources,
        events: mpsc::Sender<ProcessEvent>,
    ) -> io::Result<Self> {
        let (request_socket, stdin) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        let (lines, stdout) = UnixStream::pair()?;
        let (packet_socket, packet_receiver) = UnixDatagram::pair()?;
        lines.set_nonblocking(true)?;
        packet_socket.set_nonblocking(true)?;
        packet_receiver.set_nonblocking(true)?;
        SockRef::from(&packet_socket).set_send_buffer_size(PACKET_BUFFER)?;
        command.stdin(OwnedFd::from(stdin)).stdout(OwnedFd::from(stdout)).kill_on_drop(true);
        let child = command.spawn()?;
        let pid = child.id().unwrap_or(0);
        let generation = resources.init.generation;

        resources.packet_sockets.insert(0, packet_receiver.into());
        let server = RequestServer { socket: request_socket, pid, resources };
        std::thread::Builder::new().name("requests".into()).spawn(move || server.run())?;

        let (reader, commands) = tokio::net::UnixStream::from_std(lines)?.into_split();
        let (_kill_on_drop, dropped) = oneshot::channel();
        tokio::spawn(watch(child, reader, dropped, events));
        Ok(Self { pid, generation, packet_socket: packet_socket.into(), commands, _kill_on_drop })
    }

    pub async fn send(&mut self, command: &WorkerCommand) {
        send_line(&mut self.commands, command).await;
    }
}

/// Reports each event of the worker, and finally its exit.
async fn watch(
    mut child: Child,
    reader: OwnedReadHalf,
    dropped: oneshot::Receiver<()>,
    events: mpsc::Sender<ProcessEvent>,
) {
    let pid = child.id().unwrap_or(0);
    let mut forward_events = pin!(async {
        let mut lines = BufReader::new(reader).lines();
        while let Some(event) = recv_line(&mut lines).await {
            let _ = events.send(ProcessEvent::Message { pid, event }).await;
        }
    });
    let mut exit = pin!(async {
        tokio::select! {
            status = child.wait() => return status,
            _ = dropped => {}
        }
        child.kill().await?;
        child.wait().await
    });
    let status = tokio::select! {
        () = &mut forward_events => exit.await,
        status = &mut exit => {
            let _ = timeout(EXIT_READ_TIMEOUT, forward_events).await;
            status
        }
    };
    let _ = events.send(ProcessEvent::Exited { pid, status }).await;
}
