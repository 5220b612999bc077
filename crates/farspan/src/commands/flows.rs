//! `farspan flows`: the open flows of the serving worker and of those that drain.

use std::time::Duration;

use anyhow::{Result, ensure};
use farspan_model::units::format_size;
use farspan_node::control::{ControlRequest, call_others};
use farspan_node::status::Status;
use serde_json::{Value, json};

use super::CommandContext;
use crate::cli::FlowsArgs;
use crate::output::{eprint, print, print_json, print_table};

pub async fn run(context: &CommandContext, args: &FlowsArgs) -> Result<()> {
    let serving = context.call::<Status>(&ControlRequest::Status).await?.pid;
    let folder = context.state_dir()?;
    if let Some(id) = args.close {
        let request = ControlRequest::Close { id: id.0 };
        let closed = context.call::<usize>(&request).await?
            + call_others::<usize>(&folder, serving, &request).await.iter().sum::<usize>();
        ensure!(closed > 0, "no open flow has the ID {id}; `farspan flows` lists them");
        return if args.output.json {
            print_json(&json!({ "closed": id }))
        } else {
            print(format_args!("closed flow {id}"))
        };
    }
    let mut flows: Vec<Value> = context.call(&ControlRequest::Flows).await?;
    let draining = call_others::<Vec<Value>>(&folder, serving, &ControlRequest::Flows).await;
    flows.extend(draining.into_iter().flatten());
    flows.sort_by(|one, other| one["start"].as_str().cmp(&other["start"].as_str()));
    if args.output.json {
        return flows.iter().try_for_each(print_json);
    }
    if flows.is_empty() {
        eprint("No flow is open.");
        return Ok(());
    }
    let rows = flows.iter().map(|flow| {
        let [id, service, protocol, client, target] =
            ["id", "service", "protocol", "client", "target"]
                .map(|field| flow[field].as_str().unwrap_or("-").into());
        let age = Duration::from_secs(flow["duration_ms"].as_f64().unwrap_or(0.0) as u64 / 1000);
        let [up, down] = ["bytes_up", "bytes_down"]
            .map(|field| format_size(flow[field].as_f64().unwrap_or(0.0)));
        let age = humantime::format_duration(age).to_string().replace(' ', "");
        [id, service, protocol, client, target, age, up, down]
    });
    print_table(["ID", "SERVICE", "PROTOCOL", "CLIENT", "TARGET", "AGE", "UP", "DOWN"], rows)
}
