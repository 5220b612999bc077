//! Making room when memory, descriptors or source ports run short, at the cost of whoever holds the most.
//!
//! One thread does it, and sleeps while nothing is short. It frees memory and descriptors before
//! new flows would be refused, so that a client that holds little never notices.

mod caps;

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use caps::{Caps, Scope};
use farspan_logic::fairness::{Client, Holding, victims};
use farspan_model::{Ending, Party, Protocol, Reason, Record, Target};
use parking_lot::Mutex;

use crate::owner::Flag;
use crate::permit::Flow;
use crate::{Ledger, descriptors};

/// The least time between two rounds, in which closed flows let go of what they hold.
const PAUSE: Duration = Duration::from_millis(10);
/// A round looks at every flow. The pause after it is this many times as long, to bound its cost.
const REST: u32 = 3;
/// How often a shortage that is not getting worse is looked at, to see whether it is over.
const REVIEW: Duration = Duration::from_millis(100);
/// When source ports run out, one in this many is freed.
const PORTS_FREED: usize = 16;

/// The thread. A process has one table of descriptors, so it has one of these.
pub(crate) static SHEDDER: OnceLock<Thread> = OnceLock::new();

/// What a node's flows share with the thread that makes room.
#[derive(Default)]
pub(crate) struct Shedding {
    for_descriptors: Caps,
    for_ports: Caps,
    /// Of the latest dial that has found no free port.
    lacks_ports: Mutex<Option<Destination>>,
}

/// The flows that draw on the same source ports: all by UDP, and those by TCP to one target.
#[derive(Clone, PartialEq)]
enum Destination {
    Udp,
    Tcp(Option<Arc<Target>>),
}

struct Survey {
    /// Of the flows and connections that can be closed.
    holdings: Vec<Holding<Arc<Flow>>>,
    /// What those still hold that an earlier round has closed.
    releasing: usize,
}

struct Measure {
    amount: usize,
    priority: u64,
}

impl Shedding {
    /// Refuses a connection from a client that has had its share of something scarce.
    pub fn check_connection(&self, client: IpAddr) -> Result<(), Ending> {
        match self.for_descriptors.covers_connection(client) {
            true => Err(refusal(Reason::OutOfDescriptors, "descriptors")),
            false => Ok(()),
        }
    }

    /// The same for a flow.
    pub fn check_flow(&self, flow: &Flow) -> Result<(), Ending> {
        if self.for_descriptors.covers_flow(flow) {
            Err(refusal(Reason::OutOfDescriptors, "descriptors"))
        } else if self.for_ports.covers_flow(flow) {
            Err(refusal(Reason::OutOfPorts, "source ports"))
        } else {
            Ok(())
        }
    }

    /// Notes that the flow of `record` has found no free source port.
    pub fn note_lack_of_ports(&self, record: &Record) {
        *self.lacks_ports.lock() = Some(Destination::of(record));
        SHEDDER.get().inspect(|shedder| shedder.unpark());
    }
}

impl Ledger {
    /// Starts the thread that makes room. Without it, a node that runs short only refuses new flows.
    pub fn start_shedding(self: &Arc<Self>) -> io::Result<()> {
        let ledger = Arc::downgrade(self);
        let shedder = thread::Builder::new().name("shed".into()).spawn(move || run(&ledger))?;
        SHEDDER.get_or_init(|| shedder.thread().clone());
        Ok(())
    }

    /// Returns whether memory is short.
    fn shed_memory(&self) -> bool {
        let usage = self.budget.usage();
        if !usage.is_short() {
            return false;
        }
        let Survey { holdings, releasing } = self.survey(|flow, _| {
            let bytes = flow.held.bytes();
            Measure { amount: bytes, priority: bytes as u64 }
        });
        let closable = holdings.iter().map(|holding| holding.amount).sum();
        let ending = Ending::new(Reason::OutOfMemory, Party::Node).because(format_args!(
            "node {} is close to its memory_limit, and this client held the most",
            self.node
        ));
        for victim in victims(holdings, usage.excess(closable, releasing), 0) {
            victim.holder.shed(&ending);
        }
        true
    }

    /// Returns whether descriptors are short.
    fn shed_descriptors(&self) -> bool {
        let limit = farspan_sys::descriptors::limit();
        let reserve = descriptors::reserve(limit);
        // The shortage ends only well above the level that shedding restores.
        let free = descriptors::count_free(limit, 3 * reserve);
        if free >= 3 * reserve {
            self.shedding.for_descriptors.lift();
            return false;
        }
        let Survey { holdings, releasing } = self.survey(measure_descriptors);
        let wanted = (2 * reserve).saturating_sub(free + releasing);
        let victims = self.shedding.for_descriptors.impose(holdings, wanted, Scope::Node);
        let ending = Ending::new(Reason::OutOfDescriptors, Party::Node).because(format_args!(
            "node {} is close to its limit of {limit} descriptors, and this client held the most",
            self.node
        ));
        victims.iter().for_each(|victim| victim.holder.shed(&ending));
        true
    }

    /// Returns whether some client is held back from the ports of `crowded`, which it keeps up to date.
    fn shed_ports(&self, crowded: &mut Option<Destination>) -> bool {
        let exhausted = self.shedding.lacks_ports.lock().take();
        let Some(destination) = exhausted.clone().or(crowded.take()) else { return false };
        let Survey { holdings, releasing } = self.survey(|flow, record| {
            let has_port = record.address.is_some() && Destination::of(record) == destination;
            Measure { amount: has_port.into(), priority: priority(flow) }
        });
        // Ports can also be taken by closed connections, and then closing open ones is no help.
        let is_cause = holdings.len() >= farspan_sys::egress::ephemeral_ports() / 2;
        let wanted = if exhausted.is_some() && is_cause { holdings.len() / PORTS_FREED } else { 0 };
        let caps = &self.shedding.for_ports;
        let ending = Ending::new(Reason::OutOfPorts, Party::Node).because(format_args!(
            "node {} has run out of source ports, and this client held the most",
            self.node
        ));
        for victim in caps.impose(holdings, wanted.saturating_sub(releasing), Scope::Service) {
            victim.holder.shed(&ending);
        }
        *crowded = caps.has_any().then_some(destination);
        crowded.is_some()
    }

    fn survey(&self, measure: impl Fn(&Flow, &Record) -> Measure) -> Survey {
        let mut survey = Survey { holdings: Vec::new(), releasing: 0 };
        for flow in self.accounts().iter().flat_map(|account| account.flows_and_connections()) {
            let record = flow.record();
            let Measure { amount, priority } = measure(&flow, &record);
            let client = client_of(&record);
            drop(record);
            if flow.flags.has(Flag::Shed) {
                survey.releasing += amount;
            } else if amount > 0 && flow.has_task() {
                survey.holdings.push(Holding { client, amount, priority, holder: flow });
            }
        }
        survey
    }
}

impl Destination {
    fn of(record: &Record) -> Self {
        match record.protocol {
            Protocol::Tcp => Self::Tcp(record.target.clone()),
            Protocol::Udp | Protocol::Ip => Self::Udp,
        }
    }
}

fn run(ledger: &Weak<Ledger>) {
    let mut crowded = None;
    while let Some(ledger) = ledger.upgrade() {
        let start = Instant::now();
        let lacks_memory = ledger.shed_memory();
        let lacks_descriptors = descriptors::are_short() && ledger.shed_descriptors();
        let lacks_ports = ledger.shed_ports(&mut crowded);
        drop(ledger);
        thread::sleep(PAUSE.max(REST * start.elapsed()));
        if lacks_descriptors || lacks_ports {
            thread::park_timeout(REVIEW);
        } else if !lacks_memory {
            thread::park();
        }
    }
}

/// Idle connections go first, the oldest of them first. Then go handshakes and flows, the newest
/// first, as if they had been refused. A connection with open requests goes last.
fn priority(flow: &Flow) -> u64 {
    const AGES: u64 = 1 << 60;
    let age = (flow.age().as_micros() as u64).min(AGES - 1);
    match flow.is_connection() {
        true if flow.flags.has(Flag::Idle) => 2 * AGES + age,
        true => 0,
        false => 2 * AGES - 1 - age,
    }
}

fn measure_descriptors(flow: &Flow, record: &Record) -> Measure {
    let faces_client = flow.protocol == Protocol::Tcp
        && record.entry.is_none()
        && !flow.flags.has(Flag::Socketless);
    let faces_target = record.address.is_some() || flow.flags.has(Flag::HasOpened);
    let amount = usize::from(faces_client) + usize::from(faces_target);
    Measure { amount, priority: priority(flow) }
}

fn client_of(record: &Record) -> Client {
    Client::new(record.entry.clone(), record.client.ip())
}

fn refusal(reason: Reason, resource: &str) -> Ending {
    Ending::new(reason, Party::Node)
        .because(format_args!("{resource} are short, and this client holds the most"))
}
