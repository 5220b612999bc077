//! The proofs that a CA may ask for at this moment, and how each kind is shown to it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use farspan_flow::{FarEnd, Stream};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::acme::{HttpChallenge, Proof, parse_http_challenge};
use farspan_wire::hello::ACME_ALPN;
use parking_lot::Mutex;
use rcgen::CustomExtension;

use super::Digest;
use super::order::{new_key, params};
use crate::Ahead;
use crate::tls::{Certificate, Certified, Terminator};

#[derive(Default)]
pub(super) struct Answers {
    /// One for each validation that is under way.
    groups: Mutex<Vec<Arc<Group>>>,
    /// Whether there is a group. Each new connection asks.
    has_any: AtomicBool,
}

struct Group {
    proofs: Vec<Proof>,
    owner: Owner,
}

/// The node whose order it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    Own,
    Sibling,
}

/// Proofs are shown until this is dropped.
pub struct Published {
    answers: Arc<Answers>,
    group: Arc<Group>,
}

impl Answers {
    pub fn is_empty(&self) -> bool {
        !self.has_any.load(Relaxed)
    }

    pub fn publish(self: &Arc<Self>, proofs: Vec<Proof>, owner: Owner) -> Published {
        let group = Arc::new(Group { proofs, owner });
        let mut groups = self.groups.lock();
        groups.push(group.clone());
        self.has_any.store(true, Relaxed);
        Published { answers: self.clone(), group }
    }

    pub fn find_own(&self, matches: impl Fn(&Proof) -> bool) -> Option<Proof> {
        self.find(|proof, owner| owner == Owner::Own && matches(proof))
    }

    pub async fn answer_http(&self, client: &Stream, ahead: &mut Ahead) -> Result<bool, Ending> {
        let challenge = ahead.read(client, parse_http_challenge).await?;
        let proof = challenge.and_then(|HttpChallenge { host, token }| {
            self.find(|proof, _| proof.is_http && proof.name == host && proof.token() == token)
        });
        let Some(Proof { key_authorization, .. }) = proof else { return Ok(false) };
        let response = format!(
            "HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\nContent-Length: {}\r\n\
             Connection: close\r\n\r\n{key_authorization}",
            key_authorization.len()
        );
        client.write_all(Party::Client, response.as_bytes()).await?;
        client.close(&Ending::new(Reason::Finished, Party::Node));
        Ok(true)
    }

    fn find(&self, matches: impl Fn(&Proof, Owner) -> bool) -> Option<Proof> {
        let groups = self.groups.lock();
        let mut found =
            groups.iter().filter_map(|it| it.proofs.iter().find(|proof| matches(proof, it.owner)));
        found.next().cloned()
    }
}

impl Published {
    pub fn proofs(&self) -> &[Proof] {
        &self.group.proofs
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        let mut groups = self.answers.groups.lock();
        groups.retain(|group| !Arc::ptr_eq(group, &self.group));
        self.answers.has_any.store(!groups.is_empty(), Relaxed);
    }
}

/// RFC 8737 §3.
pub(super) fn digest(proof: &Proof) -> Digest {
    super::vault::sha256(&proof.key_authorization)
}

/// Shows `digest` in a certificate for `name`, as TLS-ALPN-01 asks.
pub(super) fn terminator(name: &str, digest: &Digest) -> Result<Terminator> {
    let mut params = params([name].iter())?;
    params.custom_extensions.push(CustomExtension::new_acme_identifier(digest));
    let key = new_key()?;
    let chain = params.self_signed(&key)?.pem();
    let certified = Certified::from_pem(chain.as_bytes(), key.serialize_pem().as_bytes())?;
    Terminator::new(Certificate::new([certified]), &[ACME_ALPN])
}
