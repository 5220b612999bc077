//! One tunnel of the client: it asks for addresses, applies the relay's capsules to the interface,
//! and ends when the relay closes it or stops answering.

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
use farspan_relay::RelayChain;
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::VpnClient;
use crate::proto::liveness::{Activity, Liveness, LivenessMonitor};
use crate::tun::TunEndpoint;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Addresses and routes come in separate capsules, which should lead to one report.
const REPORT_DEBOUNCE: Duration = Duration::from_millis(20);

pub(super) struct VpnSession<'a> {
    client: &'a VpnClient,
    relays: &'a Arc<RelayChain>,
    http: HttpVersion,
    endpoint: TunEndpoint,
    permit: Permit,
    control: Mutex<ControlState>,
    control_received: Notify,
}

pub(super) enum SessionEnd {
    Closed(CloseReason),
    /// The tunnel runs over TCP, and should be opened again over HTTP/3.
    Http3Available,
}

#[derive(Default)]
struct ControlState {
    last_request_id: u64,
    /// The byte counts are not kept here, but in the flow's record.
    activity: Activity,
    /// A failure to configure the device, which another tunnel would not mend.
    local_error: Option<anyhow::Error>,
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

    pub async fn run(self) -> Result<SessionEnd> {
        let any_address = |is_ipv4| AssignedAddress::unspecified(0, is_ipv4).prefix;
        self.request_addresses(&[any_address(true), any_address(false)]);
        self.endpoint.set_filter(self.client.interface.lock().filter());
        let on_control = |capsule| {
            if let Err(error) = self.on_control(capsule) {
                self.control.lock().local_error = Some(error);
                self.endpoint.abort(CloseCode::IoError.by(Party::Node));
            }
        };
        tokio::select! {
            biased;
            () = self.endpoint.run(&self.permit, PumpOptions::default(), on_control) => {}
            _ = self.monitor_liveness() => {}
            _ = self.report_changes() => {}
            () = self.http3_available() => return Ok(SessionEnd::Http3Available),
        }
        if let Some(error) = self.control.lock().local_error.take() {
            return Err(error);
        }
        let recorded = self.permit.record().close_reason.clone();
        let reason = recorded.unwrap_or(CloseCode::Finished.by(Party::Target));
        Ok(SessionEnd::Closed(match reason.detail {
            Some(_) => reason,
            None => reason.with_detail("the relay has closed it"),
        }))
    }

    fn on_control(&self, capsule: IpCapsule) -> Result<()> {
        let mut interface = self.client.interface.lock();
        let activity = &mut self.control.lock().activity;
        activity.capsules_received += 1;
        self.control_received.notify_one();
        match capsule {
            IpCapsule::AddressRequest(requests) => {
                self.endpoint.send_control(&IpCapsule::assign(&[], &requests))
            }
            IpCapsule::RouteAdvertisement(routes) => interface.set_routes(routes)?,
            IpCapsule::AddressAssign(addresses) => {
                let granted = addresses.iter().filter(|address| !address.is_unspecified());
                interface.set_addresses(granted.map(|address| address.prefix).collect())?;
                activity.answers_requests |=
                    addresses.iter().any(|address| address.request_id != 0);
                activity.has_addresses = !interface.addresses().is_empty();
            }
        }
        self.endpoint.set_filter(interface.filter());
        Ok(())
    }

    fn request_addresses(&self, prefixes: &[IpNet]) {
        let request_id = &mut self.control.lock().last_request_id;
        let requests = prefixes.iter().map(|&prefix| {
            *request_id += 1;
            AssignedAddress { request_id: *request_id, prefix }
        });
        self.endpoint.send_control(&IpCapsule::AddressRequest(requests.collect()));
    }

    async fn report_changes(&self) -> Infallible {
        loop {
            self.control_received.notified().await;
            while timeout(REPORT_DEBOUNCE, self.control_received.notified()).await.is_ok() {}
            if self.control.lock().activity.has_addresses {
                self.client.interface.lock().report(self.http);
            }
        }
    }

    /// Probes a silent relay, and aborts the tunnel if the relay is dead.
    async fn monitor_liveness(&self) -> Infallible {
        let mut monitor = LivenessMonitor::new(Instant::now());
        loop {
            sleep(POLL_INTERVAL).await;
            let Record { bytes_up: bytes_sent, bytes_down: bytes_received, .. } =
                *self.permit.record();
            let activity = Activity { bytes_sent, bytes_received, ..self.control.lock().activity };
            match monitor.poll(Instant::now(), activity) {
                Liveness::Alive => {}
                Liveness::SendProbe => {
                    self.request_addresses(self.client.interface.lock().addresses())
                }
                Liveness::Dead(detail) => {
                    let reason = CloseCode::RelayError.by(Party::Peer);
                    self.endpoint.abort(reason.with_detail(detail));
                }
            }
        }
    }

    /// Returns once the relay answers over HTTP/3, if this tunnel has had to fall back to TCP.
    async fn http3_available(&self) {
        if self.http == HttpVersion::Three || self.client.options.relay.http.is_some() {
            return pending().await;
        }
        let upgraded = async {
            while self.relays.version() != Some(HttpVersion::Three) {
                sleep(POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            () = self.relays.clone().keep_warm() => pending().await,
            () = upgraded => {}
        }
    }
}

impl Drop for VpnSession<'_> {
    fn drop(&mut self) {
        *self.client.endpoint.lock() = None;
    }
}
