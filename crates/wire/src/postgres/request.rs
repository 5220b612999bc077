//! The flow from an entry node to the pool on an exit node.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use farspan_model::{FlowId, Host, Target};

use super::MAX_SMALL;
use super::startup::Parameter;
use crate::Malformed;
use crate::fields::{Reader, encoded};
use crate::requests::{Request, id, name};

pub const MAX_POOL_SIZE: usize = 10_000;
/// With the rest of a [`Consult`], it must fit one message.
pub const MAX_CA: usize = 32 << 10;

/// Names one session, for cancelling its query. Only its two nodes know all of it.
pub type Ticket = [u8; 16];

/// The process ID that the client of a session is told. It is above every ID that Linux gives, so
/// that it never names another client's backend.
pub fn process_id(&[a, b, c, d, ..]: &Ticket) -> u32 {
    u32::from_be_bytes([a & 0x3f | 0x40, b, c, d])
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Consult {
    pub id: FlowId,
    pub service: String,
    pub client: std::net::SocketAddr,
    pub purpose: Purpose,
    pub ticket: Ticket,
    pub login: Login,
    pub terms: Terms,
    pub settings: Vec<Parameter>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The client's messages follow.
    Session,
    /// Only the greeting is wanted, and that the pool be ready.
    Warm,
    /// Only the greeting is wanted, from a new login.
    Check,
}

/// All that tells one pool from another.
#[derive(Clone, PartialEq, Eq)]
pub struct Login {
    /// It names no exit.
    pub target: Target,
    pub database: String,
    pub user: String,
    pub password: String,
    pub tls: Option<Trust>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Trust {
    pub name: Host,
    /// As PEM. The system's when empty.
    pub ca: Bytes,
    /// A node that does not know this field checks the name.
    pub checks_name: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Terms {
    pub pool_size: usize,
    pub queue_timeout: Duration,
    /// Absent if the cache is off.
    pub ttl: Option<Duration>,
}

/// Cancels the query of a session. The flow ends when the database has been told.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cancel(pub Ticket);

impl Request for Consult {
    const KIND: u64 = 11;

    fn encode(&self) -> Bytes {
        let Self { id, service, client, purpose, ticket, login, terms, settings } = self;
        let millis = |time: Duration| time.as_millis().clamp(1, 1 << 50) as u64;
        encoded(|out| {
            out.array(&id.0.to_be_bytes())
                .text(service)
                .text(client)
                .number(*purpose as u64)
                .array(ticket)
                .bytes(&login.encode());
            out.number(terms.pool_size as u64)
                .number(millis(terms.queue_timeout))
                .number(terms.ttl.map_or(0, millis));
            settings.iter().fold(out.number(settings.len() as u64), |out, (name, value)| {
                out.bytes(name).bytes(value)
            });
        })
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        let fields = &mut Reader(request);
        let time = |fields: &mut Reader| {
            fields.number().map(|millis| Duration::from_millis(millis.min(1 << 50)))
        };
        Ok(Self {
            id: id(fields)?,
            service: name(fields)?,
            client: fields.text()?,
            purpose: match fields.number()? {
                0 => Purpose::Session,
                1 => Purpose::Warm,
                2 => Purpose::Check,
                _ => return Err(Malformed("its purpose is not known")),
            },
            ticket: fields.array()?,
            login: Login::decode(&mut Reader(fields.bytes()?))?,
            terms: Terms {
                pool_size: fields.number()?.clamp(1, MAX_POOL_SIZE as u64) as usize,
                queue_timeout: time(fields)?,
                ttl: Some(time(fields)?).filter(|ttl| !ttl.is_zero()),
            },
            settings: fields
                .list(MAX_SMALL, |fields| Ok((fields.bytes()?.into(), fields.bytes()?.into())))?,
        })
    }
}

impl Request for Cancel {
    const KIND: u64 = 12;

    fn encode(&self) -> Bytes {
        self.0.to_vec().into()
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        Reader(request).array().map(Self)
    }
}

impl Login {
    pub fn encode(&self) -> Bytes {
        encoded(|out| {
            out.text(&self.target)
                .text(&self.database)
                .text(&self.user)
                .bytes(self.password.as_bytes())
                .number(self.tls.is_some().into());
            if let Some(Trust { name, ca, checks_name }) = &self.tls {
                out.text(name).bytes(ca).number((*checks_name).into());
            }
        })
    }

    fn decode(fields: &mut Reader) -> Result<Self, Malformed> {
        let plain = |fields: &mut Reader| {
            let text =
                String::from_utf8(fields.bytes()?.into()).ok().filter(|text| !text.contains('\0'));
            text.ok_or(Malformed("a text field is not valid"))
        };
        Ok(Self {
            // No node may name a Unix socket of another.
            target: Target::Net { authority: fields.text()?, exit: None },
            database: plain(fields)?,
            user: plain(fields)?,
            password: plain(fields)?,
            tls: fields
                .list(1, |fields| {
                    Ok(Trust {
                        name: fields.text()?,
                        ca: fields.bytes()?,
                        checks_name: fields.0.is_empty() || fields.number()? != 0,
                    })
                })?
                .pop(),
        })
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in {:?} at {}", self.user, self.database, self.target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_survives_a_round_trip_and_never_shows_its_password() {
        let tls =
            Some(Trust { name: "::1".parse().unwrap(), ca: "PEM".into(), checks_name: false });
        let request = Consult {
            id: FlowId(1),
            service: "app".into(),
            client: "[::1]:1".parse().unwrap(),
            purpose: Purpose::Check,
            ticket: [3; 16],
            login: Login {
                target: "db:5432".parse().unwrap(),
                database: "a".into(),
                user: "b".into(),
                password: "s3cret".into(),
                tls,
            },
            terms: Terms { pool_size: 20, queue_timeout: Duration::from_secs(30), ttl: None },
            settings: vec![("a".into(), "b".into())],
        };
        assert!(!format!("{request:?}").contains("s3cret"));
        assert_eq!(Consult::decode([&request.encode()[..], b"later"].concat().into()), Ok(request));
    }
}
