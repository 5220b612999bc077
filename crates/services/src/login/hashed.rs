//! One user's password hash, and what is known of the logins that were checked against it.
//!
//! A login that is not known always costs a whole hash, even once the right one is known. Guessing
//! thus stays as slow as the hash was meant to make it.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use farspan_model::{Ending, Party, Reason};
use parking_lot::Mutex;

use super::password_hash::{InvalidHash, PasswordHash};
use super::queue::HashQueue;
use super::{Basic, Login, LoginAttempt};

/// The verdicts that are kept beside the first right one. The oldest makes room.
const MAX_VERDICTS: usize = 64;

pub(super) struct HashedSecret {
    pub tag: Login,
    user: Box<str>,
    hash: PasswordHash,
    /// The first login that was right. It is read with no lock, and no guess can evict it.
    accepted: OnceLock<Login>,
    /// A client repeats a wrong login too, such as one that is meant for an origin.
    verdicts: Mutex<VecDeque<(Login, bool)>>,
}

impl HashedSecret {
    /// Every keyring with this user and hash gets the same one, so its verdicts outlast a reload.
    pub fn shared(user: &str, hash: &str) -> Result<Arc<Self>, InvalidHash> {
        static IN_USE: LazyLock<Mutex<HashMap<Login, Weak<HashedSecret>>>> =
            LazyLock::new(Mutex::default);
        let tag = Login::hash(user, hash);
        let mut in_use = IN_USE.lock();
        if let Some(secret) = in_use.get(&tag).and_then(Weak::upgrade) {
            return Ok(secret);
        }
        let secret = Arc::new(Self {
            tag,
            user: user.into(),
            hash: hash.parse()?,
            accepted: OnceLock::new(),
            verdicts: Mutex::default(),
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
    ) -> Result<bool, Ending> {
        match (&login.basic, self.verdict(login.tag)) {
            (None, _) => Ok(false),
            (_, Some(verdict)) => Ok(verdict),
            // Boxed, so that other requests do not carry room for the wait.
            (Some(basic), None) => Box::pin(self.compute(login.tag, basic, client)).await,
        }
    }

    async fn compute(
        self: &Arc<Self>,
        tag: Login,
        basic: &Basic,
        client: IpAddr,
    ) -> Result<bool, Ending> {
        // A browser sends one login on many requests at once, and only the first needs a hash.
        let turn = match HashQueue::global().wait(client, || self.verdict(tag)).await? {
            ControlFlow::Break(verdict) => return Ok(verdict),
            ControlFlow::Continue(turn) => turn,
        };
        let secret = self.clone();
        let basic = basic.clone();
        // The thread holds the turn, since a hash runs on after its client has left.
        let verdict = tokio::task::spawn_blocking(move || {
            let verdict =
                secret.hash.matches(&basic.password) && basic.user == secret.user.as_bytes();
            secret.remember(tag, verdict);
            drop(turn);
            verdict
        });
        verdict.await.map_err(|error| Ending::new(Reason::IoError, Party::Node).because(error))
    }

    fn verdict(&self, tag: Login) -> Option<bool> {
        if self.accepted.get() == Some(&tag) {
            return Some(true);
        }
        self.verdicts.lock().iter().find(|(known, _)| *known == tag).map(|&(_, verdict)| verdict)
    }

    fn remember(&self, tag: Login, verdict: bool) {
        if verdict && self.accepted.set(tag).is_ok() {
            return;
        }
        let mut verdicts = self.verdicts.lock();
        verdicts.truncate(MAX_VERDICTS - 1);
        verdicts.push_front((tag, verdict));
    }
}
