//! The client's side of a login, which the pool plays towards the database.

use std::num::NonZeroU32;
use std::sync::Arc;

use base64::prelude::*;
use bytes::Bytes;
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_net::random;
use postgres_protocol::authentication::md5_hash;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::backend::malformed;
use super::failure::{CANNOT_CONNECT_NOW, SessionError};
use super::link::PgConnection;
use super::scram::ScramKeys;
use crate::proto::wire::request::BackendLogin;
use crate::proto::wire::scram::{MECHANISM, ServerFirst};
use crate::proto::wire::{Error, FieldReader, put};

/// This many take a few seconds, and a login has eleven.
const MAX_ITERATIONS: u32 = 10_000_000;

/// The SCRAM keys of a pool's last login. A role's salt changes only with its password, so the
/// pool's other logins need not derive them again.
#[derive(Default)]
pub(super) struct KeyCache(Arc<Mutex<Option<CachedKeys>>>);

struct CachedKeys {
    salt: Vec<u8>,
    iterations: NonZeroU32,
    keys: ScramKeys,
}

pub(super) async fn authenticate(
    link: &mut PgConnection,
    login: &BackendLogin,
    cache: &KeyCache,
) -> Result<(), SessionError> {
    loop {
        let (kind, data) = next_request(link, login).await?;
        let password = login.password.as_bytes();
        match kind {
            0 => return Ok(()),
            3 => put(&mut link.output, b'p', &[password, &[0]]),
            5 => {
                let salt = FieldReader(&data).int32().map_err(malformed)?.to_be_bytes();
                let hash = md5_hash(login.user.as_bytes(), password, salt);
                put(&mut link.output, b'p', &[hash.as_bytes(), &[0]]);
            }
            10 if data.split(|&byte| byte == 0).any(|name| name == MECHANISM) => {
                scram(link, login, cache).await?
            }
            _ => {
                let why = "it asks for something other than SCRAM-SHA-256, MD5 or a password";
                return Err(login_failed(login, why));
            }
        }
    }
}

/// The next message that is no notice, or else the server's error.
pub(super) async fn next_login_message(
    link: &mut PgConnection,
) -> Result<Result<(u8, Bytes), Error>, SessionError> {
    loop {
        match link.read_message(64 << 10).await? {
            (b'N', _) => {}
            (b'E', body) => return Ok(Err(Error::decode(&body))),
            message => return Ok(Ok(message)),
        }
    }
}

/// For an error with which the server has ended a login.
pub(super) fn login_rejected(login: &BackendLogin, error: &Error) -> SessionError {
    let why = format!("the database has refused {login:?}: {error}");
    let is_down = error.code == CANNOT_CONNECT_NOW;
    let reason = if is_down { CloseCode::ConnectionRefused } else { CloseCode::BadResponse };
    SessionError::new(
        CloseReason::new(reason, Party::Target).with_detail(&why),
        Error::fatal(&error.code, why),
    )
}

async fn scram(
    link: &mut PgConnection,
    login: &BackendLogin,
    cache: &KeyCache,
) -> Result<(), SessionError> {
    let nonce = BASE64_STANDARD.encode(random::<18>());
    let first = format!("n=,r={nonce}");
    let length = (first.len() as u32 + 3).to_be_bytes();
    put(&mut link.output, b'p', &[MECHANISM, &[0], &length, b"n,,", first.as_bytes()]);
    let (11, data) = next_request(link, login).await? else {
        return Err(login_failed(login, "it has broken off SCRAM"));
    };
    let challenge = ServerFirst::parse(&data, &nonce).map_err(malformed)?;
    if challenge.iterations.get() > MAX_ITERATIONS {
        let why = "it asks for over 10,000,000 iterations of SCRAM; lower `scram_iterations` there, and set the password again";
        return Err(login_failed(login, why));
    }
    let keys = cache.get(login, &challenge).await?;
    let last = format!("c=biws,r={}", challenge.nonce);
    let messages = format!("{first},{},{last}", challenge.bare);
    put(
        &mut link.output,
        b'p',
        &[last.as_bytes(), b",p=", keys.client_proof(&messages).as_bytes()],
    );
    match next_request(link, login).await? {
        (12, data) if keys.verify_server(&data, &messages) => Ok(()),
        _ => Err(login_failed(login, "it has not proved that it knows the password")),
    }
}

impl KeyCache {
    /// One derivation runs at a time, and its result is kept even if its login has given up.
    async fn get(
        &self,
        login: &BackendLogin,
        challenge: &ServerFirst<'_>,
    ) -> Result<ScramKeys, SessionError> {
        let mut cached = self.0.clone().lock_owned().await;
        let iterations = challenge.iterations;
        if let Some(derived) = &*cached
            && derived.salt == challenge.salt
            && derived.iterations == iterations
        {
            return Ok(derived.keys.clone());
        }
        let salt = challenge.salt.clone();
        let password = login.password.clone();
        let derive = move || {
            let keys = ScramKeys::derive(&password, &salt, iterations);
            cached.insert(CachedKeys { salt, iterations, keys }).keys.clone()
        };
        spawn_blocking(derive)
            .await
            .map_err(|_| CloseReason::new(CloseCode::Shutdown, Party::Node).into())
    }
}

/// The kind and the data of the server's next request for authentication.
async fn next_request(
    link: &mut PgConnection,
    login: &BackendLogin,
) -> Result<(u32, Bytes), SessionError> {
    match next_login_message(link).await?.map_err(|error| login_rejected(login, &error))? {
        (b'R', body) => Ok((FieldReader(&body).int32().map_err(malformed)?, body.slice(4..))),
        _ => Err(login_failed(login, "it has not asked for a password")),
    }
}

fn login_failed(login: &BackendLogin, why: &str) -> SessionError {
    let close_reason = CloseReason::new(CloseCode::BadResponse, Party::Target);
    close_reason.with_detail(format_args!("cannot log in as {login:?}: {why}")).into()
}
