//! Authentication for proxies and for a site's `auth`: the credentials that a client offers, and
//! the users that they are checked against.
//!
//! A plain secret is stored and compared only as a keyed hash, so the time that a wrong guess takes
//! reveals nothing about a name, a secret or its length. A bcrypt or Argon2 hash is checked on a
//! thread that carries no flows.

mod hash_queue;
mod hashed_secret;
mod password_hash;
mod user_store;

use std::sync::LazyLock;

use aws_lc_rs::hmac;
use farspan_flow::ServiceState;
use farspan_http::proto::credentials::Credentials;
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_net::random;
use http::HeaderValue;
pub use user_store::{UserIdentity, UserStore};

/// The credentials that a client has offered. The type has no `Debug`, so they cannot reach a log.
#[derive(Clone)]
pub struct LoginAttempt {
    tag: SecretTag,
    /// This is `None` for a Bearer token.
    basic: Option<BasicCredentials>,
}

#[derive(Clone)]
struct BasicCredentials {
    user: Vec<u8>,
    password: Vec<u8>,
}

/// The HMAC of a secret, under a key that only this process has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SecretTag([u8; 32]);

impl LoginAttempt {
    pub fn basic(user: Vec<u8>, password: Vec<u8>) -> Self {
        Self {
            tag: SecretTag::password(&user, &password),
            basic: Some(BasicCredentials { user, password }),
        }
    }

    /// Parses the value of `Authorization` or `Proxy-Authorization`.
    pub fn from_header(value: &HeaderValue) -> Option<Self> {
        Some(match Credentials::parse(value)? {
            Credentials::Basic { user, password } => Self::basic(user, password),
            Credentials::Bearer(token) => Self { tag: SecretTag::token(token), basic: None },
        })
    }
}

impl SecretTag {
    pub fn password(user: &[u8], password: &[u8]) -> Self {
        Self::of(&[b"Basic", &user.len().to_be_bytes(), user, password])
    }

    fn token(token: &str) -> Self {
        Self::of(&[b"Bearer", token.as_bytes()])
    }

    /// Identifies a stored hash. The prefix differs, so no client can offer a secret with this tag.
    fn hash(user: &str, hash: &str) -> Self {
        Self::of(&[b"Hash", &user.len().to_be_bytes(), user.as_bytes(), hash.as_bytes()])
    }

    fn of(pieces: &[&[u8]]) -> Self {
        static KEY: LazyLock<hmac::Key> =
            LazyLock::new(|| hmac::Key::new(hmac::HMAC_SHA256, &random::<32>()));
        let mut tag = [0; 32];
        tag.copy_from_slice(hmac::sign(&KEY, &pieces.concat()).as_ref());
        Self(tag)
    }
}

/// The reason for closing a flow whose user or secret a reload has removed.
pub fn login_revoked() -> CloseReason {
    CloseCode::Unauthorized.by(Party::Node).with_detail("its user or secret has been withdrawn")
}

/// Closes the authenticated flows of a removed service, and returns how many it closed.
pub fn close_user_flows(state: &ServiceState) -> usize {
    state.close_flows(|record| record.user.is_some().then(login_revoked))
}
