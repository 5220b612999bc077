//! `farspan mesh speedtest`. Progress goes to standard error as it is measured.

use anyhow::{Result, ensure};
use farspan_mesh::speedtest::MAX_TIME;
use farspan_node::control;
use farspan_node::control::{ControlRequest, SpeedtestProgress};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::CommandContext;
use crate::cli::SpeedtestArgs;
use crate::output::{eprint, print, print_json};

pub async fn run(
    context: &CommandContext,
    SpeedtestArgs { node, duration, report }: &SpeedtestArgs,
) -> Result<()> {
    ensure!(*duration <= MAX_TIME, farspan_config::ConfigError::new("--for is at most a minute"));
    let mut rates = [0.0; 2];
    for (rate, (way, is_download)) in rates.iter_mut().zip([("down", true), ("up", false)]) {
        let mut stream = context.connect().await?;
        control::send(
            &mut stream,
            &ControlRequest::Speedtest { node: node.to_string(), is_download },
        )
        .await?;
        let mut lines = BufReader::new(stream).lines();
        let mut all = vec![SpeedtestProgress { seconds: 0.0, bytes: 0 }];
        let between = |from: &SpeedtestProgress, to: &SpeedtestProgress| {
            to.bytes.saturating_sub(from.bytes) as f64 * 8e-6 / (to.seconds - from.seconds)
        };
        while let Some(last) = all.last().filter(|last| last.seconds < duration.as_secs_f64()) {
            let line = lines.next_line().await?.unwrap_or_default();
            let next: SpeedtestProgress = control::read_reply(&line)?;
            eprint(format_args!(
                "{way:>4} {:>5.1} s  {:>7.1} Mbit/s",
                next.seconds,
                between(last, &next)
            ));
            all.push(next);
        }
        // The first half is left to ramping up.
        *rate = (between(&all[(all.len() - 1) / 2], &all[all.len() - 1]) * 10.0).round() / 10.0;
    }
    let [down, up] = rates;
    if report.json {
        print_json(&json!({ "node": node, "down_mbit_per_s": down, "up_mbit_per_s": up }))
    } else {
        print(format_args!("{down} Mbit/s from {node}, and {up} Mbit/s to it"))
    }
}
