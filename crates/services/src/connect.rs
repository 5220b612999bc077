//! `farspan connect`: one TCP flow whose client is a command on this machine.

use std::sync::Arc;

use farspan_flow::{End, Ledger, Socket, Terms, carry_stream};
use farspan_model::{Ending, Party, Protocol, Reason, Target};
use farspan_transport::Dialing;
use tokio::sync::oneshot;

use crate::Router;
use crate::kind::Tcp;
use crate::route::Errand;

/// Its account's name, which no service can have.
const NAME: &str = "@connect";

/// Carries `client` to `target` as a task on this thread, and returns how that ended.
pub async fn carry(
    ledger: &Arc<Ledger>,
    router: Arc<Router>,
    client: Socket,
    target: Target,
) -> Ending {
    let (permit, target) = (
        ledger.account(&NAME.into()).open(Protocol::Tcp, Errand::own(NAME).client),
        Arc::new(target),
    );
    let (report, outcome) = oneshot::channel();
    permit.record().target = Some(target.clone());
    permit.spawn(|permit| async move {
        let (client, id) = (End::Socket(client), permit.record().id);
        let flow = async {
            permit.admit()?;
            let (end, _) = router
                .reach::<Tcp>(Errand { id, ..Errand::own(NAME) }, &target, Dialing::default())
                .await?;
            carry_stream(&permit, [&client, &end], &mut Terms::default(), &|| {}).await
        };
        if let Err(ending) = flow.await {
            permit.close(&[&client], ending);
        }
        let _ = report.send(permit.record().ending.clone());
    });
    outcome.await.ok().flatten().unwrap_or(Ending::new(Reason::Closed, Party::Node))
}
