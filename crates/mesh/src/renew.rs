//! A node's certificate is renewed once a third of its life has passed, over whichever way leads
//! to the CA's node.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use farspan_flow::FarEnd;
use farspan_model::{Ending, Party, Protocol, Reason};
use farspan_transport::CONNECT_TIMEOUT;
use farspan_wire::requests::Renew;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::trust::Subject;
use crate::{Incoming, Member};

/// The pause after a failure doubles between these. The longer is also how often the clock is read.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
const MAX_CERTIFICATE: u64 = 4 << 10;

impl Member {
    pub(crate) async fn renew_for_ever(self: Arc<Self>) {
        let mut pause = FIRST_PAUSE;
        while let Some(Subject { validity: [start, end], .. }) =
            Subject::of(&self.credentials.certificate())
        {
            let due = start + end.duration_since(start).unwrap_or_default() / 3;
            if let Ok(wait) = due.duration_since(SystemTime::now()) {
                sleep(wait.min(LONGEST_PAUSE)).await;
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
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }

    pub(crate) fn serve_renewals(&self) {
        if self.setup.authority.is_none() {
            return;
        }
        let this = self.this.clone();
        self.mesh.serve(move |Incoming::<Renew> { entry, channel, .. }| {
            let Some(this) = this.upgrade() else { return };
            let mut stream = channel.into_io();
            tokio::spawn(timeout(CONNECT_TIMEOUT, async move {
                let renewed =
                    this.with_authority(move |_, authority| authority.renew(&entry)).await?;
                let certificate = renewed.inspect_err(|why| {
                    stream.0.close(&Ending::new(Reason::Denied, Party::Node).because(why))
                })?;
                stream.write_all(&certificate).await?;
                anyhow::Ok(stream.shutdown().await?)
            }));
        });
    }

    async fn renew(&self) -> Result<()> {
        if let Some(inviter) = &self.inviter {
            let channel =
                self.mesh.open(&inviter.name, Protocol::Tcp, &Renew, CONNECT_TIMEOUT).await?;
            let mut certificate = Vec::new();
            channel.into_io().take(MAX_CERTIFICATE).read_to_end(&mut certificate).await?;
            self.credentials.replace(&certificate)?;
            self.credentials.save(&self.setup.folder)?;
        } else {
            // The CA stores its own node's certificate.
            let renewed = self.with_authority(|this, authority| authority.renew(this.mesh.name()));
            self.credentials.replace(&renewed.await??)?;
        }
        self.mesh.state.lock().advertiser.touch();
        Ok(())
    }
}
