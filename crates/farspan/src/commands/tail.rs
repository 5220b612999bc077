//! `farspan tail`. It follows every worker of the node, and carries on through upgrades.

use std::collections::HashSet;
use std::io::Write;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use farspan_model::printable;
use farspan_model::units::format_size;
use farspan_node::control::ControlRequest;
use farspan_node::tail::TailParams;
use farspan_node::{control, state_dir};
use farspan_records::proto::filter::RecordFilter;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::CommandContext;
use crate::cli::TailArgs;
use crate::output::{eprint, text};

/// How often the command looks for a new worker.
const WORKERS_POLL: Duration = Duration::from_millis(50);

pub async fn run(context: &CommandContext, TailArgs { params, output }: &TailArgs) -> Result<()> {
    params.filter.parse::<RecordFilter>()?;
    let _ = context.connect().await?;
    let folder = context.state_dir()?;
    let (sender, mut replies) = mpsc::channel(64);
    let mut known = HashSet::new();
    let mut poll = tokio::time::interval(WORKERS_POLL);
    let mut is_announced = false;
    loop {
        let reply: Value = tokio::select! {
            biased;
            Some(reply) = replies.recv() => reply,
            _ = poll.tick() => {
                let workers = state_dir::workers(&folder);
                for pid in workers.into_iter().filter(|pid| known.insert(*pid)) {
                    if let Some(stream) = state_dir::connect_to_worker(&folder, pid).await? {
                        tokio::spawn(listen(stream, params.clone(), sender.clone()));
                    }
                }
                let has_workers = sender.strong_count() > 1 || !replies.is_empty();
                ensure!(has_workers || state_dir::is_locked(&folder), "the node has stopped");
                continue;
            }
        }?;
        let line = match &reply["notice"] {
            _ if reply.is_null() => {
                if !std::mem::replace(&mut is_announced, true) {
                    eprint("Waiting for flows to end; Ctrl-C stops.");
                }
                continue;
            }
            Value::String(notice)
                if reply["refused"] == true && params.node.as_deref() != Some("all") =>
            {
                bail!(printable(notice))
            }
            Value::String(notice) => {
                eprint(printable(notice));
                continue;
            }
            _ if output.json => crate::output::json_line(&reply)?,
            _ => describe(&reply),
        };
        // The reader has closed the pipe, as `head` does.
        if writeln!(std::io::stdout(), "{line}").is_err() {
            return Ok(());
        }
    }
}

/// Passes on one worker's records. Its first reply is null, and says that the tail has begun.
async fn listen(
    mut stream: UnixStream,
    params: TailParams,
    replies: mpsc::Sender<Result<Value>>,
) -> Result<()> {
    control::send(&mut stream, &ControlRequest::Tail(params)).await?;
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
        format_size(up),
        format_size(down)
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
