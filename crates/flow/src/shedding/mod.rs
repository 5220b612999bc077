//! Load shedding. When memory, descriptors or source ports run short, the node closes idle
//! connections first, and then the flows of the clients that hold the most.
//!
//! One thread does this work, and sleeps while nothing is short. It frees memory and descriptors
//! before new flows would be refused, so a client that holds little never notices.

mod caps;
mod usage;

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use caps::{CapScope, ClientCaps};
use farspan_model::{CloseCode, CloseReason, Party, Protocol, Record, Target};
use parking_lot::Mutex;
use usage::FlowUsage;

use crate::flow::{Flow, FlowFlag};
use crate::proto::fairness::{ClientKey, select_victims};
use crate::{FlowRegistry, descriptors};

/// The least time between two rounds, which lets closed flows release what they hold.
const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// A round visits every flow. To bound that cost, the pause after it is this many times as long.
const SLEEP_FACTOR: u32 = 3;
/// How often the thread checks whether a shortage of descriptors is over.
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);
/// When source ports run out, one in this many is freed.
const PORT_SHED_DIVISOR: usize = 16;
/// How often the thread checks a shortage of ports. On a busy node, one can last for hours.
const PORT_RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The shedding thread. A process has one descriptor table, so it needs only one.
static SHEDDER: OnceLock<Thread> = OnceLock::new();

/// The state that a node's flows share with the shedding thread.
#[derive(Default)]
pub(crate) struct LoadShedder {
    descriptor_caps: ClientCaps,
    port_caps: ClientCaps,
    /// The port space of the latest dial that found no free port.
    exhausted_ports: Mutex<Option<PortSpace>>,
}

/// A set of flows that compete for source ports: all UDP flows, or the TCP flows to one target.
#[derive(Clone, PartialEq)]
enum PortSpace {
    Udp,
    Tcp(Option<Arc<Target>>),
}

/// A shortage of ports, which lasts while any client is capped.
struct PortShortage {
    space: PortSpace,
    /// The shortage is over when flows hold no more ports than this.
    low_watermark: usize,
    recheck_at: Instant,
}

impl LoadShedder {
    /// Refuses a connection from a capped client.
    pub fn check_connection(&self, client: IpAddr) -> Result<(), CloseReason> {
        match self.descriptor_caps.blocks_connection(client) {
            true => Err(capped_reason(CloseCode::OutOfDescriptors, "descriptors")),
            false => Ok(()),
        }
    }

    /// Refuses a flow from a capped client.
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
        wake_shedder();
    }
}

impl FlowRegistry {
    /// Starts the shedding thread. Without it, a node that runs short only refuses new flows.
    pub fn start_shedding(self: &Arc<Self>) -> io::Result<()> {
        let registry = Arc::downgrade(self);
        let shedder = thread::Builder::new().name("shed".into()).spawn(move || run(&registry))?;
        SHEDDER.get_or_init(|| shedder.thread().clone());
        Ok(())
    }

    /// Frees memory if it is short, and returns whether it is.
    fn shed_memory(&self) -> bool {
        let usage = self.budget.usage();
        if !usage.is_high_pressure() {
            return false;
        }
        let mut snapshot = self.usage_snapshot(|flow, _| {
            let bytes = flow.memory.bytes();
            FlowUsage { amount: bytes, priority: bytes as u64 }
        });
        let wanted = usage.excess(snapshot.closable(), snapshot.releasing);
        let freed =
            snapshot.close_idle(wanted, &self.idle_close_reason(CloseCode::OutOfMemory, "memory"));
        let reason = self.shed_reason(CloseCode::OutOfMemory, "is close to its memory_limit");
        for victim in select_victims(snapshot.active, wanted.saturating_sub(freed), 0) {
            victim.owner.shed(&reason);
        }
        true
    }

    /// Frees descriptors if they are short, and returns whether they are.
    fn shed_descriptors(&self) -> bool {
        let limit = farspan_sys::descriptors::limit();
        let reserve = descriptors::reserve(limit);
        // The shortage ends only well above the level that shedding restores.
        let free = descriptors::count_free(limit, 3 * reserve);
        if free >= 3 * reserve {
            self.shedder.descriptor_caps.clear();
            return false;
        }
        let mut snapshot = self.usage_snapshot(measure_descriptors);
        let available = free + snapshot.releasing;
        // If closing idle connections alone can end the shortage, enough are closed for that. The
        // shortage would otherwise last as long as they stay open.
        let goal =
            if available + snapshot.idle() >= 3 * reserve { 3 * reserve } else { 2 * reserve };
        let idle_reason = self.idle_close_reason(CloseCode::OutOfDescriptors, "descriptors");
        let freed = snapshot.close_idle(goal.saturating_sub(available), &idle_reason);
        let wanted = (2 * reserve).saturating_sub(available + freed);
        let victims =
            self.shedder.descriptor_caps.select_and_cap(snapshot.active, wanted, CapScope::Node);
        let shortage = format!("is close to its limit of {limit} descriptors");
        let reason = self.shed_reason(CloseCode::OutOfDescriptors, &shortage);
        victims.iter().for_each(|victim| victim.owner.shed(&reason));
        true
    }

    /// Frees source ports if a dial has found none, and returns the shortage that remains.
    fn shed_ports(&self, previous: Option<PortShortage>) -> Option<PortShortage> {
        let exhausted = self.shedder.exhausted_ports.lock().take();
        let is_recheck = exhausted.is_none();
        let space = match (exhausted, &previous) {
            (Some(space), _) => space,
            (None, Some(shortage)) if shortage.recheck_at <= Instant::now() => {
                shortage.space.clone()
            }
            (None, _) => return previous,
        };
        let low_watermark = previous.filter(|_| is_recheck).map(|shortage| shortage.low_watermark);
        let snapshot = self.usage_snapshot(|flow, record| {
            let has_port = record.address.is_some() && PortSpace::of(record) == space;
            FlowUsage { amount: has_port.into(), priority: priority(flow) }
        });
        let held = snapshot.active.len();
        let is_short = match low_watermark {
            Some(low_watermark) => held > low_watermark,
            // Connections in TIME_WAIT also take ports, and closing open flows does not free those.
            None => held >= farspan_sys::egress::ephemeral_ports() / 2,
        };
        let wanted = if is_recheck { 0 } else { held / PORT_SHED_DIVISOR };
        let caps = &self.shedder.port_caps;
        if !is_short {
            caps.clear();
            return None;
        }
        let reason = self.shed_reason(CloseCode::OutOfPorts, "has run out of source ports");
        let excess = wanted.saturating_sub(snapshot.releasing);
        let victims = caps.select_and_cap(snapshot.active, excess, CapScope::Service);
        victims.iter().for_each(|victim| victim.owner.shed(&reason));
        caps.has_any().then(|| PortShortage {
            space,
            // The shortage ends only well below the level that shedding restores.
            low_watermark: low_watermark.unwrap_or(held + snapshot.releasing - 2 * wanted),
            recheck_at: Instant::now() + PORT_RECHECK_INTERVAL,
        })
    }

    fn shed_reason(&self, code: CloseCode, shortage: &str) -> CloseReason {
        code.by(Party::Node).with_detail(format_args!(
            "node {} {shortage}, and this client held the most",
            self.node
        ))
    }

    fn idle_close_reason(&self, code: CloseCode, resource: &str) -> CloseReason {
        code.by(Party::Node).with_detail(format_args!(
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

pub(crate) fn has_shedder() -> bool {
    SHEDDER.get().is_some()
}

pub(crate) fn wake_shedder() {
    if let Some(shedder) = SHEDDER.get() {
        shedder.unpark();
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

/// Handshakes and flows are shed first, starting with the newest, as if they had been refused. A
/// connection with open requests is shed last.
fn priority(flow: &Flow) -> u64 {
    match flow.is_connection() {
        true if flow.idle_since.is_busy() => 0,
        _ => u64::MAX - flow.age().as_micros() as u64,
    }
}

fn measure_descriptors(flow: &Flow, record: &Record) -> FlowUsage {
    // A request that runs in its connection's task counts the socket, and is shed in its place.
    if flow.flags.has(FlowFlag::HasInlineFlow) {
        return FlowUsage { amount: 0, priority: 0 };
    }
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

fn capped_reason(code: CloseCode, resource: &str) -> CloseReason {
    code.by(Party::Node)
        .with_detail(format_args!("{resource} are short, and this client holds the most"))
}
