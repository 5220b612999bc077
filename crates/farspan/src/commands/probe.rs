//! `farspan probe`. It needs a running node only for a service's name, or for a target on another node.

use anyhow::{Result, anyhow};
use farspan_model::Target;
use farspan_net::Dialer;
use farspan_node::control::ControlRequest;
use farspan_node::probe::{self, StepReport};
use serde_json::json;

use super::CommandContext;
use crate::cli::ProbeArgs;
use crate::output::{print_json, print_table};

pub async fn run(context: &CommandContext, args: &ProbeArgs) -> Result<()> {
    // The service of a claimed port, such as `tcp:2222`, looks like a target.
    let is_claim = matches!(args.target.split_once(':'), Some(("tcp" | "udp" | "both", _)));
    let steps: Vec<StepReport> = match args.target.parse::<Target>() {
        Ok(target) if target.exit().is_none() && !is_claim => {
            probe::direct(&Dialer::default(), &target).await
        }
        parsed => {
            let reply = context.call(&ControlRequest::Probe { target: args.target.clone() }).await;
            reply.map_err(|error| match parsed {
                Ok(_) => error,
                Err(why) => anyhow!("{error:#}; it is no address either, since {why}"),
            })?
        }
    };
    let failed = steps.iter().find(|step| !step.ok);
    if args.output.json {
        print_json(&json!({ "target": args.target, "ok": failed.is_none(), "steps": steps }))?;
    } else {
        let rows = steps.iter().map(|StepReport { step, ok, detail, ms }| {
            let time = ms.map_or("-".into(), |ms| format!("{ms:.1} ms"));
            [step.clone(), if *ok { "ok" } else { "FAILED" }.into(), time, detail.clone()]
        });
        print_table(["STEP", "RESULT", "TIME", "DETAIL"], rows)?;
    }
    failed.map_or(Ok(()), |StepReport { step, detail, .. }| {
        Err(anyhow!("the {step} step failed: {detail}"))
    })
}
