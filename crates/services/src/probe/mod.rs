//! `farspan probe`: the steps that a TCP flow to a target would take, up to the first that fails.

mod named;

use std::time::{Duration, Instant};

use farspan_flow::End;
use farspan_model::units::millis;
use farspan_model::{Authority, Ending, Host, NodeName, Reason, Target};
use farspan_transport::{CONNECT_TIMEOUT, Dialer, Dialing, Egress};
pub use named::{answer, by_name};
use serde::{Deserialize, Serialize};

use crate::Router;
use crate::kind::Tcp;
use crate::route::{Errand, connected, part};

/// Its JSON form is public.
#[derive(Debug, Serialize, Deserialize)]
pub struct Step {
    /// `route`, `expose`, `publish`, `dns`, `dial` or `tls`.
    pub step: String,
    pub ok: bool,
    pub detail: String,
    /// Absent for a step that was not timed on its own.
    pub ms: Option<f64>,
}

#[derive(Default)]
struct Steps(Vec<Step>);

/// For a target that this machine dials.
pub async fn direct(dialer: &Dialer, target: &Target) -> Vec<Step> {
    let mut steps = Steps::default();
    steps.note("route", None, Ok("this machine dials it".into()));
    steps.note("expose", None, Ok("not needed".into()));
    steps.dial(dialer, target).await;
    steps.0
}

async fn by_mesh(router: &Router, target: &Target) -> Vec<Step> {
    let (Some(exit), Some(authority)) = (router.exit_of(target), target.authority()) else {
        return direct(&router.dialer, target).await;
    };
    let mut steps = Steps::default();
    steps.ask(router, target, authority, exit).await;
    steps.0
}

impl From<farspan_wire::probe::Step> for Step {
    fn from(step: farspan_wire::probe::Step) -> Self {
        Self { step: step.name, ok: step.ok, detail: step.detail, ms: step.time.map(millis) }
    }
}

impl Steps {
    /// Yields nothing if the step failed.
    fn note(
        &mut self,
        step: &str,
        since: Option<Instant>,
        outcome: Result<String, &Ending>,
    ) -> Option<()> {
        let (ok, ms) = (outcome.is_ok(), since.map(|since| millis(since.elapsed())));
        self.0.push(Step {
            step: step.into(),
            ok,
            detail: outcome.unwrap_or_else(Ending::to_string),
            ms,
        });
        ok.then_some(())
    }

    async fn dial(&mut self, dialer: &Dialer, target: &Target) -> Option<()> {
        let (start, mut known) = (Instant::now(), Vec::new());
        if let Some(Host::Name(name)) = target.authority().map(|authority| &authority.host) {
            let answer = dialer.addresses(name).await;
            let listed = answer
                .as_ref()
                .map(|all| all.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "));
            self.note("dns", Some(start), listed)?;
            known = answer.ok()?;
        } else {
            self.note("dns", None, Ok("not needed".into()));
        }
        let start = Instant::now();
        let outcome = match target {
            Target::Unix(path) => {
                Egress::unix(path, CONNECT_TIMEOUT).await.map(|socket| (socket, target.to_string()))
            }
            Target::Published { .. } | Target::Network(_) => return None,
            Target::Net { authority, .. } => {
                let dialled =
                    dialer.tcp(authority, Dialing { known: &known, ..Dialing::default() }).await;
                dialled.map(|(socket, address)| (socket, address.to_string()))
            }
        };
        self.note(
            "dial",
            Some(start),
            outcome.as_ref().map(|(_, place)| format!("connected to {place}")),
        )?;
        outcome.ok().map(|(socket, _)| part(End::Socket(socket)))
    }

    /// The exit takes the later steps in one go, and the reason of its refusal says which failed.
    async fn ask(
        &mut self,
        router: &Router,
        target: &Target,
        authority: &Authority,
        exit: &NodeName,
    ) -> Option<()> {
        let opened = router.reach::<Tcp>(Errand::own("probe"), target, Dialing::default()).await;
        let (start, entry) = (Instant::now(), router.mesh.name());
        let outcome = match opened {
            Ok((end, _)) => connected(&end).await.map(|()| part(end)),
            Err(ending) => Err(ending),
        };
        let unless = |reasons: &[Reason], detail| match &outcome {
            Err(ending) if reasons.contains(&ending.reason) => Err(ending),
            _ => Ok(detail),
        };
        let lost = [Reason::UnknownNode, Reason::NodeDown, Reason::TrunkLost];
        let path = router
            .mesh
            .route(exit, Duration::ZERO)
            .await
            .map(|route| route.path.join(" → "))
            .unwrap_or_default();
        self.note("route", None, unless(&lost, path))?;
        self.note(
            "expose",
            None,
            unless(&[Reason::NotExposed], format!("{exit} exposes it to {entry}")),
        )?;
        let resolved = match authority.host {
            Host::Name(_) => format!("{exit} has resolved it"),
            Host::Ip(_) => "not needed".into(),
        };
        self.note("dns", None, unless(&[Reason::DnsError, Reason::DnsTimeout], resolved))?;
        self.note(
            "dial",
            Some(start),
            unless(Reason::ALL, format!("{exit} has connected to {authority}")),
        )
    }
}
