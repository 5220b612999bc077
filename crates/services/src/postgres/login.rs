//! The client's side of a login, which the pool plays towards the database.

use bytes::Bytes;
use farspan_model::{Ending, Party, Reason};
use farspan_wire::postgres::request::Login;
use farspan_wire::postgres::scram::MECHANISM;
use farspan_wire::postgres::{Error, Fields, put};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};
use tokio::task::spawn_blocking;

use super::backend::malformed;
use super::failure::Failure;
use super::link::Link;

pub(super) async fn authenticate(link: &mut Link, login: &Login) -> Result<(), Failure> {
    let refused = |why: &dyn std::fmt::Display| {
        Failure::from(Ending::new(Reason::BadResponse, Party::Target).because(format_args!(
            "cannot log in as {login:?}: {}",
            farspan_model::printable(&why.to_string())
        )))
    };
    let mut scram = None;
    loop {
        let (tag, body) = next_of_login(link, login).await?;
        let (mut fields, out) = (Fields(&body), &mut link.output);
        match (tag, fields.int().map_err(malformed)?, scram.take()) {
            (b'R', 0, None) => return Ok(()),
            (b'R', 3, None) => put(out, b'p', &[login.password.as_bytes(), &[0]]),
            (b'R', 5, None) => {
                let salt = fields.int().map_err(malformed)?.to_be_bytes();
                put(
                    out,
                    b'p',
                    &[
                        md5_hash(login.user.as_bytes(), login.password.as_bytes(), salt).as_bytes(),
                        &[0],
                    ],
                );
            }
            (b'R', 10, None) if fields.0.split(|&byte| byte == 0).any(|name| name == MECHANISM) => {
                let first = scram
                    .insert(ScramSha256::new(
                        login.password.as_bytes(),
                        ChannelBinding::unsupported(),
                    ))
                    .message();
                put(out, b'p', &[MECHANISM, &[0], &(first.len() as u32).to_be_bytes(), first]);
            }
            (b'R', 11, Some(mut state)) => {
                // It hashes for milliseconds.
                let updated =
                    spawn_blocking(move || state.update(&body[4..]).map(|()| state)).await;
                put(
                    out,
                    b'p',
                    &[scram
                        .insert(
                            updated
                                .map_err(|error| refused(&error))?
                                .map_err(|error| refused(&error))?,
                        )
                        .message()],
                );
            }
            (b'R', 12, Some(mut state)) => {
                state.finish(fields.0).map_err(|error| refused(&error))?
            }
            _ => {
                return Err(refused(
                    &"it asks for something other than SCRAM-SHA-256, MD5 or a password",
                ));
            }
        }
    }
}

pub(super) async fn next_of_login(link: &mut Link, login: &Login) -> Result<(u8, Bytes), Failure> {
    loop {
        match link.message(64 << 10).await? {
            (b'N', _) => {}
            (b'E', body) => {
                let error = Error::decode(&body);
                let why = format!("the database has refused {login:?}: {error}");
                return Err(Failure::new(
                    Ending::new(Reason::BadResponse, Party::Target).because(&why),
                    Error::fatal(&error.code, why),
                ));
            }
            message => return Ok(message),
        }
    }
}
