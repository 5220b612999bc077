//! Connects to one address, from a service's pool of source addresses.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farspan_flow::{Socket, close_reason_for};
use farspan_model::{CloseCode, CloseReason, Party, Protocol, SourceAddress, Uplink};
use farspan_sys::{Errno, egress};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// A Unix listener whose backlog is full cannot be waited on, so it is retried at this interval.
const UNIX_RETRY: Duration = Duration::from_millis(5);

/// Finding that a source has no free port takes hundreds of system calls, so the result is cached
/// for this long.
const EXHAUSTED_TTL: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Egress {
    sources: Vec<SourceAddress>,
    mptcp: bool,
    /// The interface that TCP connections must leave by.
    interface: Option<Arc<str>>,
    next_source: AtomicUsize,
    /// When each set of ports was last found to be all in use.
    exhausted: Mutex<BTreeMap<PortSet, Instant>>,
}

/// The ports of one source towards one destination.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct PortSet {
    protocol: Protocol,
    source_index: usize,
    destination: SocketAddr,
}

impl Egress {
    /// With no `sources`, the kernel chooses the source address.
    pub const fn new(sources: Vec<SourceAddress>, mptcp: bool) -> Self {
        Self {
            sources,
            mptcp,
            interface: None,
            next_source: AtomicUsize::new(0),
            exhausted: Mutex::new(BTreeMap::new()),
        }
    }

    /// For TCP connections that leave by `uplink`.
    pub fn by_uplink(uplink: Option<&Uplink>) -> Self {
        let any = Self::new(Vec::new(), false);
        match uplink {
            Some(Uplink::Interface(name)) => Self { interface: Some(name.clone()), ..any },
            Some(&Uplink::Address(ip)) => {
                Self { sources: vec![SourceAddress { ip, ports: None }], ..any }
            }
            None => any,
        }
    }

    pub(crate) async fn tcp(&self, address: SocketAddr) -> Result<Socket, CloseReason> {
        let socket = self.open(Protocol::Tcp, address, |source| {
            Socket::stream(match &self.interface {
                Some(interface) => egress::tcp_by_interface(address, interface)?,
                None => egress::tcp(address, source, self.mptcp)?,
            })
        })?;
        // A failed attempt shows as a hang-up, so success needs no system call to confirm it.
        let hung_up =
            poll_fn(|cx| socket.poll_writable(cx).map_ok(|guard| guard.ready().is_write_closed()))
                .await;
        match hung_up.and_then(|hung_up| if hung_up { socket.raw().take_error() } else { Ok(None) })
        {
            Ok(Some(error)) | Err(error) => Err(connect_error(address, &error)),
            Ok(None) => Ok(socket),
        }
    }

    pub(crate) fn udp(
        &self,
        address: SocketAddr,
        dont_fragment: bool,
    ) -> Result<Socket, CloseReason> {
        self.open(Protocol::Udp, address, |source| {
            let socket = egress::udp(address, source)?;
            if dont_fragment {
                farspan_sys::udp::set_dont_fragment(&socket)?;
            }
            Socket::reader(socket)
        })
    }

    /// Takes over from another worker's socket between these two addresses.
    pub fn udp_takeover(
        &self,
        local: SocketAddr,
        address: SocketAddr,
    ) -> Result<Socket, CloseReason> {
        let socket = egress::udp_takeover(local, address, !self.sources.is_empty());
        socket.and_then(Socket::reader).map_err(|error| connect_error(address, &error))
    }

    pub async fn unix(path: &Path, timeout: Duration) -> Result<Socket, CloseReason> {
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
            return Err(connect_error(format_args!("unix:{}", path.display()), &error));
        }
    }

    /// Opens a socket from the next source in turn, and skips any that has no free port.
    fn open(
        &self,
        protocol: Protocol,
        address: SocketAddr,
        open: impl Fn(Option<&SourceAddress>) -> io::Result<Socket>,
    ) -> Result<Socket, CloseReason> {
        if self.sources.is_empty() {
            // `connect` returns this error both for a lack of ports and for a lack of a source
            // address. A UDP socket fails in the same way only in the second case.
            let lacks_address =
                |error: &io::Error| Errno::from_io_error(error) == Some(Errno::ADDRNOTAVAIL);
            return open(None).map_err(|error| {
                match lacks_address(&error)
                    && egress::udp(address, None).is_err_and(|error| lacks_address(&error))
                {
                    true => connect_error(address, &Errno::NETUNREACH.into()),
                    false => connect_error(address, &error),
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
        let start = self.next_source.fetch_add(1, Relaxed) % count.max(1);
        for (source_index, source) in usable.cycle().skip(start).take(count) {
            let key = PortSet { protocol, source_index, destination: address };
            if self
                .exhausted
                .lock()
                .get(&key)
                .is_some_and(|found_at| found_at.elapsed() < EXHAUSTED_TTL)
            {
                refusal = Some(connect_error(address, &Errno::ADDRNOTAVAIL.into()));
                continue;
            }
            match open(Some(source)).map_err(|error| connect_error(address, &error)) {
                Err(reason) if reason.code == CloseCode::OutOfPorts => {
                    let mut exhausted = self.exhausted.lock();
                    exhausted.retain(|_, found_at| found_at.elapsed() < EXHAUSTED_TTL);
                    exhausted.insert(key, Instant::now());
                    refusal = Some(reason)
                }
                result => return result,
            }
        }
        Err(refusal.unwrap_or_else(|| {
            CloseCode::Unreachable
                .by(Party::Node)
                .with_detail(format_args!("`source` has no address of the family of {address}"))
        }))
    }
}

fn connect_error(target: impl std::fmt::Display, error: &io::Error) -> CloseReason {
    close_reason_for(error, Party::Target)
        .with_detail(format_args!("cannot connect to {target}: {error}"))
}
