//! What a client says before its first query: TLS, its startup packet and its password.

use std::sync::Arc;

use farspan_flow::{Permit, Stream};
use farspan_logic::postgres::Settings;
use farspan_model::{Ending, Party, Reason, printable};
use farspan_transport::HANDSHAKE_TIMEOUT;
use farspan_transport::tls::Terminator;
use farspan_wire::Malformed;
use farspan_wire::postgres::request::{Ticket, process_id};
use farspan_wire::postgres::startup::{Opening, Startup};
use farspan_wire::postgres::{Error, READY, put};
use tokio::time::{Instant, timeout_at};

use super::failure::Failure;
use super::link::Link;
use super::users::User;
use super::{Postgres, scram};

/// What a connection has come for.
pub(super) enum Business {
    Session(Guest),
    /// With the key of a session.
    Cancel(Vec<u8>),
}

/// A client that has proved who it is.
pub(super) struct Guest {
    pub user: Arc<User>,
    pub settings: Arc<Settings>,
    /// The body of its BackendKeyData.
    pub key: Vec<u8>,
    pub ticket: Ticket,
}

/// `tls` is for a client that has yet to ask for it. An error leaves no connection to report it on.
pub(super) async fn receive(
    service: &Postgres,
    permit: &Permit,
    (stream, early): (Stream, Vec<u8>),
    mut tls: Option<&Terminator>,
) -> Result<(Link, Result<Business, Failure>), Ending> {
    let (deadline, late) = (Instant::now() + HANDSHAKE_TIMEOUT, || {
        Ending::new(Reason::HandshakeTimeout, Party::Client)
    });
    let mut client = Link::new(stream, Party::Client, permit.budget());
    client.input.extend_from_slice(&early);
    // It may ask for each kind of encryption once.
    for _ in 0..3 {
        let opening =
            timeout_at(deadline, client.read(Opening::parse)).await.map_err(|_| late())?;
        let outcome = match (opening.map(|(opening, _)| opening), tls) {
            (Ok(Opening::Tls), Some(terminator)) => {
                client.output.push(b'S');
                // Whatever it has sent ahead must be TLS too, or a third party could have put it there.
                let secured = async {
                    client
                        .drain()
                        .await
                        .map(|()| terminator.accept(client.stream, &client.input, permit.budget()))?
                        .await
                };
                (client, tls) = (
                    Link::new(
                        timeout_at(deadline, secured).await.map_err(|_| late())??.stream,
                        Party::Client,
                        permit.budget(),
                    ),
                    None,
                );
                continue;
            }
            (Ok(Opening::Tls | Opening::Gss), _) => {
                client.output.push(b'N');
                continue;
            }
            // Before version 17, libpq sends this one in the clear.
            (Ok(Opening::Cancel(key)), _) => Ok(Business::Cancel(key)),
            (Ok(Opening::Startup(_)), Some(_)) => Err(Failure::of_client(
                Reason::BadHandshake,
                Error::fatal(
                    "28000",
                    "this service takes only TLS; connect with sslmode=verify-full",
                ),
            )),
            (Ok(Opening::Startup(startup)), None) => {
                timeout_at(deadline, log_in(service, permit, &mut client, startup))
                    .await
                    .map_err(|_| late())?
                    .map(Business::Session)
            }
            (Err(failure), _) => Err(failure),
        };
        return Ok((client, outcome));
    }
    Ok((
        client,
        Err(Failure::malformed(Malformed("it keeps asking for encryption"), Party::Client)),
    ))
}

async fn log_in(
    service: &Postgres,
    permit: &Permit,
    client: &mut Link,
    mut startup: Startup,
) -> Result<Guest, Failure> {
    let refuse = |reason, code, message: String| {
        Err(Failure::of_client(reason, Error::fatal(code, message)))
    };
    let shown = |name: &[u8]| printable(&String::from_utf8_lossy(name));
    permit.admit()?;
    service.availability.admit().await?;
    startup.negotiate(&mut client.output);
    let name = startup.take("user").unwrap_or_default();
    let user = service.users.get(&name);
    let is_right = scram::authenticate(client, &name, user.map(|user| &*user.verifier)).await?;
    let Some(user) = user.filter(|user| is_right && service.sign_in(permit, user)) else {
        // What was typed for a name may have been the password, so only the client gets it back.
        let error = Error::fatal(
            "28P01",
            format_args!("password authentication failed for user \"{}\"", shown(&name)),
        );
        return Err(Failure::new(Ending::new(Reason::Unauthorized, Party::Node), error));
    };
    let database = startup.take("database").unwrap_or(name);
    if database != service.plan.database.as_bytes() {
        return refuse(
            Reason::BadRequest,
            "3D000",
            format!(
                "database \"{}\" does not exist here; this service is for \"{}\"",
                shown(&database),
                service.plan.database
            ),
        );
    } else if startup.take("replication").is_some_and(|mode| {
        !matches!(&mode.to_ascii_lowercase()[..], b"0" | b"false" | b"off" | b"no")
    }) {
        return refuse(
            Reason::Unsupported,
            "0A000",
            "replication cannot be pooled; connect through a [[forward]]".into(),
        );
    }
    let mut key = farspan_transport::random::<36>()[..startup.key_length()].to_vec();
    let ticket = farspan_transport::random();
    key[..4].copy_from_slice(&process_id(&ticket).to_be_bytes());
    let settings = Settings::new(startup.into_settings().map_err(Error::from)?);
    Ok(Guest { user: user.clone(), settings: settings.into(), key, ticket })
}

impl Guest {
    /// Completes the login, after which a client would not try another host.
    pub fn welcome(&self, greeting: &[u8], out: &mut Vec<u8>) {
        put(out, b'R', &[&[0; 4]]);
        out.extend_from_slice(greeting);
        self.settings.put_application(out);
        put(out, b'K', &[&self.key]);
        out.extend_from_slice(READY);
    }
}
