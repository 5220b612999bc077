//! Loads the shield's XDP program, `filter.c`, and fills its maps. The shield decides their
//! contents.

mod bpf;

use std::collections::HashMap;
use std::hash::Hash;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, bail, ensure};
use aya::maps::lpm_trie::Key;
use aya::maps::{Array, LpmTrie, Map, MapData, PerCpuArray};
use aya::programs::Xdp;
use aya::util::KernelVersion;
use aya::{Ebpf, EbpfLoader, Pod};
use farspan_model::Protocol;
use farspan_model::units::Rate;
use ipnet::IpNet;
use rustix::io::Errno;

const OBJECT: &[u8] = aya::include_bytes_aligned!("filter.o");

/// These are `struct address`, `struct port` and `struct prefix` in `filter.c`.
type AddressKey = [u32; 5];
type PortKey = [u32; 6];
type PrefixKey = Key<[u32; 6]>;

/// One loaded copy of the program. Ports and prefixes change in place. The block lists and the SYN
/// limit are fixed, so changing them takes a new copy, which replaces this one atomically.
pub struct XdpFilter {
    bpf: Ebpf,
    ports: MirroredMap<PortKey>,
    local_addresses: MirroredMap<AddressKey>,
    prefixes: LpmTrie<MapData, [u32; 6], u64>,
    drops: PerCpuArray<MapData, u64>,
    /// The totals of `drops` when they were last read.
    last_drops: DropCounts,
}

/// The block lists of one address family, as the shield's trie.
pub struct FlatTrie<'a> {
    pub nodes: &'a [[u64; 3]],
    pub root_bits: u32,
}

/// What a prefix means: exempt, banned, or blocked from connecting to one service.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scope(u32);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ScopedPrefix {
    pub scope: Scope,
    pub prefix: IpNet,
}

/// A port whose packets are filtered, with the scope of its service.
pub struct FilterPort {
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub scope: Scope,
}

/// Dropped packets by cause. `rule` includes bans.
#[derive(Default)]
pub struct DropCounts {
    pub list: u64,
    pub rule: u64,
    pub syn_limit: u64,
}

/// A hash map in the kernel with a copy of its contents, so that only changes are written.
struct MirroredMap<K> {
    map: aya::maps::HashMap<MapData, K, u32>,
    contents: HashMap<K, u32>,
}

impl Scope {
    pub const NEVER_BLOCK: Self = Self(0);
    pub const BANNED: Self = Self(1);

    pub fn service(index: usize) -> Self {
        Self(Self::BANNED.0 + 1 + index as u32)
    }
}

impl XdpFilter {
    pub fn load(v4: FlatTrie<'_>, v6: FlatTrie<'_>, syn_limit: Rate) -> Result<Self> {
        ensure!(cfg!(target_endian = "little"), "the program is built for little-endian machines");
        let lists = [("list4", v4.nodes), ("list6", v6.nodes)];
        let mut loader = EbpfLoader::new();
        for (name, nodes) in lists {
            loader.map_max_entries(name, nodes.len() as u32);
        }
        let mut bpf = loader.btf(None).load(OBJECT)?;
        for (name, nodes) in lists {
            let Some(Map::Array(array)) = bpf.map(name) else { bail!("it has no {name}") };
            bpf::fill_array(array, nodes)?;
        }
        <&mut Xdp>::try_from(bpf.program_mut("filter").context("it has no filter")?)?.load()?;
        let mut take = |name| bpf.take_map(name).with_context(|| format!("it has no {name}"));
        let syn_burst = syn_limit.period.as_nanos() as u64;
        let syn_interval = syn_burst / u64::from(syn_limit.count);
        let settings = [v4.root_bits.into(), v6.root_bits.into(), syn_interval, syn_burst];
        Array::<_, [u64; 4]>::try_from(take("settings")?)?.set(0, settings, 0)?;
        Ok(Self {
            ports: MirroredMap::new(take("ports")?)?,
            local_addresses: MirroredMap::new(take("own_addresses")?)?,
            prefixes: take("prefixes")?.try_into()?,
            drops: take("drops")?.try_into()?,
            last_drops: DropCounts::default(),
            bpf,
        })
    }

    /// Returns a link, which keeps the program on `interface` until every copy of it is closed.
    pub fn attach(&self, interface: &str) -> Result<OwnedFd> {
        Ok(bpf::attach_xdp(self.program()?, crate::host::ethernet_index(interface)?)?)
    }

    /// Makes `link` run this program in place of its current one.
    pub fn replace_on(&self, link: BorrowedFd<'_>) -> Result<()> {
        Ok(bpf::replace_program(link, self.program()?)?)
    }

    /// A wildcard port covers only these addresses, so that forwarded packets are left alone.
    pub fn set_local_addresses(&mut self, addresses: Vec<IpAddr>) -> Result<()> {
        self.local_addresses.set(addresses.into_iter().map(|ip| (address_key(ip), 0)).collect())
    }

    pub fn set_ports(&mut self, ports: &[FilterPort]) -> Result<()> {
        self.ports.set(ports.iter().map(|port| (port_key(port), port.scope.0)).collect())
    }

    pub fn insert_prefix(&mut self, prefix: ScopedPrefix) -> Result<()> {
        Ok(self.prefixes.insert(&prefix_key(prefix), 0, 0)?)
    }

    pub fn remove_prefix(&mut self, prefix: ScopedPrefix) -> Result<()> {
        Ok(self.prefixes.remove(&prefix_key(prefix))?)
    }

    /// Returns the packets that `prefix` has dropped since it was inserted.
    pub fn prefix_drops(&self, prefix: ScopedPrefix) -> Result<u64> {
        Ok(self.prefixes.get(&prefix_key(prefix), 0)?)
    }

    /// Returns the drops since the last call.
    pub fn take_drops(&mut self) -> Result<DropCounts> {
        let take = |cause: u32, last: &mut u64| {
            let total = self.drops.get(&cause, 0)?.iter().sum();
            anyhow::Ok(total - std::mem::replace(last, total))
        };
        Ok(DropCounts {
            list: take(0, &mut self.last_drops.list)?,
            rule: take(1, &mut self.last_drops.rule)?,
            syn_limit: take(2, &mut self.last_drops.syn_limit)?,
        })
    }

    fn program(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.bpf.program("filter").context("it has no filter")?.fd()?.as_fd())
    }
}

/// Explains an error of [`XdpFilter`] to the operator.
pub fn explain(error: &anyhow::Error) -> String {
    const DENIED: &str =
        "permission denied; it needs root, or CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN";
    // Before Linux 5.11, maps count against `RLIMIT_MEMLOCK`, and fail with `EPERM` beyond it.
    let locks_memory =
        KernelVersion::current().is_ok_and(|version| version < KernelVersion::new(5, 11, 0));
    match error.chain().find_map(|cause| Errno::from_io_error(cause.downcast_ref::<io::Error>()?)) {
        Some(Errno::PERM) if locks_memory => {
            format!("{DENIED}, and on this kernel also `ulimit -l unlimited`")
        }
        Some(Errno::PERM) => DENIED.into(),
        Some(Errno::NODEV) => "there is no such interface".into(),
        Some(Errno::BUSY | Errno::EXIST) => "another XDP program is attached to it".into(),
        _ => format!("{error:#}"),
    }
}

impl<K: Pod + Eq + Hash> MirroredMap<K> {
    fn new(map: Map) -> Result<Self> {
        Ok(Self { map: map.try_into()?, contents: HashMap::new() })
    }

    fn set(&mut self, wanted: HashMap<K, u32>) -> Result<()> {
        for key in self.contents.keys().filter(|key| !wanted.contains_key(key)) {
            self.map.remove(key)?;
        }
        for (key, value) in
            wanted.iter().filter(|(key, value)| self.contents.get(key) != Some(value))
        {
            self.map.insert(key, value, 0)?;
        }
        self.contents = wanted;
        Ok(())
    }
}

fn address_key(ip: IpAddr) -> AddressKey {
    let octets = match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let word = |at: usize| u32::from_ne_bytes(octets.as_chunks().0[at]);
    [ip.is_ipv6().into(), word(0), word(1), word(2), word(3)]
}

fn port_key(port: &FilterPort) -> PortKey {
    let [family, a, b, c, d] = address_key(port.address.ip().to_canonical());
    let protocol =
        if port.protocol == Protocol::Tcp { libc::IPPROTO_TCP } else { libc::IPPROTO_UDP };
    [family, a, b, c, d, u32::from(port.address.port()) | (protocol as u32) << 16]
}

/// The 64 bits of the scope and the family count towards the key's length.
fn prefix_key(ScopedPrefix { scope, prefix }: ScopedPrefix) -> PrefixKey {
    let [family, a, b, c, d] = address_key(prefix.network());
    Key::new(64 + u32::from(prefix.prefix_len()), [scope.0, family, a, b, c, d])
}
