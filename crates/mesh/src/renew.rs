//! A node renews its certificate once a third of its lifetime has passed, over any path that leads
//! to the CA's node.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use farspan_flow::Channel;
use farspan_model::{CloseCode, Party, Protocol};
use farspan_net::CONNECT_TIMEOUT;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::proto::requests::RenewRequest;
use crate::trust::CertSubject;
use crate::{IncomingFlow, MeshMember};

/// The delay after a failure doubles between these bounds. The clock is read at least once in the
/// longer one, since it may be set meanwhile.
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(3600);
const MAX_CERTIFICATE: u64 = 4 << 10;

impl MeshMember {
    pub(crate) async fn renew_loop(self: Arc<Self>) {
        let mut delay = MIN_BACKOFF;
        while let Some(CertSubject { not_before, not_after, .. }) =
            CertSubject::parse(&self.credentials.certificate())
        {
            let due = not_before + not_after.duration_since(not_before).unwrap_or_default() / 3;
            if let Ok(wait) = due.duration_since(SystemTime::now()) {
                sleep(wait.min(MAX_BACKOFF)).await;
                continue;
            }
            let renewed = timeout(2 * CONNECT_TIMEOUT, self.renew()).await;
            match renewed.context("the CA's node does not answer").flatten() {
                Ok(()) => info!("renewed this node's certificate"),
                Err(error) => {
                    warn!("cannot renew this node's certificate, still trying: {error:#}")
                }
            }
            sleep(delay).await;
            delay = (2 * delay).min(MAX_BACKOFF);
        }
    }

    pub(crate) fn serve_renewals(self: &Arc<Self>) {
        if self.setup.ca.is_none() {
            return;
        }
        let this = Arc::downgrade(self);
        self.mesh.serve(move |IncomingFlow::<RenewRequest> { entry, channel, .. }| {
            let Some(this) = this.upgrade() else { return };
            let mut stream = channel.into_io();
            tokio::spawn(timeout(CONNECT_TIMEOUT, async move {
                let renewed = this.with_ca(move |_, ca| ca.renew(&entry)).await?;
                let certificate = renewed.inspect_err(|error| {
                    let denied = CloseCode::Denied.by(Party::Node);
                    stream.0.close(&denied.with_detail(error))
                })?;
                stream.write_all(&certificate).await?;
                anyhow::Ok(stream.shutdown().await?)
            }));
        });
    }

    async fn renew(self: &Arc<Self>) -> Result<()> {
        if let Some(inviter) = &self.inviter {
            let open = self.mesh.open(&inviter.name, Protocol::Tcp, &RenewRequest, CONNECT_TIMEOUT);
            let channel = open.await?;
            let mut certificate = Vec::new();
            channel.into_io().take(MAX_CERTIFICATE).read_to_end(&mut certificate).await?;
            self.credentials.set_certificate(&certificate)?;
            self.credentials.save(&self.setup.state_dir)?;
        } else {
            // The CA stores its own node's certificate.
            let renewed = self.with_ca(|this, ca| ca.renew(this.mesh.name()));
            self.credentials.set_certificate(&renewed.await??)?;
        }
        self.mesh.state.lock().advertiser.mark_stale();
        Ok(())
    }
}
