//! Credentials. Only keyed hashes of them are kept and compared, so the time that a wrong guess
//! takes tells nothing of a name, a secret or its length.

use std::sync::LazyLock;

use anyhow::Result;
use aws_lc_rs::hmac;
use farspan_config::Secret;
use farspan_transport::random;
use farspan_wire::credentials::Credentials;
use http::HeaderValue;

type Tag = [u8; 32];

/// What a client has offered.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Login(Tag);

impl Login {
    /// The password and the token of a user.
    pub fn of_user(name: &str, secret: &Secret) -> Result<[Self; 2]> {
        let secret: String = secret.reveal(&format!("the `secret` of user {name}"), str::parse)?;
        Ok([Self::password(name.as_bytes(), secret.as_bytes()), Self::token(secret.as_bytes())])
    }

    pub fn password(user: &[u8], password: &[u8]) -> Self {
        Self::of(&[b"Basic", &user.len().to_be_bytes(), user, password])
    }

    /// From `Authorization` or `Proxy-Authorization`.
    pub fn from_header(value: &HeaderValue) -> Option<Self> {
        Some(match Credentials::parse(value)? {
            Credentials::Basic { user, password } => Self::password(&user, &password),
            Credentials::Bearer(token) => Self::token(token.as_bytes()),
        })
    }

    fn token(token: &[u8]) -> Self {
        Self::of(&[b"Bearer", token])
    }

    fn of(pieces: &[&[u8]]) -> Self {
        static KEY: LazyLock<hmac::Key> =
            LazyLock::new(|| hmac::Key::new(hmac::HMAC_SHA256, &random::<32>()));
        let mut tag = Tag::default();
        tag.copy_from_slice(hmac::sign(&KEY, &pieces.concat()).as_ref());
        Self(tag)
    }
}
