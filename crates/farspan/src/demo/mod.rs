//! `farspan demo`: three real nodes and an origin on loopback, with emulated links between the
//! nodes. It needs no root, and leaves nothing behind.

mod link;
mod traffic;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use farspan_mesh::trust::MeshCa;
use farspan_model::units::millis;
use farspan_net::Runtimes;
use farspan_node::config::Config;
use farspan_node::confinement::SandboxState;
use farspan_node::logging::FlowLog;
use farspan_node::membership::Membership;
use farspan_node::node::Node;
use farspan_node::worker::WorkerBuilder;
use farspan_quic::proto::link_model::LinkParams;
use parking_lot::Mutex;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use traffic::DemoStats;

use crate::cli::DemoArgs;
use crate::output::{eprint, print, print_json};

const RTT: Duration = Duration::from_millis(282);
const MEGABITS: f64 = 1000.0;
const DETOUR_RTT: Duration = Duration::from_millis(60);
const LOSS: f64 = 0.01;
/// Joining and the trunk's handshake take about six round trips.
const SETUP_TIMEOUT: Duration = Duration::from_secs(30);
const ADMIN_PORT: u16 = 9180;
const BAR_WIDTH: usize = 30;

pub async fn run(args: &DemoArgs, log: FlowLog) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let folder = tempfile::tempdir()?;
    let emulator = Runtimes::start(1)?;
    let mut nodes = Vec::new();
    eprint(format_args!(
        "client → node near ══ {MEGABITS} Mbit/s, {} ms round trip, {}% loss each way ══ node far → origin\n\n\
         Everything runs on this machine. Founding a mesh, and joining it across the link…",
        RTT.as_millis(),
        LOSS * 100.0
    ));
    let outcome = tokio::select! {
        outcome = show(args, log, folder.path(), &emulator, &mut nodes) => outcome,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    emulator.stop();
    nodes.iter().for_each(|node| node.abort());
    outcome
}

/// Sets the nodes up and runs the demo. The `emulator` thread runs the links, the origin and the client.
async fn show(
    args: &DemoArgs,
    log: FlowLog,
    folder: &Path,
    emulator: &Runtimes,
    nodes: &mut Vec<Arc<Node>>,
) -> Result<()> {
    let (source, echo) = traffic::start_origin(emulator.next())?;
    let port = std::net::TcpListener::bind(("127.0.0.1", ADMIN_PORT)).map_or(0, |_| ADMIN_PORT);
    // The other nodes find this one by their invitations. It dials none, since the links carry only UDP.
    let near = node_config(
        folder,
        "near",
        &format!(
            "[mesh]\nlisten = '127.0.0.1:0'\nadvertise = '127.0.0.1:1'\ntransport = 'tls'\n\
         [[forward]]\nname = 'download'\nlisten = '127.0.0.1:0'\nto = '{source}@far'\n\
         [[forward]]\nname = 'echo'\nlisten = '127.0.0.1:0'\nto = '{echo}@far'\n\
             [[forward]]\nname = 'web'\nlisten = '127.0.0.1:0'\nto = '{echo}@far'\ndeny = '127.0.0.66'\n\
             [admin]\nlisten = '127.0.0.1:{port}'"
        ),
    )?;
    let identity = MeshCa::init(&near.node.state_dir, "near".parse()?)?;
    let sandbox = SandboxState::for_demo(&near)?;
    let started = WorkerBuilder {
        has_store: true,
        sandbox,
        ..WorkerBuilder::new(Membership::of(&near)?, near.clone())
    }
    .start(log)
    .await?;
    let near_node = started.worker.node.clone();
    nodes.push(near_node.clone());
    started.worker.admin_address.inspect(|address| {
        eprint(format_args!(
            "The dashboard is at http://{address}/ for as long as this runs; try --for 10m."
        ))
    });
    let services = near_node.status().await.services;
    let authority = MeshCa::load(&near.node.state_dir, &identity)?.context("near has no CA")?;
    let invite = |name: &str, shape| {
        let link_address = link::start(
            emulator.next(),
            near_node.mesh_address.context("near does not listen")?,
            shape,
        )?;
        let expires = SystemTime::now() + SETUP_TIMEOUT + args.duration;
        let token = authority.invite(name.parse()?, 1, expires, vec![link_address.into()])?;
        anyhow::Ok(token.expose_secret())
    };
    let token = invite("far", LinkParams { loss: LOSS, ..LinkParams::new(RTT, MEGABITS) })?;
    let far = node_config(
        folder,
        "far",
        &format!("[mesh]\ntransport = 'quic'\nexpose = ['{source}', '{echo}']\njoin = '{token}'"),
    )?;
    let far_node = timeout(SETUP_TIMEOUT, async {
        let far_node = start(&far, nodes).await?;
        near_node.mesh().route(far_node.mesh().name(), SETUP_TIMEOUT).await?;
        anyhow::Ok(far_node)
    });
    let far_node = far_node.await.context("the nodes did not find each other")??;

    // The transit node advertises its link's address from the start, so its port is chosen here.
    let port = std::net::UdpSocket::bind("127.0.0.1:0")?.local_addr()?;
    let short = LinkParams::new(DETOUR_RTT / 2, MEGABITS);
    let link_address = link::start(emulator.next(), port, short)?;
    let token = invite("mid", short)?;
    let mid = node_config(
        folder,
        "mid",
        &format!(
            "[mesh]\ntransport = 'quic'\nlisten = '{port}'\nadvertise = '{link_address}'\njoin = '{token}'"
        ),
    )?;
    let detour = async {
        sleep(args.duration.mul_f64(0.3)).await;
        eprint(format_args!(
            "      Node mid joins, {} ms from each of the two.",
            DETOUR_RTT.as_millis() / 2
        ));
        let mid = start(&mid, nodes).await?;
        sleep(args.duration.mul_f64(0.45)).await;
        eprint("      Node mid crashes.");
        mid.abort();
        std::future::pending().await
    };

    let stats = Arc::new(Mutex::new(DemoStats::default()));
    let client = emulator.next().spawn(traffic::client(
        services[0].listen[0].parse()?,
        services[1].listen[0].parse()?,
        services[2].listen[0].parse()?,
        stats.clone(),
    ));
    tokio::select! {
        failure = client => failure?,
        failure = detour => failure,
        outcome = report(args, &stats, &far_node) => outcome,
    }
}

fn node_config(folder: &Path, name: &str, rest: &str) -> Result<Config> {
    let text = format!("[node]\nname = '{name}'\nstate_dir = '{name}'\nthreads = 1\n{rest}");
    Ok(farspan_node::config::parse(&text, &folder.join("farspan.toml"))?)
}

async fn start(config: &Config, nodes: &mut Vec<Arc<Node>>) -> Result<Arc<Node>> {
    let (node, joining) = Node::start_minimal(config, Membership::of(config)?).await?;
    nodes.push(node.clone());
    if let Some(joining) = joining {
        node.join(joining).await?;
    }
    Ok(node)
}

/// Prints a line each second.
async fn report(args: &DemoArgs, stats: &Mutex<DemoStats>, sender: &Node) -> Result<()> {
    eprint("The trunk is up. One TCP download, and beside it a small echo on a second flow:\n");
    if !args.output.json {
        print(format_args!(
            "{:>4}  {:>13}  {:BAR_WIDTH$}  {:>7}  {:>5}  path",
            "time", "download", "", "echo", "loss"
        ))?;
    }
    let start = Instant::now();
    let mut since = start;
    let mut before = 0;
    for second in 1..=args.duration.as_secs_f64().ceil() as u64 {
        tokio::time::sleep_until((start + Duration::from_secs(second)).into()).await;
        let now = Instant::now();
        let DemoStats { bytes: total, echo } = *stats.lock();
        let rate = (total - before) as f64 * 8e-6 / (now - since).as_secs_f64();
        let near = sender.mesh().nodes().into_iter().find(|node| node.name == "near");
        let (loss, path) =
            near.map(|near| (near.loss.unwrap_or(0.0), near.path)).unwrap_or_default();
        since = now;
        before = total;
        if args.output.json {
            print_json(&json!({
                "second": second, "mbit_per_s": rate.round(), "bytes": total,
                "echo_ms": echo.map(millis), "loss": loss, "path": path,
            }))?;
        } else {
            let bar = "█".repeat(((rate / MEGABITS).min(1.0) * BAR_WIDTH as f64).round() as usize);
            let echo = echo.map_or("-".into(), |echo| format!("{} ms", echo.as_millis()));
            print(format_args!(
                "{second:>3}s  {rate:>6.0} Mbit/s  {bar:BAR_WIDTH$}  {echo:>7}  {:>4.1}%  {}",
                loss * 100.0,
                path.join(" → ")
            ))?;
        }
    }
    ensure!(before > 0, "no data arrived");
    eprint(format_args!("\n{} MB arrived, and every byte was checked.", before / 1_000_000));
    Ok(())
}
