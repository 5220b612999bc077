//! The flow from an entry node to the pool on an exit node.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use farspan_mesh::proto::requests::{MeshRequest, decode_flow_id, decode_service_name};
use farspan_model::codec::{Malformed, WireReader, encoded};
use farspan_model::{FlowId, Host, Target};

use super::MAX_SMALL;
use super::startup::Parameter;

pub const MAX_POOL_SIZE: usize = 10_000;
/// With the rest of a [`PoolRequest`], it must fit one message.
pub const MAX_CA: usize = 32 << 10;

/// Names one session, for cancelling its query. Only its two nodes know all of it.
pub type CancelTicket = [u8; 16];

/// The process ID that the client of a session is told. It is above every ID that Linux gives, so
/// that it never names another client's backend.
pub fn process_id(&[a, b, c, d, ..]: &CancelTicket) -> u32 {
    u32::from_be_bytes([a & 0x3f | 0x40, b, c, d])
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PoolRequest {
    pub id: FlowId,
    pub service: String,
    pub client: std::net::SocketAddr,
    pub kind: PoolRequestKind,
    pub ticket: CancelTicket,
    pub login: BackendLogin,
    pub options: PoolOptions,
    pub settings: Vec<Parameter>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PoolRequestKind {
    /// The client's messages follow.
    Session,
    /// Only the greeting is wanted, and that the pool be ready.
    Warm,
    /// Only the greeting is wanted, from a new login.
    Check,
}

/// All that tells one pool from another.
#[derive(Clone, PartialEq, Eq)]
pub struct BackendLogin {
    /// It names no exit.
    pub target: Target,
    pub database: String,
    pub user: String,
    pub password: String,
    pub tls: Option<BackendTls>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BackendTls {
    pub name: Host,
    /// As PEM. The system's when empty.
    pub ca: Bytes,
    /// A node that does not know this field checks the name.
    pub verify_name: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PoolOptions {
    pub pool_size: usize,
    pub queue_timeout: Duration,
    /// Absent if the cache is off.
    pub ttl: Option<Duration>,
}

/// Cancels the query of a session. The flow ends when the database has been told.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CancelRequest(pub CancelTicket);

impl MeshRequest for PoolRequest {
    const KIND: u64 = farspan_mesh::proto::requests::POSTGRES_POOL;

    fn encode(&self) -> Bytes {
        let Self { id, service, client, kind, ticket, login, options, settings } = self;
        let millis = |time: Duration| time.as_millis().clamp(1, 1 << 50) as u64;
        encoded(|out| {
            out.array(&id.0.to_be_bytes())
                .text(service)
                .text(client)
                .varint(*kind as u64)
                .array(ticket)
                .bytes(&login.encode());
            out.varint(options.pool_size as u64)
                .varint(millis(options.queue_timeout))
                .varint(options.ttl.map_or(0, millis));
            settings.iter().fold(out.varint(settings.len() as u64), |out, (name, value)| {
                out.bytes(name).bytes(value)
            });
        })
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        let fields = &mut WireReader(request);
        let time = |fields: &mut WireReader| {
            fields.varint().map(|millis| Duration::from_millis(millis.min(1 << 50)))
        };
        Ok(Self {
            id: decode_flow_id(fields)?,
            service: decode_service_name(fields)?,
            client: fields.text()?,
            kind: match fields.varint()? {
                0 => PoolRequestKind::Session,
                1 => PoolRequestKind::Warm,
                2 => PoolRequestKind::Check,
                _ => return Err(Malformed("its purpose is not known")),
            },
            ticket: fields.array()?,
            login: BackendLogin::decode(&mut WireReader(fields.bytes()?))?,
            options: PoolOptions {
                pool_size: fields.varint()?.clamp(1, MAX_POOL_SIZE as u64) as usize,
                queue_timeout: time(fields)?,
                ttl: Some(time(fields)?).filter(|ttl| !ttl.is_zero()),
            },
            settings: fields
                .list(MAX_SMALL, |fields| Ok((fields.bytes()?.into(), fields.bytes()?.into())))?,
        })
    }
}

impl MeshRequest for CancelRequest {
    const KIND: u64 = 12;

    fn encode(&self) -> Bytes {
        self.0.to_vec().into()
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        WireReader(request).array().map(Self)
    }
}

impl BackendLogin {
    pub fn encode(&self) -> Bytes {
        encoded(|out| {
            out.text(&self.target)
                .text(&self.database)
                .text(&self.user)
                .bytes(self.password.as_bytes())
                .varint(self.tls.is_some().into());
            if let Some(BackendTls { name, ca, verify_name }) = &self.tls {
                out.text(name).bytes(ca).varint((*verify_name).into());
            }
        })
    }

    fn decode(fields: &mut WireReader) -> Result<Self, Malformed> {
        let plain = |fields: &mut WireReader| {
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
                    Ok(BackendTls {
                        name: fields.text()?,
                        ca: fields.bytes()?,
                        verify_name: fields.0.is_empty() || fields.varint()? != 0,
                    })
                })?
                .pop(),
        })
    }
}

impl fmt::Debug for BackendLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in {:?} at {}", self.user, self.database, self.target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_keeps_its_bytes_and_never_shows_its_password() {
        let tls =
            Some(BackendTls { name: "::1".parse().unwrap(), ca: "PEM".into(), verify_name: false });
        let request = PoolRequest {
            id: FlowId(1),
            service: "app".into(),
            client: "[::1]:1".parse().unwrap(),
            kind: PoolRequestKind::Check,
            ticket: [3; 16],
            login: BackendLogin {
                target: "db:5432".parse().unwrap(),
                database: "a".into(),
                user: "b".into(),
                password: "s3cret".into(),
                tls,
            },
            options: PoolOptions {
                pool_size: 20,
                queue_timeout: Duration::from_secs(30),
                ttl: None,
            },
            settings: vec![("a".into(), "b".into())],
        };
        assert!(!format!("{request:?}").contains("s3cret"));
        let login = b"\x1d\x07db:5432\x01a\x01b\x06s3cret\x01\x03::1\x03PEM\0";
        let head = b"\0\0\0\0\0\0\0\x01\x03app\x07[::1]:1\x02";
        let tail = b"\x14\x80\0\x75\x30\0\x01\x01a\x01b";
        assert_eq!(request.encode(), [&head[..], &[3; 16], login, tail].concat());
        assert_eq!(CancelRequest([3; 16]).encode(), [3; 16][..]);
        assert_eq!([PoolRequest::KIND, CancelRequest::KIND], [11, 12]);
        assert_eq!(
            PoolRequest::decode([&request.encode()[..], b"later"].concat().into()),
            Ok(request)
        );
    }
}
