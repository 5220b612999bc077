//! Runs a [`Prober`] on the socket of an outgoing connection. A NAT that keeps one public port for
//! that socket then lets the probed node through, so one of the two can dial the other.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_sys::udp;
use tokio::sync::mpsc;
use tokio::time::timeout_at;

use crate::admission::Admission;
use crate::proto::nat_probe::{AttemptId, OutgoingProbe, Probe, Prober};
use crate::{ClientSocket, QuicAcceptor, ServerTls};

/// A packet with this hop limit passes one NAT, and expires at the next router.
const SHORT_RANGE: i32 = 2;
/// The probes that may wait for an attempt's task. More are dropped, as a network could drop them.
const QUEUE: usize = 16;

/// One attempt, which gets its probes until it is dropped.
pub struct HolePunch {
    socket: ClientSocket,
    attempt: AttemptId,
    arrivals: mpsc::Receiver<Arrival>,
    prober: Option<Prober>,
    admission: Option<Arc<Admission>>,
}

/// The attempts that run on one socket.
#[derive(Default)]
pub struct ProbeReceivers(Vec<ProbeReceiver>);

struct ProbeReceiver {
    attempt: AttemptId,
    sender: mpsc::Sender<Arrival>,
}

struct Arrival {
    from: SocketAddr,
    probe: Probe,
}

impl HolePunch {
    /// The attempt must run on the runtime of `socket`.
    pub fn new(socket: ClientSocket, attempt: AttemptId) -> Self {
        let (sender, arrivals) = mpsc::channel(QUEUE);
        socket.socket.state.lock().probe_receivers.0.push(ProbeReceiver { attempt, sender });
        Self { socket, attempt, arrivals, prober: None, admission: None }
    }

    /// Makes the socket accept connections for as long as this attempt lasts.
    pub fn accept_connections(&mut self, tls: &ServerTls, acceptor: impl QuicAcceptor + 'static) {
        let mut state = self.socket.socket.state.lock();
        let admission = state.admission.upgrade().unwrap_or_else(|| {
            let mut admission = Admission::new(tls, acceptor);
            admission.always_retries = true;
            admission.into()
        });
        state.admission = Arc::downgrade(&admission);
        state.endpoint.set_server_config(Some(tls.quic.clone().into()));
        self.admission = Some(admission);
    }

    /// Starts to probe the peer's `addresses`. The peer starts within `skew` of this.
    pub fn start(&mut self, addresses: &[SocketAddr], skew: Duration) {
        let challenges = std::array::from_fn(|_| farspan_net::random());
        self.prober = Some(Prober::new(Instant::now(), self.attempt, addresses, skew, challenges));
    }

    /// Sends and answers probes until an address has proved to work, or until `deadline`.
    pub async fn next_address(&mut self, deadline: Instant) -> Option<SocketAddr> {
        let prober = self.prober.as_mut()?;
        while Instant::now() < deadline {
            while let Some(probe) = prober.poll_transmit(Instant::now()) {
                send(&self.socket, probe);
            }
            let wake_at = prober.next_round().map_or(deadline, |round| round.min(deadline));
            if let Ok(Some(Arrival { from, probe })) =
                timeout_at(wake_at.into(), self.arrivals.recv()).await
                && prober.on_probe(from, probe)
            {
                return Some(from);
            }
        }
        None
    }
}

impl Drop for HolePunch {
    fn drop(&mut self) {
        self.arrivals.close();
        self.admission = None;
        let mut state = self.socket.socket.state.lock();
        state.probe_receivers.0.retain(|receiver| !receiver.sender.is_closed());
        if state.admission.strong_count() == 0 {
            state.endpoint.set_server_config(None);
        }
    }
}

impl ProbeReceivers {
    /// Returns whether `packet` is a probe of one of the attempts, which then has it.
    pub fn deliver(&self, from: SocketAddr, packet: &[u8]) -> bool {
        self.0.iter().any(|receiver| {
            let probe = Probe::decode(packet).filter(|probe| probe.attempt == receiver.attempt);
            probe.inspect(|&probe| _ = receiver.sender.try_send(Arrival { from, probe })).is_some()
        })
    }
}

/// A probe that cannot be sent is lost like any other.
fn send(socket: &ClientSocket, OutgoingProbe { to, probe, is_short_range }: OutgoingProbe) {
    let Some(udp) = socket.socket.unconnected() else { return };
    // Connections send under this lock, so none of their packets gets the short range.
    let _state = socket.socket.state.lock();
    let _ = match is_short_range {
        true => udp::send_with_hop_limit(udp, to, &probe.encode(), SHORT_RANGE),
        false => udp.send_to(&probe.encode(), &to.into()).map(drop),
    };
}
