//! Logins: what a client offers, and the users that a proxy or a site's `auth` knows.
//!
//! A plain secret is kept and compared only as a keyed hash, so the time that a wrong guess takes
//! tells nothing of a name, a secret or its length. A bcrypt or Argon2 hash is checked off the
//! threads that carry flows.

mod hashed;
mod keyring;
mod password_hash;
mod queue;

use std::sync::LazyLock;

use aws_lc_rs::hmac;
use farspan_model::{Ending, Party, Reason};
use farspan_transport::random;
use farspan_wire::credentials::Credentials;
use http::HeaderValue;
pub(crate) use keyring::{Identity, Keyring};

/// What a client has offered. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub(crate) struct LoginAttempt {
    tag: Login,
    /// Absent for a Bearer token.
    basic: Option<Basic>,
}

#[derive(Clone)]
struct Basic {
    user: Vec<u8>,
    password: Vec<u8>,
}

/// A secret, as its HMAC under a key that only this process has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Login([u8; 32]);

impl LoginAttempt {
    pub fn basic(user: Vec<u8>, password: Vec<u8>) -> Self {
        Self { tag: Login::password(&user, &password), basic: Some(Basic { user, password }) }
    }

    /// From `Authorization` or `Proxy-Authorization`.
    pub fn from_header(value: &HeaderValue) -> Option<Self> {
        Some(match Credentials::parse(value)? {
            Credentials::Basic { user, password } => Self::basic(user, password),
            Credentials::Bearer(token) => Self { tag: Login::token(token), basic: None },
        })
    }
}

impl Login {
    pub fn password(user: &[u8], password: &[u8]) -> Self {
        Self::of(&[b"Basic", &user.len().to_be_bytes(), user, password])
    }

    fn token(token: &str) -> Self {
        Self::of(&[b"Bearer", token.as_bytes()])
    }

    /// Nothing that a client offers has such a tag.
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

/// How a flow ends when a reload has taken its login away.
pub(crate) fn withdrawn() -> Ending {
    Ending::new(Reason::Unauthorized, Party::Node).because("its user or secret has been withdrawn")
}
