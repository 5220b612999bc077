//! A node's certificate is renewed once a third of its life has passed, over whichever way leads
//! to the CA's node.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use farspan_flow::Channel;
use farspan_model::{CloseCode, CloseReason, Party, Protocol};
use farspan_net::CONNECT_TIMEOUT;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::proto::requests::RenewRequest;
use crate::trust::CertSubject;
use crate::{IncomingFlow, MeshMember};

/// The pause after a failure doubles between these. The longer is also how often the clock is read.
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(3600);
const MAX_CERTIFICATE: u64 = 4 << 10;

impl MeshMember {
    pub(crate) async fn renew_loop(self: Arc<Self>) {
        let mut pause = MIN_BACKOFF;
        while let Some(CertSubject { validity: [start, end], .. }) =
            CertSubject::parse(&self.credentials.certificate())
        {
            let due = start + end.duration_since(start).unwrap_or_default() / 3;
            if let Ok(wait) = due.duration_since(SystemTime::now()) {
                sleep(wait.min(MAX_BACKOFF)).await;
                continue;
            }
            match timeout(2 * CONNECT_TIMEOUT, self.renew())
                .await
                .context("the CA's node does not answer")
                .flatten()
            {
                Ok(()) => info!("renewed this node's certificate"),
                Err(error) => {
                    warn!("cannot renew this node's certificate, still trying: {error:#}")
                }
            }
            sleep(pause).await;
            pause = (2 * pause).min(MAX_BACKOFF);
        }
    }

    pub(crate) fn serve_renewals(&self) {
        if self.setup.ca.is_none() {
            return;
        }
        let this = self.this.clone();
        self.mesh.serve(move |IncomingFlow::<RenewRequest> { entry, channel, .. }| {
            let Some(this) = this.upgrade() else { return };
            let mut stream = channel.into_io();
            tokio::spawn(timeout(CONNECT_TIMEOUT, async move {
                let renewed = this.with_ca(move |_, authority| authority.renew(&entry)).await?;
                let certificate = renewed.inspect_err(|why| {
                    stream
                        .0
                        .close(&CloseReason::new(CloseCode::Denied, Party::Node).with_detail(why))
                })?;
                stream.write_all(&certificate).await?;
                anyhow::Ok(stream.shutdown().await?)
            }));
        });
    }

    async fn renew(&self) -> Result<()> {
        if let Some(inviter) = &self.inviter {
            let channel = self
                .mesh
                .open(&inviter.name, Protocol::Tcp, &RenewRequest, CONNECT_TIMEOUT)
                .await?;
            let mut certificate = Vec::new();
            channel.into_io().take(MAX_CERTIFICATE).read_to_end(&mut certificate).await?;
            self.credentials.set_certificate(&certificate)?;
            self.credentials.save(&self.setup.state_dir)?;
        } else {
            // The CA stores its own node's certificate.
            let renewed = self.with_ca(|this, authority| authority.renew(this.mesh.name()));
            self.credentials.set_certificate(&renewed.await??)?;
        }
        self.mesh.state.lock().advertiser.mark_stale();
        Ok(())
    }
}
