//! The open flows and the counts of each service. An account goes by the service's name, and lasts
//! through reloads for as long as the service or any flow of it does.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use farspan_model::{
    ClientAcl, CloseCode, CloseReason, DropCause, Limits, NodeName, Party, Protocol, Record,
};
use parking_lot::Mutex;
use slab::Slab;

use crate::admission::Admission;
use crate::owner::FlowFlags;
use crate::permit::Flow;
use crate::shedding::LoadShedder;
use crate::throttle::Throttle;
use crate::{Budget, Permit};

/// What all flows of a node share.
pub struct FlowRegistry {
    pub node: NodeName,
    pub budget: Budget,
    /// Takes each record. It is called on the data path, and must not block.
    pub(crate) recorder: Box<dyn Fn(Record) + Send + Sync>,
    pub(crate) shedder: LoadShedder,
    services: Mutex<HashMap<Arc<str>, Weak<ServiceState>>>,
}

pub struct ServiceState {
    pub(crate) registry: Arc<FlowRegistry>,
    pub name: Arc<str>,
    /// Taken before any flow's own lock.
    pub(crate) table: Mutex<FlowTable>,
    /// Up and down.
    pub(crate) throttles: [Throttle; 2],
    dropped: [AtomicU64; DropCause::ALL.len()],
    drain_guards: AtomicUsize,
}

/// Something other than a TCP flow that a draining node waits for, until this is dropped.
pub struct DrainGuard(Arc<ServiceState>);

pub(crate) struct FlowTable {
    open: Slab<Arc<Flow>>,
    /// They carry flows, and are not counted as such.
    connections: Slab<Arc<Flow>>,
    by_protocol: [usize; Protocol::ALL.len()],
    pub admission: Admission,
    /// The node is draining.
    pub is_draining: bool,
    ended: [u64; CloseCode::ALL.len()],
    /// Of the flows that have ended.
    bytes: [u64; 2],
    would_refuse: u64,
    last_fault: Option<CloseReason>,
}

/// An [`ServiceState`] at one moment.
#[derive(Debug)]
pub struct FlowStats {
    pub open: u64,
    pub ended: Vec<(CloseCode, u64)>,
    pub dropped: Vec<(DropCause, u64)>,
    /// Up and down, with what open flows have carried so far.
    pub bytes_up: u64,
    pub bytes_down: u64,
    /// Flows that rules which only watch would have refused.
    pub would_refuse: u64,
    /// The latest fault, unless a flow that reached its target has ended since.
    pub fault: Option<CloseReason>,
}

impl FlowRegistry {
    pub fn new(
        node: NodeName,
        budget: Budget,
        recorder: impl Fn(Record) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            node,
            budget,
            recorder: Box::new(recorder),
            shedder: LoadShedder::default(),
            services: Mutex::default(),
        })
    }

    /// The account called `name`, which is made if there is none.
    pub fn service_state(self: &Arc<Self>, name: &Arc<str>) -> Arc<ServiceState> {
        let mut accounts = self.services.lock();
        if let Some(account) = accounts.get(name).and_then(Weak::upgrade) {
            return account;
        }
        if accounts.len() == accounts.capacity() {
            accounts.retain(|_, account| account.strong_count() > 0);
        }
        let (open, admission, throttles, dropped) = Default::default();
        let books = FlowTable {
            open,
            connections: Slab::new(),
            by_protocol: [0; _],
            admission,
            is_draining: false,
            ended: [0; _],
            bytes: [0; 2],
            would_refuse: 0,
            last_fault: None,
        };
        let account = Arc::new(ServiceState {
            registry: self.clone(),
            name: name.clone(),
            table: books.into(),
            throttles,
            dropped,
            drain_guards: 0.into(),
        });
        accounts.insert(name.clone(), Arc::downgrade(&account));
        account
    }

    pub fn services(&self) -> Vec<Arc<ServiceState>> {
        self.services.lock().values().filter_map(Weak::upgrade).collect()
    }
}

impl ServiceState {
    pub fn budget(&self) -> &Budget {
        &self.registry.budget
    }

    /// Starts the record of a flow, whether or not it will be admitted.
    pub fn open(self: &Arc<Self>, protocol: Protocol, client: SocketAddr) -> Permit {
        Permit::new(self.clone(), protocol, client, FlowFlags::inherited())
    }

    /// For a connection that carries flows, so that it can be closed to make room. It is never
    /// admitted, and leaves a record only if it is given an ending.
    pub fn open_connection(self: &Arc<Self>, client: SocketAddr) -> Permit {
        Permit::new(self.clone(), Protocol::Tcp, client, FlowFlags::for_connection())
    }

    /// Runs such a connection as a task on this thread.
    pub fn spawn_connection(
        self: &Arc<Self>,
        client: SocketAddr,
        connection: impl Future<Output = ()> + Send + 'static,
    ) {
        // Boxed, since the block below would otherwise store it twice.
        let connection = Box::pin(connection);
        self.open_connection(client).spawn(|permit| async move {
            connection.await;
            drop(permit);
        });
    }

    /// Refuses a new connection from a client that has had its share of scarce descriptors.
    pub fn check_connection(&self, client: IpAddr) -> Result<(), CloseReason> {
        self.registry.shedder.check_connection(client)
    }

    /// Sets whom the service admits, and closes the flows of clients that it now denies. A flow
    /// that is merely beyond a new limit stays. Returns how many were closed.
    pub fn set_rules(&self, clients: Arc<ClientAcl>, limits: Limits) -> usize {
        self.throttles.iter().for_each(|throttle| throttle.set_rate(limits.bandwidth));
        let mut books = self.table.lock();
        (books.admission.acl, books.admission.limits) = (clients, limits);
        let denial = CloseReason::new(CloseCode::Denied, Party::Node);
        let is_denied = |record: &Record| !books.admission.acl.allows(record.client.ip());
        let admitted = books.open.iter().filter(|(_, flow)| flow.is_admitted());
        admitted
            .filter(|(_, flow)| flow.close_if(|record| is_denied(record).then(|| denial.clone())))
            .count()
    }

    /// Closes each flow that `judge` gives an ending for, and returns how many.
    pub fn close_flows(&self, judge: impl Fn(&Record) -> Option<CloseReason>) -> usize {
        self.snapshot_flows().iter().filter(|flow| flow.close_if(&judge)).count()
    }

    /// Admits no more flows, because the node is draining.
    pub fn stop_admitting(&self) {
        self.table.lock().is_draining = true;
    }

    /// The records of the open flows, as they stand.
    pub fn flows(&self) -> Vec<Record> {
        self.snapshot_flows().iter().map(|flow| flow.snapshot()).collect()
    }

    /// A copy, so that new flows need not wait while each is looked at.
    fn snapshot_flows(&self) -> Vec<Arc<Flow>> {
        self.table.lock().flows()
    }

    pub(crate) fn flows_and_connections(&self) -> Vec<Arc<Flow>> {
        let books = self.table.lock();
        books.open.iter().chain(&books.connections).map(|(_, flow)| flow.clone()).collect()
    }

    /// Forgets the latest fault, because its cause has gone.
    pub fn clear_fault(&self) {
        self.table.lock().last_fault = None;
    }

    pub fn flow_count(&self, protocol: Protocol) -> usize {
        self.table.lock().by_protocol[protocol as usize]
    }

    /// Whether `allow` and `deny` let `ip` in.
    pub fn allows(&self, ip: IpAddr) -> bool {
        self.table.lock().admission.acl.allows(ip)
    }

    pub fn drain_guard(self: &Arc<Self>) -> DrainGuard {
        self.drain_guards.fetch_add(1, Relaxed);
        DrainGuard(self.clone())
    }

    pub fn has_drain_guards(&self) -> bool {
        self.drain_guards.load(Relaxed) > 0
    }

    /// Counts datagrams that were dropped, in a flow or before one could take them.
    pub fn count_drops(&self, cause: DropCause, count: u64) {
        self.dropped[cause as usize].fetch_add(count, Relaxed);
    }

    pub fn stats(&self) -> FlowStats {
        let books = self.table.lock();
        let open = books.flows();
        let dropped = self.dropped.iter().map(|count| count.load(Relaxed));
        let mut tally = FlowStats {
            open: open.len() as u64,
            ended: CloseCode::ALL.iter().copied().zip(books.ended).collect(),
            dropped: DropCause::ALL.iter().copied().zip(dropped).collect(),
            bytes_up: books.bytes[0],
            bytes_down: books.bytes[1],
            would_refuse: books.would_refuse,
            fault: books.last_fault.clone(),
        };
        drop(books);
        for record in open.iter().map(|flow| flow.record()) {
            tally.bytes_up += record.bytes_up;
            tally.bytes_down += record.bytes_down;
        }
        tally
    }
}

impl Drop for DrainGuard {
    fn drop(&mut self) {
        self.0.drain_guards.fetch_sub(1, Relaxed);
    }
}

impl FlowTable {
    /// Returns the flow's slot.
    pub fn insert(&mut self, flow: &Arc<Flow>) -> u32 {
        if flow.is_connection() {
            return self.connections.insert(flow.clone()) as u32;
        }
        self.by_protocol[flow.protocol as usize] += 1;
        self.open.insert(flow.clone()) as u32
    }

    pub fn remove(&mut self, slot: u32, flow: &Flow) {
        if flow.is_connection() {
            self.connections.remove(slot as usize);
        } else {
            self.open.remove(slot as usize);
            self.by_protocol[flow.protocol as usize] -= 1;
        }
    }

    fn flows(&self) -> Vec<Arc<Flow>> {
        self.open.iter().map(|(_, flow)| flow.clone()).collect()
    }

    /// Counts a flow that has ended.
    pub fn count_closed(&mut self, record: &Record, close_reason: &CloseReason) {
        self.ended[close_reason.code as usize] += 1;
        self.would_refuse += u64::from(record.would_refuse);
        self.bytes = [self.bytes[0] + record.bytes_up, self.bytes[1] + record.bytes_down];
        if close_reason.is_fault() {
            self.last_fault = Some(close_reason.clone());
        } else if record.connect.is_some() {
            self.last_fault = None;
        }
    }
}
