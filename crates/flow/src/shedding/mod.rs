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

use caps::{CapScope, ClientCaps};
use farspan_model::{CloseCode, CloseReason, Party, Protocol, Record, Target};
use parking_lot::Mutex;
use survey::FlowUsage;

use crate::owner::FlowFlag;
use crate::permit::Flow;
use crate::proto::fairness::{ClientKey, select_victims};
use crate::{FlowRegistry, descriptors};

/// The least time between two rounds, in which closed flows let go of what they hold.
const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// A round looks at every flow. The pause after it is this many times as long, to bound its cost.
const SLEEP_FACTOR: u32 = 3;
/// How often a shortage that is not getting worse is looked at, to see whether it is over.
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);
/// When source ports run out, one in this many is freed.
const PORT_SHED_DIVISOR: usize = 16;
/// How often a shortage of ports is looked at. A busy node can stay in one for hours.
const PORT_RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The thread. A process has one table of descriptors, so it has one of these.
pub(crate) static SHEDDER: OnceLock<Thread> = OnceLock::new();

/// What a node's flows share with the thread that makes room.
#[derive(Default)]
pub(crate) struct LoadShedder {
    descriptor_caps: ClientCaps,
    port_caps: ClientCaps,
    /// Of the latest dial that has found no free port.
    exhausted_ports: Mutex<Option<PortSpace>>,
}

/// The flows that draw on the same source ports: all by UDP, and those by TCP to one target.
#[derive(Clone, PartialEq)]
enum PortSpace {
    Udp,
    Tcp(Option<Arc<Target>>),
}

/// Lasts while some client is held back from the ports of `destination`.
struct PortShortage {
    destination: PortSpace,
    /// It is over when flows hold no more ports than this.
    low_watermark: usize,
    recheck_at: Instant,
}

impl LoadShedder {
    /// Refuses a connection from a client that has had its share of something scarce.
    pub fn check_connection(&self, client: IpAddr) -> Result<(), CloseReason> {
        match self.descriptor_caps.blocks_connection(client) {
            true => Err(capped_reason(CloseCode::OutOfDescriptors, "descriptors")),
            false => Ok(()),
        }
    }

    /// The same for a flow.
    pub fn check_flow(&self, flow: &Flow) -> Result<(), CloseReason> {
        if self.descriptor_caps.blocks_flow(flow) {
            Err(capped_reason(CloseCode::OutOfDescriptors, "descriptors"))
        } else if self.port_caps.blocks_flow(flow) {
            Err(capped_reason(CloseCode::OutOfPorts, "source ports"))
        } else {
            Ok(())
        }
    }

    /// Notes that the flow of `record` has found no free source port.
    pub fn on_ports_exhausted(&self, record: &Record) {
        *self.exhausted_ports.lock() = Some(PortSpace::of(record));
        SHEDDER.get().inspect(|shedder| shedder.unpark());
    }
}

impl FlowRegistry {
    /// Starts the thread that makes room. Without it, a node that runs short only refuses new flows.
    pub fn start_shedding(self: &Arc<Self>) -> io::Result<()> {
        let registry = Arc::downgrade(self);
        let shedder = thread::Builder::new().name("shed".into()).spawn(move || run(&registry))?;
        SHEDDER.get_or_init(|| shedder.thread().clone());
        Ok(())
    }

    /// Returns whether memory is short.
    fn shed_memory(&self) -> bool {
        let usage = self.budget.usage();
        if !usage.is_high_pressure() {
            return false;
        }
        let mut survey = self.usage_snapshot(|flow, _| {
            let bytes = flow.memory.bytes();
            FlowUsage { amount: bytes, priority: bytes as u64 }
        });
        let wanted = usage.excess(survey.closable(), survey.releasing);
        let freed =
            survey.close_idle(wanted, &self.idle_close_reason(CloseCode::OutOfMemory, "memory"));
        let close_reason =
            CloseReason::new(CloseCode::OutOfMemory, Party::Node).with_detail(format_args!(
                "node {} is close to its memory_limit, and this client held the most",
                self.node
            ));
        for victim in select_victims(survey.active, wanted.saturating_sub(freed), 0) {
            victim.owner.shed(&close_reason);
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
            self.shedder.descriptor_caps.clear();
            return false;
        }
        let mut survey = self.usage_snapshot(measure_descriptors);
        let coming = free + survey.releasing;
        // If idle connections alone can end the shortage, they do. It would otherwise last as long as they.
        let goal = if coming + survey.idle() >= 3 * reserve { 3 * reserve } else { 2 * reserve };
        let idle_ending = self.idle_close_reason(CloseCode::OutOfDescriptors, "descriptors");
        let freed = survey.close_idle(goal.saturating_sub(coming), &idle_ending);
        let wanted = (2 * reserve).saturating_sub(coming + freed);
        let victims =
            self.shedder.descriptor_caps.select_and_cap(survey.active, wanted, CapScope::Node);
        let close_reason = CloseReason::new(CloseCode::OutOfDescriptors, Party::Node).with_detail(format_args!(
            "node {} is close to its limit of {limit} descriptors, and this client held the most",
            self.node
        ));
        victims.iter().for_each(|victim| victim.owner.shed(&close_reason));
        true
    }

    /// Returns the shortage that remains, given the `earlier` one.
    fn shed_ports(&self, previous: Option<PortShortage>) -> Option<PortShortage> {
        let exhausted = self.shedder.exhausted_ports.lock().take();
        let (destination, over_at) = match (exhausted, previous) {
            (Some(destination), _) => (destination, None),
            (None, Some(due)) if due.recheck_at <= Instant::now() => {
                (due.destination, Some(due.low_watermark))
            }
            (None, previous) => return previous,
        };
        let survey = self.usage_snapshot(|flow, record| {
            let has_port = record.address.is_some() && PortSpace::of(record) == destination;
            FlowUsage { amount: has_port.into(), priority: priority(flow) }
        });
        let held = survey.active.len();
        let (is_short, wanted) = match over_at {
            Some(over_at) => (held > over_at, 0),
            // Ports can also be taken by closed connections, and then closing open ones is no help.
            None => (held >= farspan_sys::egress::ephemeral_ports() / 2, held / PORT_SHED_DIVISOR),
        };
        let caps = &self.shedder.port_caps;
        if !is_short {
            caps.clear();
            return None;
        }
        let close_reason =
            CloseReason::new(CloseCode::OutOfPorts, Party::Node).with_detail(format_args!(
                "node {} has run out of source ports, and this client held the most",
                self.node
            ));
        let victims = caps.select_and_cap(
            survey.active,
            wanted.saturating_sub(survey.releasing),
            CapScope::Service,
        );
        victims.iter().for_each(|victim| victim.owner.shed(&close_reason));
        caps.has_any().then(|| PortShortage {
            destination,
            // The shortage ends only well below the level that shedding restores.
            low_watermark: over_at.unwrap_or(held + survey.releasing - 2 * wanted),
            recheck_at: Instant::now() + PORT_RECHECK_INTERVAL,
        })
    }

    fn idle_close_reason(&self, reason: CloseCode, resource: &str) -> CloseReason {
        CloseReason::new(reason, Party::Node).with_detail(format_args!(
            "node {} is short of {resource}, and this connection had been idle the longest",
            self.node
        ))
    }
}

impl PortSpace {
    fn of(record: &Record) -> Self {
        match record.protocol {
            Protocol::Tcp => Self::Tcp(record.target.clone()),
            Protocol::Udp | Protocol::Ip => Self::Udp,
        }
    }
}

fn run(registry: &Weak<FlowRegistry>) {
    let mut port_shortage = None;
    while let Some(registry) = registry.upgrade() {
        let start = Instant::now();
        let lacks_memory = registry.shed_memory();
        let lacks_descriptors = descriptors::are_low() && registry.shed_descriptors();
        port_shortage = registry.shed_ports(port_shortage);
        drop(registry);
        thread::sleep(MIN_INTERVAL.max(SLEEP_FACTOR * start.elapsed()));
        match &port_shortage {
            _ if lacks_memory => {}
            _ if lacks_descriptors => thread::park_timeout(RECHECK_INTERVAL),
            Some(PortShortage { recheck_at, .. }) => {
                thread::park_timeout(recheck_at.saturating_duration_since(Instant::now()));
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

fn measure_descriptors(flow: &Flow, record: &Record) -> FlowUsage {
    let faces_client = flow.protocol == Protocol::Tcp
        && record.entry.is_none()
        && !flow.flags.has(FlowFlag::Socketless);
    let faces_target = record.address.is_some() || flow.flags.has(FlowFlag::HasDescriptor);
    let amount = usize::from(faces_client) + usize::from(faces_target);
    FlowUsage { amount, priority: priority(flow) }
}

fn client_of(record: &Record) -> ClientKey {
    ClientKey::new(record.entry.clone(), record.client.ip())
}

fn capped_reason(reason: CloseCode, resource: &str) -> CloseReason {
    CloseReason::new(reason, Party::Node)
        .with_detail(format_args!("{resource} are short, and this client holds the most"))
}
