//! The open flows and the counts of each service. An account goes by the service's name, and lasts
//! through reloads for as long as the service or any flow of it does.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use farspan_model::{
    Clients, DropCause, Ending, Limits, NodeName, Party, Protocol, Reason, Record,
};
use parking_lot::Mutex;
use slab::Slab;

use crate::admission::Admission;
use crate::owner::Flags;
use crate::permit::Flow;
use crate::shedding::Shedding;
use crate::throttle::Throttle;
use crate::{Budget, Permit};

/// What all flows of a node share.
pub struct Ledger {
    pub node: NodeName,
    pub budget: Budget,
    /// Takes each record. It is called on the data path, and must not block.
    pub(crate) recorder: Box<dyn Fn(Record) + Send + Sync>,
    pub(crate) shedding: Shedding,
    accounts: Mutex<HashMap<Arc<str>, Weak<Account>>>,
}

pub struct Account {
    pub(crate) ledger: Arc<Ledger>,
    pub name: Arc<str>,
    /// Taken before any flow's own lock.
    pub(crate) books: Mutex<Books>,
    /// Up and down.
    pub(crate) throttles: [Throttle; 2],
    dropped: [AtomicU64; DropCause::ALL.len()],
    holds: AtomicUsize,
}

/// Something other than a TCP flow that a draining node waits for, until this is dropped.
pub struct Hold(Arc<Account>);

pub(crate) struct Books {
    open: Slab<Arc<Flow>>,
    /// They carry flows, and are not counted as such.
    connections: Slab<Arc<Flow>>,
    by_protocol: [usize; Protocol::ALL.len()],
    pub admission: Admission,
    /// The node is draining.
    pub is_closed: bool,
    ended: [u64; Reason::ALL.len()],
    /// Of the flows that have ended.
    bytes: [u64; 2],
    would_refuse: u64,
    last_fault: Option<Ending>,
}

/// An [`Account`] at one moment.
#[derive(Debug)]
pub struct Tally {
    pub open: u64,
    pub ended: Vec<(Reason, u64)>,
    pub dropped: Vec<(DropCause, u64)>,
    /// Up and down, with what open flows have carried so far.
    pub bytes: [u64; 2],
    /// Flows that rules which only watch would have refused.
    pub would_refuse: u64,
    /// The latest fault, unless a flow that reached its target has ended since.
    pub fault: Option<Ending>,
}

impl Ledger {
    pub fn new(
        node: NodeName,
        budget: Budget,
        recorder: impl Fn(Record) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            node,
            budget,
            recorder: Box::new(recorder),
            shedding: Shedding::default(),
            accounts: Mutex::default(),
        })
    }

    /// The account called `name`, which is made if there is none.
    pub fn account(self: &Arc<Self>, name: &Arc<str>) -> Arc<Account> {
        let mut accounts = self.accounts.lock();
        if let Some(account) = accounts.get(name).and_then(Weak::upgrade) {
            return account;
        }
        if accounts.len() == accounts.capacity() {
            accounts.retain(|_, account| account.strong_count() > 0);
        }
        let (open, admission, throttles, dropped) = Default::default();
        let books = Books {
            open,
            connections: Slab::new(),
            by_protocol: [0; _],
            admission,
            is_closed: false,
            ended: [0; _],
            bytes: [0; 2],
            would_refuse: 0,
            last_fault: None,
        };
        let account = Arc::new(Account {
            ledger: self.clone(),
            name: name.clone(),
            books: books.into(),
            throttles,
            dropped,
            holds: 0.into(),
        });
        accounts.insert(name.clone(), Arc::downgrade(&account));
        account
    }

    pub fn accounts(&self) -> Vec<Arc<Account>> {
        self.accounts.lock().values().filter_map(Weak::upgrade).collect()
    }
}

impl Account {
    pub fn budget(&self) -> &Budget {
        &self.ledger.budget
    }

    /// Starts the record of a flow, whether or not it will be admitted.
    pub fn open(self: &Arc<Self>, protocol: Protocol, client: SocketAddr) -> Permit {
        Permit::new(self.clone(), protocol, client, Flags::inherited())
    }

    /// For a connection that carries flows, so that it can be closed to make room. It is never
    /// admitted, and leaves a record only if it is given an ending.
    pub fn open_connection(self: &Arc<Self>, client: SocketAddr) -> Permit {
        Permit::new(self.clone(), Protocol::Tcp, client, Flags::of_connection())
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
    pub fn has_room_for(&self, client: IpAddr) -> Result<(), Ending> {
        self.ledger.shedding.check_connection(client)
    }

    /// Sets whom the service admits, and closes the flows of clients that it now denies. A flow
    /// that is merely beyond a new limit stays. Returns how many were closed.
    pub fn set_rules(&self, clients: Arc<Clients>, limits: Limits) -> usize {
        self.throttles.iter().for_each(|throttle| throttle.set_rate(limits.bandwidth));
        let mut books = self.books.lock();
        (books.admission.clients, books.admission.limits) = (clients, limits);
        let denial = Ending::new(Reason::Denied, Party::Node);
        let is_denied = |record: &Record| !books.admission.clients.admits(record.client.ip());
        let admitted = books.open.iter().filter(|(_, flow)| flow.is_admitted());
        admitted
            .filter(|(_, flow)| flow.close_if(|record| is_denied(record).then(|| denial.clone())))
            .count()
    }

    /// Closes each flow that `judge` gives an ending for, and returns how many.
    pub fn close_flows(&self, judge: impl Fn(&Record) -> Option<Ending>) -> usize {
        self.open_now().iter().filter(|flow| flow.close_if(&judge)).count()
    }

    /// Admits no more flows, because the node is draining.
    pub fn close(&self) {
        self.books.lock().is_closed = true;
    }

    /// The records of the open flows, as they stand.
    pub fn flows(&self) -> Vec<Record> {
        self.open_now().iter().map(|flow| flow.snapshot()).collect()
    }

    /// A copy, so that new flows need not wait while each is looked at.
    fn open_now(&self) -> Vec<Arc<Flow>> {
        self.books.lock().flows()
    }

    pub(crate) fn flows_and_connections(&self) -> Vec<Arc<Flow>> {
        let books = self.books.lock();
        books.open.iter().chain(&books.connections).map(|(_, flow)| flow.clone()).collect()
    }

    /// Forgets the latest fault, because its cause has gone.
    pub fn clear_fault(&self) {
        self.books.lock().last_fault = None;
    }

    pub fn open_flows(&self, protocol: Protocol) -> usize {
        self.books.lock().by_protocol[protocol as usize]
    }

    /// Whether `allow` and `deny` let `ip` in.
    pub fn admits(&self, ip: IpAddr) -> bool {
        self.books.lock().admission.clients.admits(ip)
    }

    pub fn hold(self: &Arc<Self>) -> Hold {
        self.holds.fetch_add(1, Relaxed);
        Hold(self.clone())
    }

    pub fn is_held(&self) -> bool {
        self.holds.load(Relaxed) > 0
    }

    /// Counts datagrams that were dropped, in a flow or before one could take them.
    pub fn count_drops(&self, cause: DropCause, count: u64) {
        self.dropped[cause as usize].fetch_add(count, Relaxed);
    }

    pub fn tally(&self) -> Tally {
        let books = self.books.lock();
        let (open, dropped) = (books.flows(), self.dropped.iter().map(|count| count.load(Relaxed)));
        let mut tally = Tally {
            open: open.len() as u64,
            ended: Reason::ALL.iter().copied().zip(books.ended).collect(),
            dropped: DropCause::ALL.iter().copied().zip(dropped).collect(),
            bytes: books.bytes,
            would_refuse: books.would_refuse,
            fault: books.last_fault.clone(),
        };
        drop(books);
        for record in open.iter().map(|flow| flow.record()) {
            tally.bytes = [tally.bytes[0] + record.bytes_up, tally.bytes[1] + record.bytes_down];
        }
        tally
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.holds.fetch_sub(1, Relaxed);
    }
}

impl Books {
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
    pub fn settle(&mut self, record: &Record, ending: &Ending) {
        self.ended[ending.reason as usize] += 1;
        self.would_refuse += u64::from(record.would_refuse);
        self.bytes = [self.bytes[0] + record.bytes_up, self.bytes[1] + record.bytes_down];
        if ending.is_fault() {
            self.last_fault = Some(ending.clone());
        } else if record.connect.is_some() {
            self.last_fault = None;
        }
    }
}
