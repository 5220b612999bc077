//! A supervisor's side of one worker: its process, its desk and its lines.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use farspan_sys::Errno;
use farspan_transport::Depot;
use parking_lot::Mutex;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::Command;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::porter::Porter;
use super::protocol::{Errand, Event, Order, Welcome, collect, post};

/// Packets that wait for a draining worker. The kernel lowers it to `net.core.wmem_max`.
const INLET_BUFFER: usize = 4 << 20;
/// For the last words of a worker that has exited, should something else hold its lines open.
const LAST_WORDS: Duration = Duration::from_millis(100);

/// Dropping it kills the worker.
pub(super) struct Child {
    pub pid: u32,
    pub generation: u64,
    /// Where later workers pass its QUIC packets.
    pub inlet: Arc<UnixDatagram>,
    orders: OwnedWriteHalf,
    _lifeline: oneshot::Sender<()>,
}

/// What outlasts each worker.
pub(super) struct Holdings {
    pub depot: Depot,
    /// Names, and a descriptor for each: the links that keep XDP attached.
    pub kept: (Vec<String>, Vec<OwnedFd>),
}

pub(super) enum News {
    Said(Event),
    Exited(io::Result<ExitStatus>),
}

impl Child {
    /// `elders` are the inlets of the generations in `welcome`.
    pub fn spawn(
        mut command: Command,
        welcome: Welcome,
        elders: Vec<Arc<UnixDatagram>>,
        holdings: Arc<Mutex<Holdings>>,
        porter: Porter,
        news: mpsc::Sender<(u32, News)>,
    ) -> io::Result<Self> {
        let (desk, their_desk) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
        let ((lines, their_lines), (inlet, their_inlet)) =
            (UnixStream::pair()?, UnixDatagram::pair()?);
        lines.set_nonblocking(true)?;
        [&inlet, &their_inlet].into_iter().try_for_each(|end| end.set_nonblocking(true))?;
        SockRef::from(&inlet).set_send_buffer_size(INLET_BUFFER)?;
        let process = command
            .stdin(OwnedFd::from(their_desk))
            .stdout(OwnedFd::from(their_lines))
            .kill_on_drop(true)
            .spawn()?;
        let (pid, generation) = (process.id().unwrap_or(0), welcome.generation);
        let inlets = [their_inlet.into()].into_iter().chain(elders).collect();
        std::thread::Builder::new()
            .name("desk".into())
            .spawn(move || serve_desk(&desk, pid, &welcome, inlets, &holdings, porter))?;
        let ((events, orders), (lifeline, cut)) =
            (tokio::net::UnixStream::from_std(lines)?.into_split(), oneshot::channel());
        tokio::spawn(watch(process, pid, events, cut, news));
        Ok(Self { pid, generation, inlet: inlet.into(), orders, _lifeline: lifeline })
    }

    pub async fn order(&mut self, order: &Order) {
        super::send_line(&mut self.orders, order).await;
    }
}

/// Reports what the worker says, and last of all that it has exited.
async fn watch(
    mut process: tokio::process::Child,
    pid: u32,
    events: OwnedReadHalf,
    cut: oneshot::Receiver<()>,
    news: mpsc::Sender<(u32, News)>,
) {
    let mut listen = std::pin::pin!(async {
        let mut lines = BufReader::new(events).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            if let Ok(event) = serde_json::from_str(&line) {
                let _ = news.send((pid, News::Said(event))).await;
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
            let _ = timeout(LAST_WORDS, listen).await;
            status
        }
    };
    let _ = news.send((pid, News::Exited(status))).await;
}

/// Runs errands until the worker has gone.
fn serve_desk(
    desk: &Socket,
    pid: u32,
    welcome: &Welcome,
    mut inlets: Vec<Arc<UnixDatagram>>,
    holdings: &Mutex<Holdings>,
    mut porter: Porter,
) {
    porter.read_file();
    let reply = |outcome: Result<&[Socket], String>| {
        post(desk, &outcome.as_ref().map(drop), outcome.as_ref().unwrap_or(&&[][..]))
    };
    loop {
        let sent = match collect(desk) {
            // The inlet must close with its worker, for the others to learn of that.
            Ok((Errand::Hello, _)) => {
                post(desk, &Ok::<_, String>(welcome), &std::mem::take(&mut inlets))
            }
            Ok((Errand::Bind { spot, count }, _)) => {
                // The lock is not held while sending, which a stopped worker could make last.
                let copies = holdings.lock().depot.bind(pid, &spot, count).and_then(|all| {
                    all.iter().map(Socket::try_clone).collect::<io::Result<Vec<_>>>()
                });
                reply(copies.as_deref().map_err(ToString::to_string))
            }
            Ok((Errand::Release { spot }, _)) => {
                holdings.lock().depot.release(pid, &spot);
                reply(Ok(&[]))
            }
            Ok((Errand::Keep { names }, descriptors)) => {
                holdings.lock().kept = (names, descriptors);
                reply(Ok(&[]))
            }
            Ok((Errand::Kept, _)) => {
                let copy = |(names, all): &(Vec<String>, Vec<OwnedFd>)| {
                    (
                        names.clone(),
                        all.iter().map(OwnedFd::try_clone).collect::<io::Result<Vec<_>>>(),
                    )
                };
                let (names, copies) = copy(&holdings.lock().kept);
                post(desk, &Ok::<_, String>(names), &copies.unwrap_or_default())
            }
            Ok((Errand::Open { wish }, _)) => {
                let file = porter.open(&wish);
                let errno = file
                    .as_ref()
                    .err()
                    .map(|error| error.raw_os_error().unwrap_or(Errno::INVAL.raw_os_error()));
                post(desk, &Ok::<_, String>(errno), file.ok().as_slice())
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
