//! Making room when memory, descriptors or source ports run short, at the cost of idle
//! connections, and then of whoever holds the most.
//!
//! One thread does it, and sleeps while nothing is short. It frees memory and descriptors before
//! new flows would be refused, so that a client that holds little never notices.

mod caps;
mod survey;

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use caps::{Caps, Scope};
use farspan_logic::fairness::{Client, victims};
use farspan_model::{Ending, Party, Protocol, Reason, Record, Target};
use parking_lot::Mutex;
use survey::Measure;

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
/// How often a shortage of ports is looked at. A busy node can stay in one for hours.
const PORTS_REVIEW: Duration = Duration::from_secs(1);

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

/// Lasts while some client is held back from the ports of `destination`.
struct PortShortage {
    destination: Destination,
    /// It is over when flows hold no more ports than this.
    over_at: usize,
    review_at: Instant,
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
        let mut survey = self.survey(|flow, _| {
            let bytes = flow.held.bytes();
            Measure { amount: bytes, priority: bytes as u64 }
        });
        let wanted = usage.excess(survey.closable(), survey.releasing);
        let freed = survey.close_idle(wanted, &self.idle_ending(Reason::OutOfMemory, "memory"));
        let ending = Ending::new(Reason::OutOfMemory, Party::Node).because(format_args!(
            "node {} is close to its memory_limit, and this client held the most",
            self.node
        ));
        for victim in victims(survey.holdings, wanted.saturating_sub(freed), 0) {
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
        let mut survey = self.survey(measure_descriptors);
        let coming = free + survey.releasing;
        // If idle connections alone can end the shortage, they do. It would otherwise last as long as they.
        let goal = if coming + survey.idle() >= 3 * reserve { 3 * reserve } else { 2 * reserve };
        let idle_ending = self.idle_ending(Reason::OutOfDescriptors, "descriptors");
        let freed = survey.close_idle(goal.saturating_sub(coming), &idle_ending);
        let wanted = (2 * reserve).saturating_sub(coming + freed);
        let victims = self.shedding.for_descriptors.impose(survey.holdings, wanted, Scope::Node);
        let ending = Ending::new(Reason::OutOfDescriptors, Party::Node).because(format_args!(
            "node {} is close to its limit of {limit} descriptors, and this client held the most",
            self.node
        ));
        victims.iter().for_each(|victim| victim.holder.shed(&ending));
        true
    }

    /// Returns the shortage that remains, given the `earlier` one.
    fn shed_ports(&self, earlier: Option<PortShortage>) -> Option<PortShortage> {
        let exhausted = self.shedding.lacks_ports.lock().take();
        let (destination, over_at) = match (exhausted, earlier) {
            (Some(destination), _) => (destination, None),
            (None, Some(due)) if due.review_at <= Instant::now() => {
                (due.destination, Some(due.over_at))
            }
            (None, earlier) => return earlier,
        };
        let survey = self.survey(|flow, record| {
            let has_port = record.address.is_some() && Destination::of(record) == destination;
            Measure { amount: has_port.into(), priority: priority(flow) }
        });
        let held = survey.holdings.len();
        let (is_short, wanted) = match over_at {
            Some(over_at) => (held > over_at, 0),
            // Ports can also be taken by closed connections, and then closing open ones is no help.
            None => (held >= farspan_sys::egress::ephemeral_ports() / 2, held / PORTS_FREED),
        };
        let caps = &self.shedding.for_ports;
        if !is_short {
            caps.lift();
            return None;
        }
        let ending = Ending::new(Reason::OutOfPorts, Party::Node).because(format_args!(
            "node {} has run out of source ports, and this client held the most",
            self.node
        ));
        let victims =
            caps.impose(survey.holdings, wanted.saturating_sub(survey.releasing), Scope::Service);
        victims.iter().for_each(|victim| victim.holder.shed(&ending));
        caps.has_any().then(|| PortShortage {
            destination,
            // The shortage ends only well below the level that shedding restores.
            over_at: over_at.unwrap_or(held + survey.releasing - 2 * wanted),
            review_at: Instant::now() + PORTS_REVIEW,
        })
    }

    fn idle_ending(&self, reason: Reason, resource: &str) -> Ending {
        Ending::new(reason, Party::Node).because(format_args!(
            "node {} is short of {resource}, and this connection had been idle the longest",
            self.node
        ))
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
    let mut port_shortage = None;
    while let Some(ledger) = ledger.upgrade() {
        let start = Instant::now();
        let lacks_memory = ledger.shed_memory();
        let lacks_descriptors = descriptors::are_short() && ledger.shed_descriptors();
        port_shortage = ledger.shed_ports(port_shortage);
        drop(ledger);
        thread::sleep(PAUSE.max(REST * start.elapsed()));
        match &port_shortage {
            _ if lacks_memory => {}
            _ if lacks_descriptors => thread::park_timeout(REVIEW),
            Some(PortShortage { review_at, .. }) => {
                thread::park_timeout(review_at.saturating_duration_since(Instant::now()));
            }
            None => thread::park(),
        }
    }
}

/// Handshakes and flows go first, the newest first, as if they had been refused. A connection with
/// open requests goes last.
fn priority(flow: &Flow) -> u64 {
    match flow.is_connection() {
        true if flow.idle_since.is_busy() => 0,
        _ => u64::MAX - flow.age().as_micros() as u64,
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
