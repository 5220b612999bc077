//! One tunnel of the client. No version of HTTP tells soon enough that a path has died, so when
//! the relay falls silent it is asked for the same addresses again, which it must answer.

use std::convert::Infallible;
use std::future::pending;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use farspan_flow::{Permit, PumpOptions};
use farspan_http::MasqueTunnel;
use farspan_http::proto::connect_ip::{AssignedAddress, IpCapsule};
use farspan_model::{CloseCode, CloseReason, HttpVersion, Party, Protocol, Record, Target};
use farspan_net::CONNECT_TIMEOUT;
use farspan_relay::RelayChain;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::VpnClient;
use crate::tun::TunEndpoint;

const TICK: Duration = Duration::from_millis(500);
const REPORT_DEBOUNCE: Duration = Duration::from_millis(20);
/// The silence after which the relay is asked, while packets leave and while none do. The second
/// also keeps a NAT's mapping alive.
const BUSY_PROBE_AFTER: Duration = Duration::from_secs(2);
const IDLE_PROBE_AFTER: Duration = Duration::from_secs(25);
/// For the answer.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct VpnSession<'a> {
    client: &'a VpnClient,
    relays: &'a Arc<RelayChain>,
    http: HttpVersion,
    endpoint: TunEndpoint,
    permit: Permit,
    control: Mutex<ControlState>,
    control_received: Notify,
}

pub(super) enum TunnelExit {
    Closed(CloseReason),
    /// HTTP/3 has become possible.
    Http3Available,
}

#[derive(Default)]
struct ControlState {
    last_request: u64,
    received: u64,
    has_addresses: bool,
    /// Some relays answer no request, and are not judged by that.
    answers_requests: bool,
    /// Of this machine, which another tunnel would not mend.
    failure: Option<anyhow::Error>,
}

impl<'a> VpnSession<'a> {
    pub fn new(client: &'a VpnClient, relays: &'a Arc<RelayChain>, tunnel: MasqueTunnel) -> Self {
        let endpoint =
            TunEndpoint::new(client.device.clone(), tunnel, Party::Client, client.state.budget());
        let permit = client.state.open(Protocol::Ip, SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)));
        permit.record().target = Some(Target::Network(client.options.scope.clone().into()).into());
        *client.endpoint.lock() = Some(endpoint.clone());
        Self {
            client,
            relays,
            http: relays.version().unwrap_or(HttpVersion::One),
            endpoint,
            permit,
            control: Mutex::default(),
            control_received: Notify::new(),
        }
    }

    pub async fn run(self) -> Result<TunnelExit> {
        self.request_addresses(
            [true, false].map(|is_ipv4| AssignedAddress::unspecified(0, is_ipv4).prefix),
        );
        self.endpoint.set_filter(self.client.interface.lock().filter());
        let hear = |notice| {
            if let Err(failure) = self.on_control(notice) {
                self.control.lock().failure = Some(failure);
                self.endpoint.abort(CloseReason::new(CloseCode::IoError, Party::Node));
            }
        };
        let watch = async {
            self.endpoint.abort(
                CloseReason::new(CloseCode::RelayError, Party::Peer)
                    .with_detail(self.monitor_liveness().await),
            );
            pending().await
        };
        let outdone = async {
            if self.http == HttpVersion::Three || self.client.options.relay.http.is_some() {
                pending::<()>().await;
            }
            tokio::select! {
                () = self.relays.clone().keep_warm() => pending().await,
                () = async { while self.relays.version() != Some(HttpVersion::Three) { sleep(TICK).await } } => {}
            }
        };
        tokio::select! {
            biased;
            () = self.endpoint.run(&self.permit, PumpOptions::default(), hear) => {}
            () = watch => {} _ = self.report() => {}
            () = outdone => return Ok(TunnelExit::Http3Available),
        }
        let close_reason = self
            .permit
            .record()
            .close_reason
            .clone()
            .unwrap_or(CloseReason::new(CloseCode::Finished, Party::Target));
        let close_reason = if close_reason.detail.is_some() {
            close_reason
        } else {
            close_reason.with_detail("the relay has closed it")
        };
        self.control.lock().failure.take().map_or(Ok(TunnelExit::Closed(close_reason)), Err)
    }

    fn on_control(&self, notice: IpCapsule) -> Result<()> {
        let mut link = self.client.interface.lock();
        let mut talk = self.control.lock();
        talk.received += 1;
        self.control_received.notify_one();
        match notice {
            IpCapsule::AddressRequest(requests) => {
                self.endpoint.send_control(&IpCapsule::assign(&[], &requests))
            }
            IpCapsule::RouteAdvertisement(routes) => link.set_routes(routes)?,
            IpCapsule::AddressAssign(all) => {
                link.assign(
                    all.iter().filter(|it| !it.is_unspecified()).map(|it| it.prefix).collect(),
                )?;
                talk.answers_requests |= all.iter().any(|it| it.request_id != 0);
                talk.has_addresses = !link.addresses().is_empty();
            }
        }
        self.endpoint.set_filter(link.filter());
        Ok(())
    }

    fn request_addresses(&self, prefixes: impl IntoIterator<Item = ipnet::IpNet>) {
        let last = &mut self.control.lock().last_request;
        let requests = prefixes.into_iter().map(|prefix| {
            *last += 1;
            AssignedAddress { request_id: *last, prefix }
        });
        self.endpoint.send_control(&IpCapsule::AddressRequest(requests.collect()));
    }

    /// Tells of a change once no notice has followed it for a moment.
    async fn report(&self) -> Infallible {
        loop {
            self.control_received.notified().await;
            while timeout(REPORT_DEBOUNCE, self.control_received.notified()).await.is_ok() {}
            if self.control.lock().has_addresses {
                self.client.interface.lock().report(self.http);
            }
        }
    }

    /// Returns why the relay counts as failed.
    async fn monitor_liveness(&self) -> &'static str {
        let mut heard = Instant::now();
        let mut served = Instant::now();
        let mut asked = None::<Instant>;
        let mut received = (0, 0);
        let mut sent = 0;
        loop {
            sleep(TICK).await;
            let Record { bytes_up, bytes_down, .. } = *self.permit.record();
            let ControlState { received: notices, has_addresses, answers_requests, .. } =
                *self.control.lock();
            if received != (bytes_down, notices) {
                (received, sent, heard, asked) =
                    ((bytes_down, notices), bytes_up, Instant::now(), None);
            }
            if has_addresses {
                served = Instant::now();
            }
            let silence = if bytes_up > sent { BUSY_PROBE_AFTER } else { IDLE_PROBE_AFTER };
            if served.elapsed() > CONNECT_TIMEOUT {
                return "the relay has assigned no address that this machine can use; its pool may be full";
            } else if asked.is_some_and(|at| at.elapsed() > PROBE_TIMEOUT) {
                return "the relay has stopped answering";
            } else if asked.is_none()
                && answers_requests
                && has_addresses
                && heard.elapsed() > silence
            {
                let held = self.client.interface.lock().addresses().to_vec();
                self.request_addresses(held);
                asked = Some(Instant::now());
            }
        }
    }
}

impl Drop for VpnSession<'_> {
    fn drop(&mut self) {
        *self.client.endpoint.lock() = None;
    }
}
