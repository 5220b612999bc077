//! Connecting to one address, from a service's pool of source addresses.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farspan_flow::{Socket, ending_for};
use farspan_model::Protocol;
use farspan_model::{Ending, Party, Reason, Source};
use farspan_sys::{Errno, egress};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// A Unix listener whose backlog is full cannot be waited on, only asked again.
const UNIX_RETRY: Duration = Duration::from_millis(5);

/// Finding that a source has no port left takes hundreds of system calls, so it is believed for this long.
const FULL_FOR: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Egress {
    sources: Vec<Source>,
    mptcp: bool,
    turn: AtomicUsize,
    /// When each source was last found full, by its protocol, its index and the destination.
    full: Mutex<BTreeMap<(Protocol, usize, SocketAddr), Instant>>,
}

impl Egress {
    /// With no `sources`, the kernel chooses.
    pub const fn new(sources: Vec<Source>, mptcp: bool) -> Self {
        Self { sources, mptcp, turn: AtomicUsize::new(0), full: Mutex::new(BTreeMap::new()) }
    }

    pub(crate) async fn tcp(&self, address: SocketAddr) -> Result<Socket, Ending> {
        let socket = self.open(Protocol::Tcp, address, |source| {
            egress::tcp(address, source, self.mptcp).and_then(Socket::stream)
        })?;
        // A failed attempt shows as a hang-up, so success needs no system call to confirm it.
        let hung_up =
            poll_fn(|cx| socket.poll_writable(cx).map_ok(|it| it.ready().is_write_closed())).await;
        match hung_up.and_then(|hung_up| if hung_up { socket.raw().take_error() } else { Ok(None) })
        {
            Ok(Some(error)) | Err(error) => Err(failure(address, &error)),
            Ok(None) => Ok(socket),
        }
    }

    pub(crate) fn udp(&self, address: SocketAddr, is_unfragmented: bool) -> Result<Socket, Ending> {
        self.open(Protocol::Udp, address, |source| {
            let socket = egress::udp(address, source)?;
            if is_unfragmented {
                farspan_sys::udp::forbid_fragments(&socket)?;
            }
            Socket::reader(socket)
        })
    }

    /// Takes over from another worker's socket between these two addresses.
    pub fn udp_twin(&self, local: SocketAddr, address: SocketAddr) -> Result<Socket, Ending> {
        let socket = egress::udp_twin(local, address, !self.sources.is_empty());
        socket.and_then(Socket::reader).map_err(|error| failure(address, &error))
    }

    pub async fn unix(path: &Path, timeout: Duration) -> Result<Socket, Ending> {
        let deadline = Instant::now() + timeout;
        loop {
            let error = match egress::unix(path).and_then(Socket::stream) {
                Ok(socket) => return Ok(socket),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => error,
                Err(_) if Instant::now() >= deadline => Errno::TIMEDOUT.into(),
                Err(_) => {
                    sleep(UNIX_RETRY).await;
                    continue;
                }
            };
            return Err(failure(format_args!("unix:{}", path.display()), &error));
        }
    }

    /// Uses the sources in turn, and passes over one that has no port left.
    fn open(
        &self,
        protocol: Protocol,
        address: SocketAddr,
        open: impl Fn(Option<&Source>) -> io::Result<Socket>,
    ) -> Result<Socket, Ending> {
        if self.sources.is_empty() {
            // `connect` also says this where the machine has no address to send from.
            let is_spent =
                |error: &io::Error| Errno::from_io_error(error) == Some(Errno::ADDRNOTAVAIL);
            return open(None).map_err(|error| {
                match is_spent(&error) && egress::udp(address, None).is_err_and(|it| is_spent(&it))
                {
                    true => failure(address, &Errno::NETUNREACH.into()),
                    false => failure(address, &error),
                }
            });
        }
        let usable = self
            .sources
            .iter()
            .enumerate()
            .filter(|(_, source)| source.ip.is_ipv4() == address.is_ipv4());
        let count = usable.clone().count();
        let mut refusal = None;
        for (index, source) in
            usable.cycle().skip(self.turn.fetch_add(1, Relaxed) % count.max(1)).take(count)
        {
            let key = (protocol, index, address);
            if self.full.lock().get(&key).is_some_and(|found| found.elapsed() < FULL_FOR) {
                refusal = Some(failure(address, &Errno::ADDRNOTAVAIL.into()));
                continue;
            }
            match open(Some(source)).map_err(|error| failure(address, &error)) {
                Err(ending) if ending.reason == Reason::OutOfPorts => {
                    let mut full = self.full.lock();
                    full.retain(|_, found| found.elapsed() < FULL_FOR);
                    full.insert(key, Instant::now());
                    refusal = Some(ending)
                }
                outcome => return outcome,
            }
        }
        Err(refusal.unwrap_or_else(|| {
            Ending::new(Reason::Unreachable, Party::Node)
                .because(format_args!("`source` has no address of the family of {address}"))
        }))
    }
}

fn failure(target: impl std::fmt::Display, error: &io::Error) -> Ending {
    ending_for(error, Party::Target).because(format_args!("cannot connect to {target}: {error}"))
}
