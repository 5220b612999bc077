//! The requests that an entry node sends to the exit that has the pool.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use farspan_mesh::proto::requests::{MeshRequest, ServiceName, kind};
use farspan_model::codec::{Fixed, Inline, List, Malformed, Message, Optional, Prefixed, Text};
use farspan_model::{FlowId, Host, Target, formats, message};

use super::MAX_SMALL;
use super::startup::Parameter;

pub const MAX_POOL_SIZE: usize = 10_000;
/// The longest CA bundle. With the rest of a [`PoolRequest`], it must fit one message.
pub const MAX_CA: usize = 32 << 10;

/// Names one session, for cancelling its query. Only its two nodes know the whole ticket.
pub type CancelTicket = [u8; 16];

/// The process ID that the client of a session is told. It is above every ID that Linux gives, so
/// that it never names another client's backend.
pub fn process_id(&[a, b, c, d, ..]: &CancelTicket) -> u32 {
    u32::from_be_bytes([a & 0x3f | 0x40, b, c, d])
}

message! {
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct PoolRequest: MeshRequest = kind::POSTGRES_POOL {
        id: FlowId as Fixed,
        service: String as ServiceName,
        client: std::net::SocketAddr as Text,
        kind: PoolRequestKind as Discriminant,
        ticket: CancelTicket as Fixed,
        login: BackendLogin as Prefixed,
        options: PoolOptions as Inline,
        settings: Vec<Parameter> as List<(Prefixed, Prefixed), MAX_SMALL>,
    }

    /// Everything that tells one pool from another.
    #[derive(Clone, PartialEq, Eq)]
    pub struct BackendLogin {
        target: Target as NetworkTarget,
        database: String as NulFree,
        user: String as NulFree,
        password: String as Password,
        tls: Option<BackendTls> as Optional<Inline>,
    }

    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct BackendTls {
        name: Host as Text,
        /// The trusted CAs as PEM, or nothing for those of the system.
        ca: Bytes as Prefixed,
        /// A node that does not know this field checks the name.
        verify_name: bool as TrueIfAbsent,
    }

    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct PoolOptions {
        pool_size: usize as PoolSize,
        queue_timeout: Duration as Milliseconds,
        /// This is absent if the cache is off.
        ttl: Option<Duration> as Milliseconds,
    }

    /// Cancels the query of a session. The flow ends when the database has been told.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct CancelRequest(ticket: CancelTicket as Fixed): MeshRequest = kind::POSTGRES_CANCEL;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PoolRequestKind {
    /// The client's messages follow.
    Session,
    /// A health check, which warms the pool and returns the server parameters.
    Warm,
    /// A test of the login on a new backend, which returns the server parameters.
    Check,
}

struct Discriminant;
/// A host and a port with no exit, since no node may name a Unix socket of another.
struct NetworkTarget;
/// Text without a zero byte, which would end it early in a startup packet.
struct NulFree;
/// [`NulFree`] text that is never cut to the length of a text field.
struct Password;
/// An optional trailing field.
struct TrueIfAbsent;
struct PoolSize;
/// A time in milliseconds, where zero stands for none.
struct Milliseconds;

const MAX_MILLISECONDS: u64 = 1 << 50;

formats! {
    PoolRequestKind as Discriminant {
        write(&kind, out) => out.varint(kind as u64),
        read(input) => match input.varint()? {
            0 => Ok(PoolRequestKind::Session),
            1 => Ok(PoolRequestKind::Warm),
            2 => Ok(PoolRequestKind::Check),
            _ => Err(Malformed("its purpose is not known")),
        },
    }
    BackendLogin as Prefixed {
        write(login, out) => out.bytes(&login.encode()),
        read(input) => BackendLogin::decode(input.bytes()?),
    }
    Target as NetworkTarget {
        write(target, out) => out.text(target),
        read(input) => Ok(Target::Net { authority: input.text()?, exit: None }),
    }
    String as NulFree {
        write(text, out) => out.text(text),
        read(input) => input.field::<Password, _>(),
    }
    String as Password {
        write(text, out) => out.bytes(text.as_bytes()),
        read(input) => {
            let text = String::from_utf8(input.bytes()?.into()).ok();
            text.filter(|text| !text.contains('\0')).ok_or(Malformed("a text field is not valid"))
        },
    }
    bool as TrueIfAbsent {
        write(&value, out) => out.varint(value.into()),
        read(input) => Ok(input.0.is_empty() || input.varint()? != 0),
    }
    usize as PoolSize {
        write(&size, out) => out.varint(size as u64),
        read(input) => Ok(input.varint()?.clamp(1, MAX_POOL_SIZE as u64) as usize),
    }
    Duration as Milliseconds {
        write(time, out) => out.varint(time.as_millis().clamp(1, MAX_MILLISECONDS.into()) as u64),
        read(input) => Ok(Duration::from_millis(input.varint()?.min(MAX_MILLISECONDS))),
    }
    Option<Duration> as Milliseconds {
        write(time, out) => match time {
            Some(time) => Self::write(time, out),
            None => _ = out.varint(0),
        },
        read(input) => Ok(Some(input.field::<Self, Duration>()?).filter(|time| !time.is_zero())),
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
