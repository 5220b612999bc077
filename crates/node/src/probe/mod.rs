//! `farspan probe`. A probe takes the steps of a TCP flow to a target, and reports each up to the
//! first that fails. This file probes an address, and `service` probes what a service is configured
//! with.

mod service;

use std::time::{Duration, Instant};

use farspan_flow::End;
use farspan_mesh::proto::probe::ProbeStep;
use farspan_model::units::millis;
use farspan_model::{Authority, CloseCode, CloseReason, Host, NodeName, Target};
use farspan_net::{CONNECT_TIMEOUT, DialOptions, Dialer, Egress};
use farspan_service::{FlowInfo, Router, Tcp, close_gracefully, wait_connected};
use serde::{Deserialize, Serialize};
pub use service::{by_name, serve};

use crate::text::join;

/// One step of a probe. Its JSON form is public.
#[derive(Debug, Serialize, Deserialize)]
pub struct StepReport {
    /// `route`, `expose`, `publish`, `dns`, `dial` or `tls`.
    pub step: String,
    pub ok: bool,
    pub detail: String,
    /// This is `None` for a step that was not timed on its own.
    pub ms: Option<f64>,
}

#[derive(Default)]
struct StepReports(Vec<StepReport>);

/// Probes a target that this machine dials itself.
pub async fn direct(dialer: &Dialer, target: &Target) -> Vec<StepReport> {
    let mut steps = StepReports::default();
    steps.record("route", None, Ok("this machine dials it".into()));
    steps.record("expose", None, Ok("not needed".into()));
    steps.dial(dialer, target).await;
    steps.0
}

/// Probes a target through its exit, if it has one.
async fn by_mesh(router: &Router, target: &Target) -> Vec<StepReport> {
    let (Some(exit), Some(authority)) = (router.exit_of(target), target.authority()) else {
        return direct(&router.dialer, target).await;
    };
    let mut steps = StepReports::default();
    steps.dial_via_exit(router, target, authority, exit).await;
    steps.0
}

impl From<ProbeStep> for StepReport {
    fn from(step: ProbeStep) -> Self {
        Self { step: step.name, ok: step.ok, detail: step.detail, ms: step.time.map(millis) }
    }
}

impl StepReports {
    /// Adds a step. Returns `None` if it failed, so that `?` ends the probe.
    fn record(
        &mut self,
        step: &str,
        since: Option<Instant>,
        outcome: Result<String, &CloseReason>,
    ) -> Option<()> {
        let ok = outcome.is_ok();
        let ms = since.map(|since| millis(since.elapsed()));
        self.0.push(StepReport {
            step: step.into(),
            ok,
            detail: outcome.unwrap_or_else(CloseReason::to_string),
            ms,
        });
        ok.then_some(())
    }

    async fn dial(&mut self, dialer: &Dialer, target: &Target) -> Option<()> {
        let start = Instant::now();
        let mut resolved = Vec::new();
        if let Some(Host::Name(name)) = target.authority().map(|authority| &authority.host) {
            let answer = dialer.addresses(name).await;
            let listed = answer.as_ref().map(join);
            self.record("dns", Some(start), listed)?;
            resolved = answer.ok()?;
        } else {
            self.record("dns", None, Ok("not needed".into()));
        }
        let start = Instant::now();
        let outcome = match target {
            Target::Unix(path) => {
                Egress::unix(path, CONNECT_TIMEOUT).await.map(|socket| (socket, target.to_string()))
            }
            Target::Published { .. } | Target::Network(_) => return None,
            Target::Net { authority, .. } => {
                let options = DialOptions { resolved: &resolved, ..DialOptions::default() };
                let dialled = dialer.tcp(authority, options).await;
                dialled.map(|(socket, address)| (socket, address.to_string()))
            }
        };
        let detail = outcome.as_ref().map(|(_, peer)| format!("connected to {peer}"));
        self.record("dial", Some(start), detail)?;
        outcome.ok().map(|(socket, _)| close_gracefully(End::Socket(socket)))
    }

    /// The exit takes the later steps together, so its close reason shows which of them failed.
    async fn dial_via_exit(
        &mut self,
        router: &Router,
        target: &Target,
        authority: &Authority,
        exit: &NodeName,
    ) -> Option<()> {
        let opened = router
            .connect::<Tcp>(FlowInfo::internal("probe"), target, DialOptions::default())
            .await;
        let start = Instant::now();
        let entry = router.mesh.name();
        let outcome = match opened {
            Ok((end, _)) => wait_connected(&end).await.map(|()| close_gracefully(end)),
            Err(reason) => Err(reason),
        };
        let result_of = |step, detail| match &outcome {
            Err(reason) if failed_step(reason) == step => Err(reason),
            _ => Ok(detail),
        };
        let route = router.mesh.route(exit, Duration::ZERO).await;
        let path = route.map(|route| route.path.join(" → ")).unwrap_or_default();
        self.record("route", None, result_of("route", path))?;
        self.record("expose", None, result_of("expose", format!("{exit} exposes it to {entry}")))?;
        let resolved = match authority.host {
            Host::Name(_) => format!("{exit} has resolved it"),
            Host::Ip(_) => "not needed".into(),
        };
        self.record("dns", None, result_of("dns", resolved))?;
        let connected = outcome.as_ref().map(|()| format!("{exit} has connected to {authority}"));
        self.record("dial", Some(start), connected)
    }
}

/// The name of the step that fails with `close_reason`.
fn failed_step(reason: &CloseReason) -> &'static str {
    match reason.code {
        CloseCode::UnknownNode | CloseCode::NodeDown | CloseCode::TrunkLost => "route",
        CloseCode::NotExposed => "expose",
        CloseCode::DnsError | CloseCode::DnsTimeout => "dns",
        CloseCode::TlsError | CloseCode::HandshakeTimeout => "tls",
        _ => "dial",
    }
}
