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

pub async fn run(context: &CommandContext, args: &SpeedtestArgs) -> Result<()> {
    ensure!(
        args.duration <= MAX_TIME,
        farspan_config::ConfigError::new("--for is at most a minute")
    );
    let node = &args.node;
    let down = measure(context, args, true).await?;
    let up = measure(context, args, false).await?;
    if args.output.json {
        print_json(&json!({ "node": node, "down_mbit_per_s": down, "up_mbit_per_s": up }))
    } else {
        print(format_args!("{down} Mbit/s from {node}, and {up} Mbit/s to it"))
    }
}

/// Returns the rate of one direction, in Mbit/s.
async fn measure(context: &CommandContext, args: &SpeedtestArgs, is_download: bool) -> Result<f64> {
    let direction = if is_download { "down" } else { "up" };
    let mut stream = context.connect().await?;
    let request = ControlRequest::Speedtest { node: args.node.to_string(), is_download };
    control::send(&mut stream, &request).await?;
    let mut lines = BufReader::new(stream).lines();
    let mut samples = vec![SpeedtestProgress { seconds: 0.0, bytes: 0 }];
    while let Some(last) = samples.last().filter(|last| last.seconds < args.duration.as_secs_f64())
    {
        let next: SpeedtestProgress =
            control::read_reply(&lines.next_line().await?.unwrap_or_default())?;
        let rate = rate_between(last, &next);
        eprint(format_args!("{direction:>4} {:>5.1} s  {rate:>7.1} Mbit/s", next.seconds));
        samples.push(next);
    }
    // The first half is ignored, since the flow is still ramping up then.
    let last = samples.len() - 1;
    Ok((rate_between(&samples[last / 2], &samples[last]) * 10.0).round() / 10.0)
}

fn rate_between(from: &SpeedtestProgress, to: &SpeedtestProgress) -> f64 {
    to.bytes.saturating_sub(from.bytes) as f64 * 8e-6 / (to.seconds - from.seconds)
}
