//! `farspan tail`, over every worker of the node, and through its upgrades.

use std::collections::HashSet;
use std::io::Write;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use farspan_model::printable;
use farspan_wire::filter::Filter;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::Context;
use crate::cli::Tail;
use crate::control::{self, Request};
use crate::output::{remark, size, text};
use crate::state_folder;
use crate::tail::Watch;

/// Between two looks for a new worker.
const LOOK: Duration = Duration::from_millis(50);

pub async fn run(context: &Context, Tail { watch, report }: &Tail) -> Result<()> {
    watch.filter.parse::<Filter>()?;
    let ((_, folder), (sender, mut replies)) =
        ((context.node().await?, context.state_dir()?), mpsc::channel(64));
    let (mut known, mut look, mut is_announced) =
        (HashSet::new(), tokio::time::interval(LOOK), false);
    loop {
        let reply: Value = tokio::select! {
            biased;
            Some(reply) = replies.recv() => reply,
            _ = look.tick() => {
                let workers = state_folder::workers(&folder);
                for pid in workers.into_iter().filter(|pid| known.insert(*pid)) {
                    if let Some(stream) = state_folder::connect_to_worker(&folder, pid).await? {
                        tokio::spawn(listen(stream, watch.clone(), sender.clone()));
                    }
                }
                ensure!(sender.strong_count() > 1 || !replies.is_empty() || state_folder::is_held(&folder), "the node has stopped");
                continue;
            }
        }?;
        let line = match &reply["notice"] {
            _ if reply.is_null() => {
                if !std::mem::replace(&mut is_announced, true) {
                    remark("Waiting for flows to end; Ctrl-C stops.");
                }
                continue;
            }
            Value::String(notice)
                if reply["refused"] == true && watch.node.as_deref() != Some("all") =>
            {
                bail!(printable(notice))
            }
            Value::String(notice) => {
                remark(printable(notice));
                continue;
            }
            _ if report.json => crate::output::json_line(&reply)?,
            _ => describe(&reply),
        };
        // As when `head` has had enough.
        if writeln!(std::io::stdout(), "{line}").is_err() {
            return Ok(());
        }
    }
}

/// The first reply is null, once the worker is watching.
async fn listen(
    mut stream: UnixStream,
    watch: Watch,
    replies: mpsc::Sender<Result<Value>>,
) -> Result<()> {
    control::send(&mut stream, &Request::Tail(watch)).await?;
    let mut lines = BufReader::new(stream).lines();
    while let Some(line) = lines.next_line().await?
        && replies.send(control::read_reply(&line)).await.is_ok()
    {}
    Ok(())
}

fn describe(record: &Value) -> String {
    let [time, node, service, protocol, client, target, end] =
        ["ended_at", "node", "service", "protocol", "client", "target", "end"]
            .map(|field| text(&record[field]));
    let [up, down, duration, weight] = ["bytes_up", "bytes_down", "duration_ms", "weight"]
        .map(|field| record[field].as_f64().unwrap_or(0.0));
    let mut line = format!(
        "{}  {node} {service} {protocol}  {client} → {target}  ↑{} ↓{} {duration:.0}ms  {end}",
        time.get(11..).unwrap_or(&time),
        size(up),
        size(down)
    );
    if record["method"].is_string() {
        let [method, host, path, status] =
            ["method", "host", "url_path", "status"].map(|field| text(&record[field]));
        line += &format!("  {method} {host}{path} {status}");
    }
    line.extend(
        ["user", "sni", "error"]
            .iter()
            .filter(|field| !record[field].is_null())
            .map(|field| format!("  {field}: {}", text(&record[field]))),
    );
    line.extend((weight > 1.0).then(|| format!("  (stands for {weight:.1})")));
    line
}
