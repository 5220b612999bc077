//! The pending challenges, and how a CA's HTTP-01 and TLS-ALPN-01 requests are answered.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use farspan_flow::{Channel, Stream};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_net::ReadAhead;
use farspan_net::proto::client_hello::ACME_ALPN;
use farspan_net::tls::{CertChain, CertResolver, TlsTerminator};
use parking_lot::Mutex;
use rcgen::CustomExtension;

use super::ChallengeDigest;
use super::order::{certificate_params, new_key};
use crate::proto::{ChallengeResponse, HttpChallenge, parse_http_challenge};

#[derive(Default)]
pub(super) struct ChallengeStore {
    /// Each validation in progress has one group.
    groups: Mutex<Vec<Arc<ChallengeGroup>>>,
    /// Whether `groups` is not empty. Every new connection reads this.
    has_any: AtomicBool,
}

struct ChallengeGroup {
    responses: Vec<ChallengeResponse>,
    owner: OrderOwner,
}

/// The node that has placed the order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OrderOwner {
    Local,
    Peer,
}

/// Keeps challenge responses published until it is dropped.
pub struct ChallengeGuard {
    store: Arc<ChallengeStore>,
    group: Arc<ChallengeGroup>,
}

impl ChallengeStore {
    pub fn is_empty(&self) -> bool {
        !self.has_any.load(Relaxed)
    }

    pub fn publish(
        self: &Arc<Self>,
        responses: Vec<ChallengeResponse>,
        owner: OrderOwner,
    ) -> ChallengeGuard {
        let group = Arc::new(ChallengeGroup { responses, owner });
        let mut groups = self.groups.lock();
        groups.push(group.clone());
        self.has_any.store(true, Relaxed);
        ChallengeGuard { store: self.clone(), group }
    }

    pub fn find_local(
        &self,
        matches: impl Fn(&ChallengeResponse) -> bool,
    ) -> Option<ChallengeResponse> {
        self.find(|response, owner| owner == OrderOwner::Local && matches(response))
    }

    pub async fn serve_http01(
        &self,
        client: &Stream,
        read_ahead: &mut ReadAhead,
    ) -> Result<bool, CloseReason> {
        let challenge = read_ahead.read(client, parse_http_challenge).await?;
        let response = challenge.and_then(|HttpChallenge { host, token }| {
            self.find(|response, _| {
                response.is_http && response.name == host && response.token() == token
            })
        });
        let Some(ChallengeResponse { key_authorization, .. }) = response else { return Ok(false) };
        let response = format!(
            "HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\nContent-Length: {}\r\n\
             Connection: close\r\n\r\n{key_authorization}",
            key_authorization.len()
        );
        client.write_all(Party::Client, response.as_bytes()).await?;
        client.close(&CloseCode::Finished.by(Party::Node));
        Ok(true)
    }

    fn find(
        &self,
        matches: impl Fn(&ChallengeResponse, OrderOwner) -> bool,
    ) -> Option<ChallengeResponse> {
        let groups = self.groups.lock();
        let mut found = groups.iter().filter_map(|group| {
            group.responses.iter().find(|response| matches(response, group.owner))
        });
        found.next().cloned()
    }
}

impl ChallengeGuard {
    pub fn responses(&self) -> &[ChallengeResponse] {
        &self.group.responses
    }
}

impl Drop for ChallengeGuard {
    fn drop(&mut self) {
        let mut groups = self.store.groups.lock();
        groups.retain(|group| !Arc::ptr_eq(group, &self.group));
        self.store.has_any.store(!groups.is_empty(), Relaxed);
    }
}

/// The value of the `acmeIdentifier` extension (RFC 8737 §3).
pub(super) fn digest(response: &ChallengeResponse) -> ChallengeDigest {
    super::storage::sha256(&response.key_authorization)
}

/// Builds an acceptor whose self-signed certificate for `name` carries `digest`.
pub(super) fn tls_alpn_acceptor(name: &str, digest: &ChallengeDigest) -> Result<TlsTerminator> {
    let mut params = certificate_params([name].iter())?;
    params.custom_extensions.push(CustomExtension::new_acme_identifier(digest));
    let key = new_key()?;
    let chain = params.self_signed(&key)?.pem();
    let certified = CertChain::from_pem(chain.as_bytes(), key.serialize_pem().as_bytes())?;
    TlsTerminator::new(CertResolver::new([certified]), &[ACME_ALPN])
}
