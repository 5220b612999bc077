//! One user's password hash, with a cache of the logins that were checked against it.
//!
//! A login that is not cached always costs a whole hash, even once the right one is known. Guessing
//! therefore stays as slow as the hash was designed to make it.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use farspan_model::{CloseCode, CloseReason, Party};
use parking_lot::Mutex;

use super::hash_queue::HashQueue;
use super::password_hash::{InvalidHash, PasswordHash};
use super::{BasicCredentials, LoginAttempt, SecretTag};

/// The most results that are cached besides the first correct login. The oldest is evicted.
const MAX_CACHE_ENTRIES: usize = 64;

pub(super) struct HashedSecret {
    pub tag: SecretTag,
    user: Box<str>,
    hash: PasswordHash,
    /// The first correct login. Reading it takes no lock, and no guess can evict it.
    accepted: OnceLock<SecretTag>,
    /// Wrong logins are cached too, since a client repeats one that is meant for an origin.
    cache: Mutex<VecDeque<(SecretTag, bool)>>,
}

impl HashedSecret {
    /// Every store with this user and hash shares one instance, so the cache outlasts a reload.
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
            (_, Some(is_correct)) => Ok(is_correct),
            // The future is boxed, so that requests with a cached result do not pay for its size.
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
        let permit = match HashQueue::global().acquire(client, || self.cached(tag)).await? {
            ControlFlow::Break(is_correct) => return Ok(is_correct),
            ControlFlow::Continue(permit) => permit,
        };
        let secret = self.clone();
        let basic = basic.clone();
        // The thread holds the permit, since a hash keeps running after its client has left.
        let task = tokio::task::spawn_blocking(move || {
            let is_correct =
                secret.hash.verify(&basic.password) && basic.user == secret.user.as_bytes();
            secret.cache_result(tag, is_correct);
            drop(permit);
            is_correct
        });
        task.await.map_err(|error| CloseCode::IoError.by(Party::Node).with_detail(error))
    }

    fn cached(&self, tag: SecretTag) -> Option<bool> {
        if self.accepted.get() == Some(&tag) {
            return Some(true);
        }
        self.cache
            .lock()
            .iter()
            .find(|(cached, _)| *cached == tag)
            .map(|&(_, is_correct)| is_correct)
    }

    fn cache_result(&self, tag: SecretTag, is_correct: bool) {
        if is_correct && self.accepted.set(tag).is_ok() {
            return;
        }
        let mut cache = self.cache.lock();
        cache.truncate(MAX_CACHE_ENTRIES - 1);
        cache.push_front((tag, is_correct));
    }
}
