//! The link emulator: a TUN device on each of two hosts, and a [`LinkModel`] each way between them.
//!
//! The devices offload segmentation and coalescing as a network card does, which lets two cores
//! carry a gigabit beside the programs under test. Between them everything is cut to the MTU, so
//! delay, queueing and loss fall on single packets.

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use farspan_quic::proto::link_model::{LinkCounters, LinkModel, LinkParams};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tun_rs::{DeviceBuilder, GROTable, SyncDevice, VIRTIO_NET_HDR_LEN};

use crate::Host;

const MTU: u16 = 1500;
/// How often a busy link moves packets. Each crossing is late by up to twice this.
const TICK: Duration = Duration::from_micros(250);
/// Frames that wait while the emulator is not running. A drop here would be loss that no shape
/// asked for.
const DEVICE_QUEUE: u32 = 20_000;
/// Room for the packets of one segmented or coalesced frame.
const BATCH: usize = 128;
const MAX_FRAME: usize = VIRTIO_NET_HDR_LEN + 65_535;

pub struct EmulatedLink {
    /// The addresses of the first host and the second.
    pub addresses: [Ipv4Addr; 2],
    devices: [(Host, String); 2],
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    /// The direction from the first host, and the direction from the second.
    models: Mutex<[LinkModel<Vec<u8>>; 2]>,
    blocks_udp: AtomicBool,
    is_closed: AtomicBool,
}

impl EmulatedLink {
    pub fn new(hosts: [&Host; 2], shape: LinkParams) -> Self {
        static CREATED: AtomicU8 = AtomicU8::new(0);
        let number = CREATED.fetch_add(1, Relaxed);
        // RFC 2544 sets this range aside for benchmarks.
        let addresses = [1, 2].map(|end| Ipv4Addr::new(198, 18, number, end));
        let devices = [0, 1].map(|end| {
            let device = DeviceBuilder::new().ipv4(addresses[end], 24, None).mtu(MTU).offload(true);
            let device = hosts[end].within(|| device.build_sync().unwrap());
            hosts[end]
                .ip(&format!("link set {} txqueuelen {DEVICE_QUEUE}", device.name().unwrap()));
            device.set_nonblocking(true).unwrap();
            device
        });
        let models = Mutex::new([1, 2].map(|seed| LinkModel::new(shape, seed)));
        let shared = Arc::new(Shared { models, blocks_udp: false.into(), is_closed: false.into() });
        let names = [0, 1]
            .map(|end| (hosts[end].clone(), hosts[end].within(|| devices[end].name().unwrap())));
        let worker = shared.clone();
        let thread = thread::Builder::new().name("link".into());
        let thread = thread.spawn(move || worker.run(&devices)).unwrap();
        Self { addresses, devices: names, shared, thread: Some(thread) }
    }

    /// Changes the direction from the first host, and the one from the second. A `loss` of 1 cuts
    /// it.
    pub fn reshape(&self, shapes: [LinkParams; 2]) {
        self.shared
            .models
            .lock()
            .iter_mut()
            .zip(shapes)
            .for_each(|(model, shape)| model.params = shape);
    }

    /// Drops all UDP, as a firewall that passes only TCP does.
    pub fn block_udp(&self, blocks: bool) {
        self.shared.blocks_udp.store(blocks, Relaxed);
    }

    /// Gives the host at `end` another address, as a NAT does when it rebinds.
    pub fn renumber(&mut self, end: usize) {
        let (host, device) = &self.devices[end];
        let old = self.addresses[end];
        self.addresses[end] = (old.to_bits() + 2).into();
        host.sysctl("ipv4/conf/all/promote_secondaries", "1");
        host.ip(&format!("address add {}/24 dev {device}", self.addresses[end]));
        host.ip(&format!("address delete {old}/24 dev {device}"));
    }

    /// Whether no packet is on its way in either direction.
    pub fn is_idle(&self) -> bool {
        self.shared.models.lock().iter().all(|model| model.next_arrival().is_none())
    }

    /// The counts of the packets from the first host, and from the second.
    pub fn counts(&self) -> [LinkCounters; 2] {
        self.shared.models.lock().each_ref().map(|model| model.counts)
    }
}

impl Drop for EmulatedLink {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn run(&self, devices: &[SyncDevice; 2]) {
        let mut buffers = Buffers::new();
        while !self.is_closed.load(Relaxed) {
            let mut models = self.models.lock();
            let mut busy = false;
            for (from, model) in models.iter_mut().enumerate() {
                busy |= buffers.ingress(&devices[from], model, self.blocks_udp.load(Relaxed));
                while buffers.egress(model, &devices[1 - from]) {}
            }
            let next = models.iter().filter_map(LinkModel::next_arrival).min();
            drop(models);
            if busy {
                thread::sleep(TICK);
                continue;
            }
            let wait = next.map(|at| at.saturating_duration_since(Instant::now()));
            let wait = wait.unwrap_or(Duration::MAX).clamp(TICK, Duration::from_millis(50));
            let fds = devices.each_ref().map(AsFd::as_fd);
            let mut watched = fds.each_ref().map(|fd| PollFd::new(fd, PollFlags::IN));
            let _ = poll(&mut watched, Timespec::try_from(wait).ok().as_ref());
        }
    }
}

struct Buffers {
    frame: Vec<u8>,
    segments: Vec<Vec<u8>>,
    outgoing: Vec<Vec<u8>>,
    table: GROTable,
}

impl Buffers {
    fn new() -> Self {
        Self {
            frame: vec![0; MAX_FRAME],
            segments: vec![vec![0; MTU.into()]; BATCH],
            // The library coalesces into a buffer only if it has this much to spare.
            // Nothing but this capacity keeps the library from joining more than IP can carry.
            outgoing: (0..BATCH).map(|_| Vec::with_capacity(MAX_FRAME)).collect(),
            table: GROTable::default(),
        }
    }

    /// Returns whether the device had anything.
    fn ingress(
        &mut self,
        device: &SyncDevice,
        model: &mut LinkModel<Vec<u8>>,
        blocks_udp: bool,
    ) -> bool {
        let mut sizes = [0; BATCH];
        let mut any = false;
        while let Ok(count) =
            device.recv_multiple(&mut self.frame, &mut self.segments, &mut sizes, 0)
        {
            let now = Instant::now();
            for (segment, &size) in self.segments.iter().zip(&sizes[..count]) {
                // Byte 9 of an IPv4 header names the protocol.
                if !blocks_udp || segment[9] != 17 {
                    model.send(now, segment[..size].to_vec(), size);
                }
            }
            any = true;
        }
        any
    }

    /// Returns whether more may be due.
    fn egress(&mut self, model: &mut LinkModel<Vec<u8>>, device: &SyncDevice) -> bool {
        let now = Instant::now();
        let mut count = 0;
        for (buffer, packet) in
            self.outgoing.iter_mut().zip(std::iter::from_fn(|| model.receive(now)))
        {
            buffer.clear();
            buffer.resize(VIRTIO_NET_HDR_LEN, 0);
            buffer.extend_from_slice(&packet);
            count += 1;
        }
        // What a host refuses is lost, as on any link.
        let _ =
            device.send_multiple(&mut self.table, &mut self.outgoing[..count], VIRTIO_NET_HDR_LEN);
        count == BATCH
    }
}
