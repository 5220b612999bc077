//! `farspan probe`: the steps that a TCP flow to a target would take, up to the first that fails.

mod named;

use std::time::{Duration, Instant};

use farspan_flow::End;
use farspan_model::units::millis;
use farspan_model::{Authority, CloseCode, CloseReason, Host, NodeName, Target};
use farspan_net::{CONNECT_TIMEOUT, DialOptions, Dialer, Egress};
use farspan_service::{FlowInfo, Router, Tcp, close_gracefully, wait_connected};
pub use named::{by_name, serve};
use serde::{Deserialize, Serialize};

/// Its JSON form is public.
#[derive(Debug, Serialize, Deserialize)]
pub struct StepReport {
    /// `route`, `expose`, `publish`, `dns`, `dial` or `tls`.
    pub step: String,
    pub ok: bool,
    pub detail: String,
    /// Absent for a step that was not timed on its own.
    pub ms: Option<f64>,
}

#[derive(Default)]
struct StepReports(Vec<StepReport>);

/// For a target that this machine dials.
pub async fn direct(dialer: &Dialer, target: &Target) -> Vec<StepReport> {
    let mut steps = StepReports::default();
    steps.record("route", None, Ok("this machine dials it".into()));
    steps.record("expose", None, Ok("not needed".into()));
    steps.dial(dialer, target).await;
    steps.0
}

async fn by_mesh(router: &Router, target: &Target) -> Vec<StepReport> {
    let (Some(exit), Some(authority)) = (router.exit_of(target), target.authority()) else {
        return direct(&router.dialer, target).await;
    };
    let mut steps = StepReports::default();
    steps.dial_via_exit(router, target, authority, exit).await;
    steps.0
}

impl From<farspan_mesh::proto::probe::ProbeStep> for StepReport {
    fn from(step: farspan_mesh::proto::probe::ProbeStep) -> Self {
        Self { step: step.name, ok: step.ok, detail: step.detail, ms: step.time.map(millis) }
    }
}

impl StepReports {
    /// Yields nothing if the step failed.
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
        let mut known = Vec::new();
        if let Some(Host::Name(name)) = target.authority().map(|authority| &authority.host) {
            let answer = dialer.addresses(name).await;
            let listed = answer
                .as_ref()
                .map(|all| all.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "));
            self.record("dns", Some(start), listed)?;
            known = answer.ok()?;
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
                let dialled = dialer
                    .tcp(authority, DialOptions { resolved: &known, ..DialOptions::default() })
                    .await;
                dialled.map(|(socket, address)| (socket, address.to_string()))
            }
        };
        self.record(
            "dial",
            Some(start),
            outcome.as_ref().map(|(_, place)| format!("connected to {place}")),
        )?;
        outcome.ok().map(|(socket, _)| close_gracefully(End::Socket(socket)))
    }

    /// The exit takes the later steps in one go, and the reason of its refusal says which failed.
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
            Err(close_reason) => Err(close_reason),
        };
        let unless = |reasons: &[CloseCode], detail| match &outcome {
            Err(close_reason) if reasons.contains(&close_reason.code) => Err(close_reason),
            _ => Ok(detail),
        };
        let lost = [CloseCode::UnknownNode, CloseCode::NodeDown, CloseCode::TrunkLost];
        let path = router
            .mesh
            .route(exit, Duration::ZERO)
            .await
            .map(|route| route.path.join(" → "))
            .unwrap_or_default();
        self.record("route", None, unless(&lost, path))?;
        self.record(
            "expose",
            None,
            unless(&[CloseCode::NotExposed], format!("{exit} exposes it to {entry}")),
        )?;
        let resolved = match authority.host {
            Host::Name(_) => format!("{exit} has resolved it"),
            Host::Ip(_) => "not needed".into(),
        };
        self.record("dns", None, unless(&[CloseCode::DnsError, CloseCode::DnsTimeout], resolved))?;
        self.record(
            "dial",
            Some(start),
            unless(CloseCode::ALL, format!("{exit} has connected to {authority}")),
        )
    }
}
