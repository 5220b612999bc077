//! The open flows, limits and counters of one service. The state belongs to the service's name, and
//! lasts through reloads for as long as the service or any of its flows does.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use farspan_model::{
    ClientAcl, CloseCode, CloseReason, DropCause, Limits, Party, Protocol, Record,
};
use parking_lot::Mutex;
use slab::Slab;

use crate::admission::Admission;
use crate::direction::PerDirection;
use crate::flow::{Flow, FlowFlags};
use crate::throttle::Throttles;
use crate::{Budget, FlowRegistry, Permit};

pub struct ServiceState {
    pub(crate) registry: Arc<FlowRegistry>,
    pub name: Arc<str>,
    /// This lock is taken before any flow's own.
    pub(crate) table: Mutex<FlowTable>,
    pub(crate) throttles: Throttles,
    dropped: [AtomicU64; DropCause::ALL.len()],
    drain_guards: AtomicUsize,
}

/// Makes a draining node wait for something other than a TCP flow, until the guard is dropped.
pub struct DrainGuard(Arc<ServiceState>);

pub(crate) struct FlowTable {
    flows: Slab<Arc<Flow>>,
    /// Connections carry flows, and do not count as flows themselves.
    connections: Slab<Arc<Flow>>,
    flows_by_protocol: [usize; Protocol::ALL.len()],
    pub admission: Admission,
    pub is_draining: bool,
    ended: [u64; CloseCode::ALL.len()],
    /// The bytes of the flows that have ended.
    bytes: PerDirection<u64>,
    would_refuse: u64,
    last_fault: Option<CloseReason>,
}

/// A service's counters at one moment. The bytes include what open flows have carried so far.
#[derive(Debug)]
pub struct FlowStats {
    pub open: u64,
    pub ended: Vec<(CloseCode, u64)>,
    pub dropped: Vec<(DropCause, u64)>,
    pub bytes_up: u64,
    pub bytes_down: u64,
    /// The number of flows that rules in watch mode would have refused.
    pub would_refuse: u64,
    /// The latest fault, unless a flow that reached its target has ended since.
    pub fault: Option<CloseReason>,
}

impl ServiceState {
    pub(crate) fn new(registry: Arc<FlowRegistry>, name: Arc<str>) -> Self {
        let table = FlowTable {
            flows: Slab::new(),
            connections: Slab::new(),
            flows_by_protocol: [0; _],
            admission: Admission::default(),
            is_draining: false,
            ended: [0; _],
            bytes: PerDirection::default(),
            would_refuse: 0,
            last_fault: None,
        };
        Self {
            registry,
            name,
            table: table.into(),
            throttles: Throttles::default(),
            dropped: Default::default(),
            drain_guards: 0.into(),
        }
    }

    pub fn budget(&self) -> &Budget {
        &self.registry.budget
    }

    /// Starts the record of a flow, whether or not the flow will be admitted.
    pub fn open(self: &Arc<Self>, protocol: Protocol, client: SocketAddr) -> Permit {
        Permit::new(self.clone(), protocol, client, FlowFlags::inherited())
    }

    /// Registers a connection that carries flows, so that load shedding can close it. A connection
    /// is never admitted, and leaves a record only if it is given a close reason.
    pub fn open_connection(self: &Arc<Self>, client: SocketAddr) -> Permit {
        Permit::new(self.clone(), Protocol::Tcp, client, FlowFlags::for_connection())
    }

    /// Registers such a connection, and runs it as a task on this thread.
    pub fn spawn_connection(
        self: &Arc<Self>,
        client: SocketAddr,
        connection: impl Future<Output = ()> + Send + 'static,
    ) {
        // Without the box, the async block below would store the future twice.
        let connection = Box::pin(connection);
        self.open_connection(client).spawn(|permit| async move {
            connection.await;
            drop(permit);
        });
    }

    /// Refuses a new connection from a client that is capped in a shortage of descriptors.
    pub fn check_connection(&self, client: IpAddr) -> Result<(), CloseReason> {
        self.registry.shedder.check_connection(client)
    }

    /// Sets the service's ACL and limits, closes the flows of clients that the ACL denies, and
    /// returns their number. A flow that merely exceeds a new limit stays open.
    pub fn set_rules(&self, acl: Arc<ClientAcl>, limits: Limits) -> usize {
        self.throttles.set_rate(limits.bandwidth);
        let mut table = self.table.lock();
        table.admission.set_rules(acl, limits);
        let denial = |record: &Record| {
            let is_allowed = table.admission.allows(record.client.ip());
            (!is_allowed).then(|| CloseCode::Denied.by(Party::Node))
        };
        table.flows.iter().filter(|(_, flow)| flow.is_admitted() && flow.close_if(denial)).count()
    }

    /// Closes each flow for which `reason_for` returns a reason, and returns their number.
    pub fn close_flows(&self, reason_for: impl Fn(&Record) -> Option<CloseReason>) -> usize {
        let flows = self.table.lock().flows();
        flows.iter().filter(|flow| flow.close_if(&reason_for)).count()
    }

    /// Refuses all new flows, because the node is draining.
    pub fn stop_admitting(&self) {
        self.table.lock().is_draining = true;
    }

    /// Returns the current records of the open flows.
    pub fn flows(&self) -> Vec<Record> {
        let flows = self.table.lock().flows();
        flows.iter().map(|flow| flow.snapshot()).collect()
    }

    pub(crate) fn flows_and_connections(&self) -> Vec<Arc<Flow>> {
        let table = self.table.lock();
        table.flows.iter().chain(&table.connections).map(|(_, flow)| flow.clone()).collect()
    }

    /// Forgets the latest fault, because its cause has gone.
    pub fn clear_fault(&self) {
        self.table.lock().last_fault = None;
    }

    pub fn flow_count(&self, protocol: Protocol) -> usize {
        self.table.lock().flows_by_protocol[protocol as usize]
    }

    /// Whether the service's `allow` and `deny` let `ip` in.
    pub fn allows(&self, ip: IpAddr) -> bool {
        self.table.lock().admission.allows(ip)
    }

    pub fn drain_guard(self: &Arc<Self>) -> DrainGuard {
        self.drain_guards.fetch_add(1, Relaxed);
        DrainGuard(self.clone())
    }

    pub fn has_drain_guards(&self) -> bool {
        self.drain_guards.load(Relaxed) > 0
    }

    /// Counts datagrams that were dropped, in a flow or before any flow could take them.
    pub fn count_drops(&self, cause: DropCause, count: u64) {
        self.dropped[cause as usize].fetch_add(count, Relaxed);
    }

    pub fn stats(&self) -> FlowStats {
        let table = self.table.lock();
        let flows = table.flows();
        let dropped = self.dropped.iter().map(|count| count.load(Relaxed));
        let mut stats = FlowStats {
            open: flows.len() as u64,
            ended: CloseCode::ALL.iter().copied().zip(table.ended).collect(),
            dropped: DropCause::ALL.iter().copied().zip(dropped).collect(),
            bytes_up: table.bytes.up,
            bytes_down: table.bytes.down,
            would_refuse: table.would_refuse,
            fault: table.last_fault.clone(),
        };
        drop(table);
        for record in flows.iter().map(|flow| flow.record()) {
            stats.bytes_up += record.bytes_up;
            stats.bytes_down += record.bytes_down;
        }
        stats
    }
}

impl Drop for DrainGuard {
    fn drop(&mut self) {
        self.0.drain_guards.fetch_sub(1, Relaxed);
    }
}

impl FlowTable {
    /// Adds a flow or a connection, and returns the slot to remove it by.
    pub fn insert(&mut self, flow: &Arc<Flow>) -> u32 {
        if flow.is_connection() {
            return self.connections.insert(flow.clone()) as u32;
        }
        self.flows_by_protocol[flow.protocol as usize] += 1;
        self.flows.insert(flow.clone()) as u32
    }

    pub fn remove(&mut self, slot: u32, flow: &Flow) {
        if flow.is_connection() {
            self.connections.remove(slot as usize);
        } else {
            self.flows.remove(slot as usize);
            self.flows_by_protocol[flow.protocol as usize] -= 1;
        }
    }

    /// Copies the list of flows, so that the caller can visit them without holding up new ones.
    fn flows(&self) -> Vec<Arc<Flow>> {
        self.flows.iter().map(|(_, flow)| flow.clone()).collect()
    }

    pub fn count_closed(&mut self, record: &Record, reason: &CloseReason) {
        self.ended[reason.code as usize] += 1;
        self.would_refuse += u64::from(record.would_refuse);
        self.bytes.up += record.bytes_up;
        self.bytes.down += record.bytes_down;
        if reason.is_fault() {
            self.last_fault = Some(reason.clone());
        } else if record.connect.is_some() {
            self.last_fault = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::TestService;

    #[test]
    fn new_rules_close_denied_flows_and_spare_those_over_a_limit() {
        let service = TestService::new();
        let permits = [1, 2, 3].map(|host| service.open(host));
        permits.iter().for_each(|permit| permit.admit().unwrap());
        let acl = ClientAcl::new(&[], &["192.0.2.2".parse().unwrap()]);
        let limits = Limits { flows: Some(1), ..Limits::default() };
        assert_eq!(service.state.set_rules(acl.into(), limits), 1);
        let codes = permits.map(|permit| permit.record().close_reason.clone().map(|end| end.code));
        assert_eq!(codes, [None, Some(CloseCode::Denied), None]);
    }

    #[test]
    fn a_fault_is_reported_until_a_flow_reaches_its_target() {
        let service = TestService::new();
        let refused = CloseCode::ConnectionRefused.by(Party::Target);
        service.open(1).end(refused.clone());
        service.open(1).end(CloseCode::Denied.by(Party::Node));
        assert_eq!(service.state.stats().fault, Some(refused));
        let permit = service.open(1);
        permit.record().connect = Some(permit.age());
        permit.end(CloseCode::Finished.by(Party::Client));
        assert_eq!(service.state.stats().fault, None);
    }
}
