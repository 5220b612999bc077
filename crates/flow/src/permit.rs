//! Admission and accounting. Every flow holds one [`Permit`], and dropping it, however that comes
//! about, counts the flow and emits its one record.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant, SystemTime};

use farspan_model::{Ending, FlowId, NodeName, Party, Protocol, Reason, Record};
use parking_lot::Mutex;

use crate::{Budget, End, FarEnd};

/// What all flows of a node share.
pub struct Ledger {
    pub node: NodeName,
    pub budget: Budget,
    /// Takes each record. It is called on the data path, and must not block.
    pub recorder: Box<dyn Fn(Record) + Send + Sync>,
}

/// The counts of one service.
pub struct Account {
    ledger: Arc<Ledger>,
    name: Arc<str>,
    open: [AtomicU64; Protocol::ALL.len()],
    ended: [AtomicU64; Reason::ALL.len()],
    dropped: AtomicU64,
    last_fault: Mutex<Option<Ending>>,
    closed: AtomicBool,
}

/// An [`Account`] at one moment.
#[derive(Debug)]
pub struct Tally {
    pub open: u64,
    /// Only the reasons that have occurred.
    pub ended: Vec<(Reason, u64)>,
    /// The datagrams that ended flows had dropped.
    pub dropped: u64,
    /// The latest fault, unless a flow that reached its target has ended since.
    pub fault: Option<Ending>,
}

pub struct Permit {
    account: Arc<Account>,
    pub(crate) started: Instant,
    /// Filled in along the way. It says `shutdown` until the flow has ended some other way.
    pub record: Record,
}

impl Account {
    pub fn new(ledger: Arc<Ledger>, name: Arc<str>) -> Arc<Self> {
        let (open, ended, dropped, last_fault, closed) = Default::default();
        Arc::new(Self { ledger, name, open, ended, dropped, last_fault, closed })
    }

    pub fn budget(&self) -> &Budget {
        &self.ledger.budget
    }

    /// Starts the record of a flow, whether or not it will be admitted.
    pub fn open(self: &Arc<Self>, protocol: Protocol, client: SocketAddr) -> Permit {
        self.open[protocol as usize].fetch_add(1, Relaxed);
        let record = Record {
            id: FlowId(fastrand::u64(..)),
            start: SystemTime::now(),
            duration: Duration::ZERO,
            node: self.ledger.node.clone(),
            service: self.name.clone(),
            protocol,
            client: SocketAddr::new(client.ip().to_canonical(), client.port()),
            target: None,
            entry: None,
            bytes_up: 0,
            bytes_down: 0,
            dropped: 0,
            connect: None,
            ending: Ending::new(Reason::Shutdown, Party::Node),
        };
        Permit { account: self.clone(), started: Instant::now(), record }
    }

    /// Admits no more flows, because the node is draining.
    pub fn close(&self) {
        self.closed.store(true, Relaxed);
    }

    pub fn open_flows(&self, protocol: Protocol) -> u64 {
        self.open[protocol as usize].load(Relaxed)
    }

    pub fn tally(&self) -> Tally {
        let ended =
            Reason::ALL.iter().map(|&reason| (reason, self.ended[reason as usize].load(Relaxed)));
        Tally {
            open: self.open.iter().map(|open| open.load(Relaxed)).sum(),
            ended: ended.filter(|&(_, count)| count > 0).collect(),
            dropped: self.dropped.load(Relaxed),
            fault: self.last_fault.lock().clone(),
        }
    }
}

impl Permit {
    /// Decides whether the node can take the flow on.
    pub fn admit(&self) -> Result<(), Ending> {
        let node = &self.record.node;
        if self.account.closed.load(Relaxed) {
            return Err(Ending::new(Reason::Shutdown, Party::Node)
                .because(format_args!("node {node} is stopping")));
        }
        if self.budget().usage().admits_flows() {
            return Ok(());
        }
        Err(Ending::new(Reason::OutOfMemory, Party::Node)
            .because(format_args!("the flows of node {node} are close to its memory_limit")))
    }

    pub fn budget(&self) -> &Budget {
        self.account.budget()
    }

    /// Notes how the flow ended, and tells those of its `ends` that can be told. A socket learns of
    /// it when it is dropped.
    pub fn close<C: FarEnd + ?Sized>(&mut self, ends: &[&End<C>], ending: Ending) {
        for end in ends {
            match end {
                End::Boxed(channel) => {
                    self.record.dropped += channel.dropped();
                    channel.close(&ending);
                }
                End::Socket(socket) if self.record.protocol == Protocol::Udp => {
                    self.record.dropped += farspan_sys::udp::overflowed(socket.raw());
                }
                End::Socket(_) => {}
            }
        }
        self.record.ending = ending;
    }

    /// Ends a flow that never got an end.
    pub fn end(mut self, ending: Ending) {
        self.record.ending = ending;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let Self { account, started, record } = self;
        record.duration = started.elapsed();
        if record.ending.reason.is_fault() {
            *account.last_fault.lock() = Some(record.ending.clone());
        } else if record.connect.is_some() {
            *account.last_fault.lock() = None;
        }
        account.dropped.fetch_add(record.dropped, Relaxed);
        account.ended[record.ending.reason as usize].fetch_add(1, Relaxed);
        (account.ledger.recorder)(record.clone());
        account.open[record.protocol as usize].fetch_sub(1, Relaxed);
    }
}
