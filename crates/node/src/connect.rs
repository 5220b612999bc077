//! `farspan connect`: one TCP flow whose client is a command on this machine.

use std::sync::Arc;

use farspan_flow::{End, FlowRegistry, PumpOptions, Socket, pump_stream};
use farspan_model::{CloseCode, CloseReason, Party, Protocol, Target};
use farspan_net::DialOptions;
use farspan_service::{FlowInfo, Router, Tcp};
use tokio::sync::oneshot;

/// The name that these flows are counted under. No service can have it.
const NAME: &str = "@connect";

/// Carries `client` to `target` as a task on this thread, and returns how that ended.
pub async fn carry(
    registry: &Arc<FlowRegistry>,
    router: Arc<Router>,
    client: Socket,
    target: Target,
) -> CloseReason {
    let permit =
        registry.service_state(&NAME.into()).open(Protocol::Tcp, FlowInfo::internal(NAME).client);
    let target = Arc::new(target);
    let (report, outcome) = oneshot::channel();
    permit.record().target = Some(target.clone());
    permit.spawn(|permit| async move {
        let client = End::Socket(client);
        let info = FlowInfo { id: permit.record().id, ..FlowInfo::internal(NAME) };
        let flow = async {
            permit.admit()?;
            let (end, _) = router.connect::<Tcp>(info, &target, DialOptions::default()).await?;
            pump_stream(&permit, [&client, &end], &mut PumpOptions::default(), &|| {}).await
        };
        if let Err(close_reason) = flow.await {
            permit.close(&[&client], close_reason);
        }
        let _ = report.send(permit.record().close_reason.clone());
    });
    outcome.await.ok().flatten().unwrap_or(CloseCode::Closed.by(Party::Node))
}
