//! What the mesh does for one transfer: a short download, a failover, and other people's tunnels.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use farspan_lab::load::LoadGenerator;
use farspan_lab::peers::{listening, ssh, sshd};
use farspan_lab::{Host, LISTENS, LinkParams, Network, Process, run, tool};

use crate::Target::{AtLeast, AtMost};
use crate::iperf::{Server, mean};
use crate::{Measurement, figure, medians, percentile};

const ENTRANCE: &str = "127.0.0.1:8080";
const EXIT: &str = "[mesh]\nexpose = '127.0.0.1'";

fn entry() -> String {
    format!(
        "{LISTENS}\n[[forward]]\nname = 'bench'\nlisten = '{ENTRANCE}'\nto = '127.0.0.1:5201@exit'"
    )
}

/// Two nodes across the long link, and the origin's port as it is reached without them.
fn long_link(loss: f64) -> (Network, SocketAddr) {
    let shape = LinkParams { loss, ..LinkParams::new(Duration::from_millis(282), 1000.0) };
    let network = Network::new(&[("entry", &entry()), ("exit", EXIT)], &[([0, 1], shape)]);
    let direct = (network.links[0].addresses[1], 5201).into();
    (network, direct)
}

pub fn download() -> Vec<Measurement> {
    let measurement = |loss: f64| {
        let (network, direct) = long_link(loss);
        let listener = network.hosts[1].within(|| TcpListener::bind("0.0.0.0:5201").unwrap());
        let seconds = |address: SocketAddr, megabytes| {
            thread::scope(|scope| {
                scope.spawn(|| {
                    let mut client = listener.accept().unwrap().0;
                    let block = vec![0; 1_000_000];
                    client.read_exact(&mut [0]).unwrap();
                    (0..megabytes).for_each(|_| client.write_all(&block).unwrap());
                });
                let start = Instant::now();
                let mut stream = TcpStream::connect(address).unwrap();
                stream.write_all(b"?").unwrap();
                assert_eq!(
                    std::io::copy(&mut stream, &mut std::io::sink()).unwrap(),
                    megabytes * 1_000_000
                );
                start.elapsed().as_secs_f64()
            })
        };
        seconds(ENTRANCE.parse().unwrap(), 500);
        let [ours, direct] =
            medians(3, [&|| seconds(ENTRANCE.parse().unwrap(), 10), &|| seconds(direct, 10)]);
        Measurement::new(
            format!("10 MB on a new flow, {}% loss", loss * 100.0),
            direct / ours,
            "× direct",
            AtLeast(4.0),
        )
        .beside(format!("s: farspan {}, direct TCP {}", figure(ours), figure(direct)))
    };
    [0.0, 0.01].map(|loss| Host::create().within(|| measurement(loss))).into()
}

pub fn failover() -> Vec<Measurement> {
    let shape = |rtt| LinkParams::new(Duration::from_millis(rtt), 200.0);
    let nodes = [("entry", &*entry()), ("mid", LISTENS), ("exit", EXIT)];
    let mut network =
        Network::new(&nodes, &[([0, 2], shape(200)), ([0, 1], shape(20)), ([1, 2], shape(20))]);
    let start = Instant::now();
    network.nodes[0].await_path(&["entry", "mid", "exit"]);
    network.nodes[2].await_path(&["exit", "mid", "entry"]);
    let detour = start.elapsed().as_secs_f64();

    let origins = network.hosts[2].within(LoadGenerator::start);
    network.nodes[0].edit(
        "[[forward]]",
        &format!(
            "[[forward]]\nname = 'echo'\nlisten = '127.0.0.1:0'\nto = '{}@exit'\n[[forward]]",
            origins.echo_origin()
        ),
    );
    network.nodes[0].reload();
    let clients = LoadGenerator::start();
    let echoes = clients
        .open(network.nodes[0].address("echo"), 11)
        .iter()
        .map(|(_, time)| time.as_secs_f64() * 1e3)
        .collect();

    let listener = network.hosts[2].within(|| TcpListener::bind("127.0.0.1:5201").unwrap());
    let mut client = TcpStream::connect(ENTRANCE).unwrap();
    let mut data = vec![0; 200_000_000];
    fastrand::Rng::with_seed(1).fill(&mut data);
    let mut stall = Duration::ZERO;
    let mut arrived = 0;
    let mut rate = 0.0;
    thread::scope(|scope| {
        scope.spawn(|| listener.accept().unwrap().0.write_all(&data).unwrap());
        let mut buffer = vec![0; 1 << 20];
        let start = Instant::now();
        let mut last = Instant::now();
        while let count @ 1.. = client.read(&mut buffer).unwrap() {
            assert!(buffer[..count] == data[arrived..][..count]);
            (stall, last, arrived) = (stall.max(last.elapsed()), Instant::now(), arrived + count);
            if rate == 0.0 && arrived > data.len() / 2 {
                rate = arrived as f64 * 8e-6 / start.elapsed().as_secs_f64();
                network.nodes[1].kill();
            }
        }
    });
    assert_eq!(arrived, data.len());
    vec![
        Measurement::new("until both ends take the detour", detour, " s", AtMost(10.0)),
        Measurement::new(
            "a new flow's first echo by it",
            percentile(echoes, 50),
            " ms",
            AtMost(45.0),
        ),
        Measurement::new(
            "stall when the transit node is killed",
            stall.as_secs_f64(),
            " s",
            AtMost(2.0),
        )
        .beside(format!("every byte checked; {} of 200 Mbit/s through it before", figure(rate))),
    ]
}

pub fn tunnels() -> Vec<Measurement> {
    let (network, direct) = long_link(0.01);
    let far = &network.hosts[1];
    let ip = direct.ip();
    let rate = |port| {
        mean(
            &far.within(|| Server::listen(5201))
                .connect(([127, 0, 0, 1], port).into(), 12, &["-R"])
                .rates()[6..],
        )
    };
    let ours = rate(8080);

    let _sshd = far.within(|| sshd(&format!("{ip}:2222")));
    let forward = [
        "-c",
        "aes128-gcm@openssh.com",
        "-N",
        "-p",
        "2222",
        "-L",
        "8081:127.0.0.1:5201",
        &format!("lab@{ip}"),
    ];
    let _ssh = listening(Process::start(ssh().args(forward)), 8081);
    let by_ssh = rate(8081);

    let near = network.links[0].addresses[0];
    let config = format!(
        "[server]\nbind_addr = '{near}:2333'\n[server.services.bench]\ntoken = 't'\nbind_addr = '127.0.0.1:8082'\n\
         [client]\nremote_addr = '{near}:2333'\n[client.services.bench]\ntoken = 't'\nlocal_addr = '127.0.0.1:5201'"
    );
    fs::write("rathole.toml", config).unwrap();
    let rathole = |side| Process::start(tool("rathole").args([side, "rathole.toml"]));
    let _server = listening(rathole("--server"), 2333);
    let _client = listening(far.within(|| rathole("--client")), 8082);
    sleep(Duration::from_secs(1));
    let by_rathole = rate(8082);

    fs::write(
        "rsyncd.conf",
        format!("use chroot = no\n[all]\npath = {}\n", std::env::current_dir().unwrap().display()),
    )
    .unwrap();
    let daemon = [
        "--map-user=1000",
        "--map-group=1000",
        "rsync",
        "--daemon",
        "--no-detach",
        "--config=rsyncd.conf",
        "--port=5201",
    ];
    let _rsyncd = far.within(|| listening(Process::start(tool("unshare").args(daemon)), 5201));
    let copy = |address: &str, megabytes: u64| {
        File::create("source").unwrap().set_len(megabytes * 1_000_000).unwrap();
        let start = Instant::now();
        run(tool("rsync").args([
            "--whole-file",
            "--sparse",
            &format!("rsync://{address}/all/source"),
            "copy",
        ]))
        .success();
        megabytes as f64 * 8.0 / start.elapsed().as_secs_f64()
    };
    let copies = [copy(ENTRANCE, 1000), copy(&direct.to_string(), 60)];
    vec![
        Measurement::new(
            "one flow down the long link",
            ours / by_ssh.max(by_rathole),
            "×",
            AtLeast(1.0),
        )
        .beside(format!(
            "Mbit/s: farspan {}, rathole {}, ssh -L {}",
            figure(ours),
            figure(by_rathole),
            figure(by_ssh)
        )),
        Measurement::new(
            "an rsync:// copy, start to end",
            copies[0] / copies[1],
            "× direct",
            AtLeast(1.0),
        )
        .beside(format!(
            "Mbit/s: farspan {} for 1 GB, direct {} for 60 MB",
            figure(copies[0]),
            figure(copies[1])
        )),
    ]
}
