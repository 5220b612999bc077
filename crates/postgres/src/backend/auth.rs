//! Authentication to the database, where the pool is the client.

use std::num::NonZeroU32;
use std::sync::Arc;

use base64::prelude::*;
use bytes::Bytes;
use farspan_model::{CloseCode, Party};
use farspan_net::random;
use postgres_protocol::authentication::md5_hash;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::malformed;
use crate::connection::PgConnection;
use crate::error::SessionError;
use crate::proto::wire::request::BackendLogin;
use crate::proto::wire::scram::{MECHANISM, ServerFirst};
use crate::proto::wire::{ErrorResponse, FieldReader, put, sqlstate, tag};
use crate::scram::{
    AUTHENTICATION_OK, AUTHENTICATION_SASL, AUTHENTICATION_SASL_CONTINUE,
    AUTHENTICATION_SASL_FINAL, ScramKeys,
};

const AUTHENTICATION_CLEARTEXT: u32 = 3;
const AUTHENTICATION_MD5: u32 = 5;
const MAX_MESSAGE: usize = 64 << 10;
/// This many iterations take a few seconds, and a login may take eleven.
const MAX_ITERATIONS: u32 = 10_000_000;

/// The SCRAM keys of a pool's last login. A role's salt changes only with its password, so the
/// pool's other logins need not derive them again.
#[derive(Default)]
pub struct KeyCache(Arc<Mutex<Option<CachedKeys>>>);

struct CachedKeys {
    salt: Vec<u8>,
    iterations: NonZeroU32,
    keys: ScramKeys,
}

pub async fn authenticate(
    conn: &mut PgConnection,
    login: &BackendLogin,
    cache: &KeyCache,
) -> Result<(), SessionError> {
    loop {
        let (kind, data) = next_request(conn, login).await?;
        let password = login.password.as_bytes();
        match kind {
            AUTHENTICATION_OK => return Ok(()),
            AUTHENTICATION_CLEARTEXT => put(&mut conn.output, tag::PASSWORD, &[password, &[0]]),
            AUTHENTICATION_MD5 => {
                let salt = FieldReader(&data).int32().map_err(malformed)?.to_be_bytes();
                let hash = md5_hash(login.user.as_bytes(), password, salt);
                put(&mut conn.output, tag::PASSWORD, &[hash.as_bytes(), &[0]]);
            }
            AUTHENTICATION_SASL if data.split(|&byte| byte == 0).any(|name| name == MECHANISM) => {
                scram(conn, login, cache).await?
            }
            _ => {
                let why = "it asks for something other than SCRAM-SHA-256, MD5 or a password";
                return Err(login_failed(login, why));
            }
        }
    }
}

/// Reads the next message that is not a notice. The inner error is the server's own.
pub async fn next_login_message(
    conn: &mut PgConnection,
) -> Result<Result<(u8, Bytes), ErrorResponse>, SessionError> {
    loop {
        match conn.read_message(MAX_MESSAGE).await? {
            (tag::NOTICE, _) => {}
            (tag::ERROR, body) => return Ok(Err(ErrorResponse::decode(&body))),
            message => return Ok(Ok(message)),
        }
    }
}

/// The failure for an error with which the server has ended a login.
pub fn login_rejected(login: &BackendLogin, error: &ErrorResponse) -> SessionError {
    let why = format!("the database has refused {login:?}: {error}");
    let is_down = error.code == sqlstate::CANNOT_CONNECT_NOW;
    let reason = if is_down { CloseCode::ConnectionRefused } else { CloseCode::BadResponse };
    SessionError::new(
        reason.by(Party::Target).with_detail(&why),
        ErrorResponse::fatal(&error.code, why),
    )
}

async fn scram(
    conn: &mut PgConnection,
    login: &BackendLogin,
    cache: &KeyCache,
) -> Result<(), SessionError> {
    let nonce = BASE64_STANDARD.encode(random::<18>());
    let first = format!("n=,r={nonce}");
    let length = (first.len() as u32 + 3).to_be_bytes();
    put(&mut conn.output, tag::PASSWORD, &[MECHANISM, &[0], &length, b"n,,", first.as_bytes()]);
    let (AUTHENTICATION_SASL_CONTINUE, data) = next_request(conn, login).await? else {
        return Err(login_failed(login, "it has broken off SCRAM"));
    };
    let server_first = ServerFirst::parse(&data, &nonce).map_err(malformed)?;
    if server_first.iterations.get() > MAX_ITERATIONS {
        let why = "it asks for over 10,000,000 iterations of SCRAM; lower `scram_iterations` there, and set the password again";
        return Err(login_failed(login, why));
    }
    let keys = cache.get(login, &server_first).await?;
    let last = format!("c=biws,r={}", server_first.nonce);
    let auth_message = format!("{first},{},{last}", server_first.bare);
    let proof = keys.client_proof(&auth_message);
    put(&mut conn.output, tag::PASSWORD, &[last.as_bytes(), b",p=", proof.as_bytes()]);
    match next_request(conn, login).await? {
        (AUTHENTICATION_SASL_FINAL, data) if keys.verify_server(&data, &auth_message) => Ok(()),
        _ => Err(login_failed(login, "it has not proved that it knows the password")),
    }
}

impl KeyCache {
    /// One derivation runs at a time, and its result is kept even if its login has given up.
    async fn get(
        &self,
        login: &BackendLogin,
        server_first: &ServerFirst<'_>,
    ) -> Result<ScramKeys, SessionError> {
        let mut cached = self.0.clone().lock_owned().await;
        let iterations = server_first.iterations;
        if let Some(derived) = &*cached
            && derived.salt == server_first.salt
            && derived.iterations == iterations
        {
            return Ok(derived.keys.clone());
        }
        let salt = server_first.salt.clone();
        let password = login.password.clone();
        let derive = move || {
            let keys = ScramKeys::derive(&password, &salt, iterations);
            cached.insert(CachedKeys { salt, iterations, keys }).keys.clone()
        };
        spawn_blocking(derive).await.map_err(|_| CloseCode::Shutdown.by(Party::Node).into())
    }
}

/// Reads the code and the data of the server's next Authentication message.
async fn next_request(
    conn: &mut PgConnection,
    login: &BackendLogin,
) -> Result<(u32, Bytes), SessionError> {
    match next_login_message(conn).await?.map_err(|error| login_rejected(login, &error))? {
        (tag::AUTHENTICATION, body) => {
            Ok((FieldReader(&body).int32().map_err(malformed)?, body.slice(4..)))
        }
        _ => Err(login_failed(login, "it has not asked for a password")),
    }
}

fn login_failed(login: &BackendLogin, why: &str) -> SessionError {
    let reason = CloseCode::BadResponse.by(Party::Target);
    reason.with_detail(format_args!("cannot log in as {login:?}: {why}")).into()
}
