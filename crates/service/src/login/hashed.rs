//! One user's password hash, and what is known of the logins that were checked against it.
//!
//! A login that is not known always costs a whole hash, even once the right one is known. Guessing
//! thus stays as slow as the hash was meant to make it.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use farspan_model::{CloseCode, CloseReason, Party};
use parking_lot::Mutex;

use super::password_hash::{InvalidHash, PasswordHash};
use super::queue::HashQueue;
use super::{BasicCredentials, LoginAttempt, SecretTag};

/// The verdicts that are kept beside the first right one. The oldest makes room.
const MAX_CACHE_ENTRIES: usize = 64;

pub(super) struct HashedSecret {
    pub tag: SecretTag,
    user: Box<str>,
    hash: PasswordHash,
    /// The first login that was right. It is read with no lock, and no guess can evict it.
    accepted: OnceLock<SecretTag>,
    /// A client repeats a wrong login too, such as one that is meant for an origin.
    cache: Mutex<VecDeque<(SecretTag, bool)>>,
}

impl HashedSecret {
    /// Every keyring with this user and hash gets the same one, so its verdicts outlast a reload.
    pub fn shared(user: &str, hash: &str) -> Result<Arc<Self>, InvalidHash> {
        static IN_USE: LazyLock<Mutex<HashMap<SecretTag, Weak<HashedSecret>>>> =
            LazyLock::new(Mutex::default);
        let tag = SecretTag::hash(user, hash);
        let mut in_use = IN_USE.lock();
        if let Some(secret) = in_use.get(&tag).and_then(Weak::upgrade) {
            return Ok(secret);
        }
        let secret = Arc::new(Self {
            tag,
            user: user.into(),
            hash: hash.parse()?,
            accepted: OnceLock::new(),
            cache: Mutex::default(),
        });
        if in_use.len() == in_use.capacity() {
            in_use.retain(|_, secret| secret.strong_count() > 0);
        }
        in_use.insert(tag, Arc::downgrade(&secret));
        Ok(secret)
    }

    /// Whether `login` has this user's name and password. A token never does.
    pub async fn verify(
        self: &Arc<Self>,
        login: &LoginAttempt,
        client: IpAddr,
    ) -> Result<bool, CloseReason> {
        match (&login.basic, self.cached(login.tag)) {
            (None, _) => Ok(false),
            (_, Some(verdict)) => Ok(verdict),
            // Boxed, so that other requests do not carry room for the wait.
            (Some(basic), None) => Box::pin(self.compute(login.tag, basic, client)).await,
        }
    }

    async fn compute(
        self: &Arc<Self>,
        tag: SecretTag,
        basic: &BasicCredentials,
        client: IpAddr,
    ) -> Result<bool, CloseReason> {
        // A browser sends one login on many requests at once, and only the first needs a hash.
        let turn = match HashQueue::global().acquire(client, || self.cached(tag)).await? {
            ControlFlow::Break(verdict) => return Ok(verdict),
            ControlFlow::Continue(turn) => turn,
        };
        let secret = self.clone();
        let basic = basic.clone();
        // The thread holds the turn, since a hash runs on after its client has left.
        let verdict = tokio::task::spawn_blocking(move || {
            let verdict =
                secret.hash.verify(&basic.password) && basic.user == secret.user.as_bytes();
            secret.cache_result(tag, verdict);
            drop(turn);
            verdict
        });
        verdict
            .await
            .map_err(|error| CloseReason::new(CloseCode::IoError, Party::Node).with_detail(error))
    }

    fn cached(&self, tag: SecretTag) -> Option<bool> {
        if self.accepted.get() == Some(&tag) {
            return Some(true);
        }
        self.cache.lock().iter().find(|(known, _)| *known == tag).map(|&(_, verdict)| verdict)
    }

    fn cache_result(&self, tag: SecretTag, verdict: bool) {
        if verdict && self.accepted.set(tag).is_ok() {
            return;
        }
        let mut verdicts = self.cache.lock();
        verdicts.truncate(MAX_CACHE_ENTRIES - 1);
        verdicts.push_front((tag, verdict));
    }
}
