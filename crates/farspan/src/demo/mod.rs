//! `farspan demo`: three real nodes and an origin on loopback, with emulated links between the
//! nodes. It needs no root, and leaves nothing behind.

mod link;
mod traffic;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use farspan_config::Plan;
use farspan_logic::link::Shape;
use farspan_mesh::trust::Authority;
use farspan_model::units::millis;
use farspan_transport::Cores;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use traffic::Meter;

use crate::cli::Demo;
use crate::confinement::Confinement;
use crate::logging::FlowLog;
use crate::membership::Membership;
use crate::node::Node;
use crate::output::{print, print_json, remark};
use crate::worker::Launch;

const RTT: Duration = Duration::from_millis(282);
const MEGABITS: f64 = 1000.0;
const DETOUR_RTT: Duration = Duration::from_millis(60);
const LOSS: f64 = 0.01;
/// Joining and the trunk's handshake take about six round trips.
const SET_UP: Duration = Duration::from_secs(30);
const ADMIN_PORT: u16 = 9180;
const BAR_WIDTH: usize = 30;

pub async fn run(args: &Demo, log: FlowLog) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (folder, helper) = (tempfile::tempdir()?, Cores::start(1)?);
    let mut nodes = Vec::new();
    remark(format_args!(
        "client → node near ══ {MEGABITS} Mbit/s, {} ms round trip, {}% loss each way ══ node far → origin\n\n\
         Everything runs on this machine. Founding a mesh, and joining it across the link…",
        RTT.as_millis(),
        LOSS * 100.0
    ));
    let outcome = tokio::select! {
        outcome = show(args, log, folder.path(), &helper, &mut nodes) => outcome,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    helper.stop();
    nodes.iter().for_each(|node| node.halt());
    outcome
}

/// `helper` runs the link, the origin and the client.
async fn show(
    args: &Demo,
    log: FlowLog,
    folder: &Path,
    helper: &Cores,
    nodes: &mut Vec<Arc<Node>>,
) -> Result<()> {
    let (source, echo) = traffic::start_origin(helper.next())?;
    let port = std::net::TcpListener::bind(("127.0.0.1", ADMIN_PORT)).map_or(0, |_| ADMIN_PORT);
    // The others find it through their invitations, and it dials nobody, since the links carry UDP alone.
    let near = plan(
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
    let identity = Authority::found(&near.node.state_dir, "near".parse()?)?;
    let confinement = Confinement::of_demo(&near)?;
    let started = Launch {
        has_store: true,
        confinement,
        ..Launch::bare(Membership::of(&near)?, near.clone())
    }
    .start(log)
    .await?;
    let near_node = started.worker.node.clone();
    nodes.push(near_node.clone());
    started.worker.admin_address.inspect(|address| {
        remark(format_args!(
            "The dashboard is at http://{address}/ for as long as this runs; try --for 10m."
        ))
    });
    let services = near_node.status().await.services;
    let authority = Authority::load(&near.node.state_dir, &identity)?.context("near has no CA")?;
    let invite = |name: &str, shape| {
        let doorway = link::start(
            helper.next(),
            near_node.mesh_address.context("near does not listen")?,
            shape,
        )?;
        anyhow::Ok(
            authority
                .invite(
                    name.parse()?,
                    1,
                    SystemTime::now() + SET_UP + args.duration,
                    vec![doorway.into()],
                )?
                .reveal(),
        )
    };
    let token = invite("far", Shape { loss: LOSS, ..Shape::new(RTT, MEGABITS) })?;
    let far = plan(
        folder,
        "far",
        &format!("[mesh]\ntransport = 'quic'\nexpose = ['{source}', '{echo}']\njoin = '{token}'"),
    )?;
    let far_node = timeout(SET_UP, async {
        let far_node = start(&far, nodes).await?;
        near_node.mesh().route(far_node.mesh().name(), SET_UP).await?;
        anyhow::Ok(far_node)
    });
    let far_node = far_node.await.context("the nodes did not find each other")??;

    // It must advertise its link before it starts, so its port is chosen here.
    let (port, short) = (
        std::net::UdpSocket::bind("127.0.0.1:0")?.local_addr()?,
        Shape::new(DETOUR_RTT / 2, MEGABITS),
    );
    let (doorway, token) = (link::start(helper.next(), port, short)?, invite("mid", short)?);
    let mid = plan(
        folder,
        "mid",
        &format!(
            "[mesh]\ntransport = 'quic'\nlisten = '{port}'\nadvertise = '{doorway}'\njoin = '{token}'"
        ),
    )?;
    let story = async {
        sleep(args.duration.mul_f64(0.3)).await;
        remark(format_args!(
            "      Node mid joins, {} ms from each of the two.",
            DETOUR_RTT.as_millis() / 2
        ));
        let mid = start(&mid, nodes).await?;
        sleep(args.duration.mul_f64(0.45)).await;
        remark("      Node mid dies without a word.");
        mid.halt();
        std::future::pending().await
    };

    let meter = Arc::new(Meter::default());
    let client = helper.next().spawn(traffic::client(
        services[0].listen[0].parse()?,
        services[1].listen[0].parse()?,
        services[2].listen[0].parse()?,
        meter.clone(),
    ));
    tokio::select! {
        failure = client => failure?, failure = story => failure,
        outcome = report(args, &meter, &far_node) => outcome,
    }
}

fn plan(folder: &Path, name: &str, rest: &str) -> Result<Plan> {
    let text = format!("[node]\nname = '{name}'\nstate_dir = '{name}'\nthreads = 1\n{rest}");
    Ok(farspan_config::parse(&text, &folder.join("farspan.toml"))?)
}

async fn start(plan: &Plan, nodes: &mut Vec<Arc<Node>>) -> Result<Arc<Node>> {
    let (node, joining) = Node::bare(plan, Membership::of(plan)?).await?;
    nodes.push(node.clone());
    if let Some(joining) = joining {
        node.join(joining).await?;
    }
    Ok(node)
}

/// Prints a line each second.
async fn report(args: &Demo, meter: &Meter, sender: &Node) -> Result<()> {
    remark("The trunk is up. One TCP download, and beside it a small echo on a second flow:\n");
    if !args.report.json {
        print(format_args!(
            "{:>4}  {:>13}  {:BAR_WIDTH$}  {:>7}  {:>5}  path",
            "time", "download", "", "echo", "loss"
        ))?;
    }
    let start = Instant::now();
    let (mut since, mut before) = (start, 0);
    for second in 1..=args.duration.as_secs_f64().ceil() as u64 {
        tokio::time::sleep_until((start + Duration::from_secs(second)).into()).await;
        let (now, (total, echo)) = (Instant::now(), meter.read());
        let rate = (total - before) as f64 * 8e-6 / (now - since).as_secs_f64();
        let near = sender.mesh().nodes().into_iter().find(|node| node.name == "near");
        let (loss, path) =
            near.map(|near| (near.loss.unwrap_or(0.0), near.path)).unwrap_or_default();
        (since, before) = (now, total);
        if args.report.json {
            print_json(
                &json!({ "second": second, "mbit_per_s": rate.round(), "bytes": total, "echo_ms": echo.map(millis), "loss": loss, "path": path }),
            )?;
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
    remark(format_args!("\n{} MB arrived, and every byte was checked.", before / 1_000_000));
    Ok(())
}
