//! The shield: its trie against the kernel's, XDP against user space, and what watching costs.

use std::fs;
use std::hint::black_box;
use std::net::{Ipv4Addr, UdpSocket};
use std::thread::sleep;
use std::time::{Duration, Instant};

use aya::maps::LpmTrie;
use aya::maps::lpm_trie::Key;
use aya::programs::{TestRun, TestRunOptions, Xdp};
use farspan_lab::{Host, Node, on_core, privileged_farspan};
use farspan_shield::proto::prefixes::PrefixSet;
use fastrand::Rng;
use ipnet::{IpNet, Ipv4Net};
use rustix::time::{ClockId, clock_gettime};

use crate::Target::{AtLeast, AtMost};
use crate::relays::cpu_per_connection;
use crate::{Measurement, figure, medians};

const ROUNDS: usize = 5;
const FORWARD: &str =
    "[[forward]]\nname = 'bench'\nlisten = '0.0.0.0:8000'\nprotocol = 'udp'\nto = '127.0.0.1:9'";

/// A million prefixes, spread evenly, which is the worst case for a trie. Four in five are hosts,
/// as in public feeds.
fn million() -> Vec<Ipv4Net> {
    let mut random = Rng::with_seed(1);
    let length = |random: &mut Rng| if random.u8(..5) == 0 { random.u8(22..32) } else { 32 };
    (0..1_000_000)
        .map(|_| {
            Ipv4Net::new_assert(Ipv4Addr::from_bits(random.u32(..)), length(&mut random)).trunc()
        })
        .collect()
}

fn text(prefixes: &[Ipv4Net]) -> String {
    prefixes.iter().map(|prefix| format!("{prefix}\n")).collect()
}

pub fn prefixes() -> Vec<Measurement> {
    let all = million();
    let set: PrefixSet = all.iter().copied().map(IpNet::from).collect();
    let mut bpf = aya::Ebpf::load(aya::include_bytes_aligned!("lpm.o")).unwrap();
    let mut trie = LpmTrie::<_, [u8; 4], u8>::try_from(bpf.map_mut("trie").unwrap()).unwrap();
    all.iter().for_each(|prefix| {
        trie.insert(&Key::new(prefix.prefix_len().into(), prefix.addr().octets()), 1, 0).unwrap()
    });
    let program: &mut Xdp = bpf.program_mut("lookups").unwrap().try_into().unwrap();
    program.load().unwrap();
    let ours = || {
        const COUNT: usize = 50_000_000;
        let mut random = Rng::new();
        let start = Instant::now();
        black_box(
            (0..COUNT)
                .filter(|_| {
                    set.contains(black_box(Ipv4Addr::from_bits(random.u64(..) as u32).into()))
                })
                .count(),
        );
        COUNT as f64 / start.elapsed().as_secs_f64() / 1e6
    };
    let kernel = || {
        let options =
            TestRunOptions { data_in: Some(&[0; 64]), repeat: 10_000, ..TestRunOptions::new() };
        // The duration is that of one run, which makes a hundred lookups.
        100.0 / program.test_run(options).unwrap().duration.as_secs_f64() / 1e6
    };
    let [ours, kernel] = on_core(0, || medians(ROUNDS, [&ours, &kernel]));

    let load = || {
        let node = Node::running("bench", &format!("[shield]\n#list\n{FORWARD}"));
        fs::write(node.path("list.txt"), text(&all)).unwrap();
        node.edit("#list", "deny_files = 'list.txt'");
        let before = node.worker().memory();
        let start = Instant::now();
        node.reload();
        let seconds = start.elapsed().as_secs_f64();
        assert_eq!(node.status()["shield"]["lists"][0]["prefixes"], all.len());
        (seconds, (node.worker().peak_memory() - before) as f64 / 1e6)
    };
    let [seconds, memory] = medians(3, [&|| load().0, &|| load().1]);
    vec![
        Measurement::new(
            "lookups a second among a million, on one core",
            ours,
            " million",
            AtLeast(50.0),
        ),
        Measurement::new(
            "the same against the kernel's LPM trie",
            ours / kernel,
            "×",
            AtLeast(20.0),
        )
        .beside(format!("million a second: the kernel {}", figure(kernel))),
        Measurement::new("a reload that reads them from a file", seconds, " s", AtMost(1.0)),
        Measurement::new("the most memory that this adds", memory, " MB", AtMost(64.0)),
    ]
}

/// A veth pair receives on the sender's time. What sending costs is found with frames for another
/// machine, which are discarded at once, and is taken off both figures.
pub fn xdp() -> Vec<Measurement> {
    const BATCHES: usize = 10_000;
    const BATCH: [&[u8]; 64] = [&[0; 64]; 64];
    let list = text(&million()) + "198.18.0.1";
    let measure = |keys: &str, is_astray: bool| {
        let config = format!("threads = 1\n[shield]\ndeny_files = 'list.txt'\n{keys}\n{FORWARD}");
        let outside = Host::current().add_external_peer();
        let mut node = Node::new("bench", &config);
        fs::write(node.path("list.txt"), &list).unwrap();
        on_core(0, || node.start_by(privileged_farspan().arg("run")));
        // Each batch then arrives as single packets, as a flood from many sources would.
        outside.ip("link set out0 gso_max_segs 1");
        if is_astray {
            outside.ip("neighbour add 192.0.2.1 lladdr 02:00:00:00:00:01 dev out0");
        }
        let socket = outside.within(|| UdpSocket::bind("198.18.0.1:0")).unwrap();
        socket.connect("192.0.2.1:8000").unwrap();
        let socket = socket.into();
        let spent = || {
            node.worker().cpu_time()
                + Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap()
        };
        let before = spent();
        // The sender pauses, so that user space keeps up and the socket drops nothing.
        on_core(1, || {
            (0..BATCHES / 2).for_each(|_| {
                (0..2).for_each(|_| _ = farspan_sys::udp::send(&socket, None, &BATCH));
                sleep(Duration::from_micros(200));
            })
        });
        let spent = spent() - before;
        sleep(Duration::from_secs(1));
        let shield = node.status()["shield"].take();
        let dropped =
            if keys.is_empty() { &shield["listed"] } else { &shield["xdp"]["dropped"]["list"] }
                .as_f64()
                .unwrap();
        assert!(is_astray || dropped > 0.95 * (BATCHES * BATCH.len()) as f64, "{shield}");
        1e9 * spent.as_secs_f64() / (BATCHES * BATCH.len()) as f64
    };
    let fresh = |keys, is_astray| Host::create().within(|| measure(keys, is_astray));
    let [kernel, user, sending] = medians(
        ROUNDS,
        [&|| fresh("xdp = 'edge0'", false), &|| fresh("", false), &|| fresh("", true)],
    );
    let [kernel, user] = [kernel - sending, user - sending];
    let ratio = Measurement::new(
        "drops for each CPU second, against user space",
        user / kernel,
        "×",
        AtLeast(3.0),
    );
    vec![ratio.beside(format!(
        "ns for each: XDP {}, user space {}, and {} to send it",
        figure(kernel),
        figure(user),
        figure(sending)
    ))]
}

pub fn watch() -> Vec<Measurement> {
    let [on, off] = cpu_per_connection(
        ["[shield]\nmode = 'watch'", "[shield]\nmode = 'off'"],
        Duration::from_secs(30),
    );
    let cost = Measurement::new(
        "new connections lost to `watch`",
        100.0 * (1.0 - off / on),
        "%",
        AtMost(3.0),
    );
    vec![cost.beside(format!(
        "µs of CPU for each: {} with it, {} without",
        figure(on),
        figure(off)
    ))]
}
