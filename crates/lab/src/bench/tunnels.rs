//! Other people's tunnels on the long link, and a copy by rsync.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use farspan_lab::peers::{listening, ssh, sshd};
use farspan_lab::{Process, run, tool};

use crate::Target::AtLeast;
use crate::iperf::{Server, mean};
use crate::testbed::{IPERF_PORT, Testbed};
use crate::{Measurement, figure};

pub fn long_link() -> Vec<Measurement> {
    let Testbed { pair, .. } = &Testbed::on_long_link(0.01);
    let forwarded = pair.forward(IPERF_PORT);
    let direct = SocketAddr::from((pair.links[0].addresses[1], IPERF_PORT));
    let far = pair.exit.host();
    let ip = direct.ip();
    let rate = |port| {
        mean(
            &far.within(|| Server::listen(5201))
                .connect(([127, 0, 0, 1], port).into(), 12, &["-R"])
                .rates()[6..],
        )
    };
    let ours = rate(forwarded.port());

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

    let near = pair.links[0].addresses[0];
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
    let copy = |address: SocketAddr, megabytes: u64| {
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
    let copies = [copy(forwarded, 1000), copy(direct, 60)];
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
