//! The link emulator: a TUN device on each of two hosts, and a [`LinkModel`] each way between them.
//!
//! The devices offload segmentation and coalescing as a network card does, which lets two cores
//! carry gigabits beside the programs under test. The model sees each packet of a frame by itself,
//! so delay, queueing and loss fall on single packets. Those that are due together leave as one
//! frame again.

mod frame;
#[cfg(test)]
mod tests;

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use farspan_quic::proto::link_model::{LinkCounters, LinkModel, LinkParams};
use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tun_rs::{DeviceBuilder, SyncDevice};

use self::frame::{Batch, Frame, MAX_FRAME, Slice};
use crate::Host;

const MTU: u16 = 1500;
/// How often a busy link moves packets. Each crossing is late by up to twice this.
const TICK: Duration = Duration::from_micros(250);
/// Frames that wait while the emulator is not running. A drop here would be loss that no shape
/// asked for.
const DEVICE_QUEUE: u32 = 20_000;
/// A frame below this size is copied, so that it does not hold a buffer for the largest.
const SMALL_FRAME: usize = 4096;

pub struct EmulatedLink {
    /// The addresses of the first host and the second.
    pub addresses: [Ipv4Addr; 2],
    devices: [(Host, String); 2],
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    /// The direction from the first host, and the direction from the second.
    models: Mutex<[LinkModel<Slice>; 2]>,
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

    /// A link from `host`, at end 0, that takes all its traffic to `router`.
    pub fn with_default_route(host: &Host, router: &Host, shape: LinkParams) -> Self {
        let link = Self::new([host, router], shape);
        host.ip(&format!("route add default via {}", link.addresses[1]));
        link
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

    /// Drops everything in both directions, and tells neither host.
    pub fn cut(&self) {
        self.shared.models.lock().iter_mut().for_each(|model| model.params.loss = 1.0);
    }

    /// The name of the interface on the host at `end`.
    pub fn interface(&self, end: usize) -> &str {
        &self.devices[end].1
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
        let mut buffers = Buffers::default();
        while !self.is_closed.load(Relaxed) {
            let mut models = self.models.lock();
            let mut busy = false;
            for (from, model) in models.iter_mut().enumerate() {
                busy |= buffers.ingress(&devices[from], model, self.blocks_udp.load(Relaxed));
                buffers.egress(model, &devices[1 - from]);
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

#[derive(Default)]
struct Buffers {
    /// Buffers for the largest frame. New ones would cost a page fault for every three packets.
    spare: Vec<Vec<u8>>,
    batch: Batch,
}

impl Buffers {
    /// Returns whether the device had anything.
    fn ingress(
        &mut self,
        device: &SyncDevice,
        model: &mut LinkModel<Slice>,
        blocks_udp: bool,
    ) -> bool {
        let mut any = false;
        while let Some(frame) = self.read(device) {
            any = true;
            if blocks_udp && frame.is_udp() {
                continue;
            }
            let now = Instant::now();
            for packet in frame.packets() {
                let size = packet.size();
                model.send(now, packet, size);
            }
        }
        any
    }

    fn read(&mut self, device: &SyncDevice) -> Option<Frame> {
        let mut buffer = self.spare.pop().unwrap_or_else(|| Vec::with_capacity(MAX_FRAME));
        buffer.clear();
        let length = rustix::io::read(device.as_fd(), spare_capacity(&mut buffer)).unwrap_or(0);
        if length >= SMALL_FRAME {
            return Some(Frame::parse(buffer));
        }
        let frame = (length > 0).then(|| Frame::parse(buffer.clone()));
        self.spare.push(buffer);
        frame
    }

    /// Delivers the packets that are due.
    fn egress(&mut self, model: &mut LinkModel<Slice>, device: &SyncDevice) {
        let now = Instant::now();
        while let Some(packet) = model.receive(now) {
            if !self.batch.accepts(&packet, device.udp_gso()) {
                self.flush(device);
            }
            self.batch.push(packet);
        }
        self.flush(device);
    }

    fn flush(&mut self, device: &SyncDevice) {
        // What a host refuses is lost, as on any link.
        let written = self.batch.flush(|parts| _ = device.send_vectored(parts));
        let buffers = written.filter_map(Slice::into_buffer);
        self.spare.extend(buffers.filter(|buffer| buffer.capacity() >= MAX_FRAME));
    }
}
