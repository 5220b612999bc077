//! The parts of etcd's `rpc.proto` and `kv.proto` that a fleet needs, by their field numbers.

use prost::Message;

#[derive(Message)]
pub struct ResponseHeader {
    #[prost(int64, tag = 3)]
    pub revision: i64,
}

#[derive(Message)]
pub struct KeyValue {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(int64, tag = 3)]
    pub mod_revision: i64,
    #[prost(bytes, tag = 5)]
    pub value: Vec<u8>,
    #[prost(int64, tag = 6)]
    pub lease: i64,
}

/// A `RangeRequest` or a `DeleteRangeRequest`. With no `end` it is one key.
#[derive(Clone, Message)]
pub struct KeyRange {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(string, tag = 2)]
    pub end: String,
}

#[derive(Message)]
pub struct RangeResponse {
    #[prost(message, required, tag = 1)]
    pub header: ResponseHeader,
    /// The pairs are in the order of their keys.
    #[prost(message, repeated, tag = 2)]
    pub kvs: Vec<KeyValue>,
}

#[derive(Message)]
pub struct PutRequest {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(string, tag = 2)]
    pub value: String,
    #[prost(int64, tag = 3)]
    pub lease: i64,
}

/// One operation of a transaction. Exactly one field is set.
#[derive(Message)]
pub struct RequestOp {
    #[prost(message, optional, tag = 2)]
    pub put: Option<PutRequest>,
    #[prost(message, optional, tag = 3)]
    pub delete: Option<KeyRange>,
}

#[derive(Message)]
pub struct Compare {
    #[prost(int32, tag = 2)]
    target: i32,
    #[prost(string, tag = 3)]
    key: String,
    #[prost(int64, optional, tag = 6)]
    mod_revision: Option<i64>,
}

#[derive(Message)]
pub struct TxnRequest {
    #[prost(message, repeated, tag = 1)]
    pub compare: Vec<Compare>,
    #[prost(message, repeated, tag = 2)]
    pub success: Vec<RequestOp>,
}

#[derive(Message)]
pub struct TxnResponse {
    #[prost(bool, tag = 2)]
    pub succeeded: bool,
}

#[derive(Message)]
pub struct WatchRequest {
    #[prost(message, required, tag = 1)]
    pub create: WatchCreateRequest,
}

#[derive(Message)]
pub struct WatchCreateRequest {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(string, tag = 2)]
    pub end: String,
    #[prost(int64, tag = 3)]
    pub start_revision: i64,
}

#[derive(Message)]
pub struct WatchResponse {
    #[prost(bool, tag = 4)]
    pub canceled: bool,
    #[prost(int64, tag = 5)]
    pub compact_revision: i64,
    #[prost(string, tag = 6)]
    pub cancel_reason: String,
    #[prost(message, repeated, tag = 11)]
    pub events: Vec<()>,
}

#[derive(Message)]
pub struct LeaseGrantRequest {
    #[prost(int64, tag = 1)]
    pub ttl: i64,
    #[prost(int64, tag = 2)]
    pub id: i64,
}

/// A `LeaseKeepAliveRequest` or a `LeaseTimeToLiveRequest`.
#[derive(Message)]
pub struct LeaseIdRequest {
    #[prost(int64, tag = 1)]
    pub id: i64,
}

#[derive(Message)]
pub struct LeaseTtlResponse {
    /// The TTL is not positive if there is no such lease.
    #[prost(int64, tag = 3)]
    pub ttl: i64,
}

#[derive(Message)]
#[prost(skip_debug)]
pub struct AuthenticateRequest {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub password: String,
}

#[derive(Message)]
#[prost(skip_debug)]
pub struct AuthenticateResponse {
    #[prost(string, tag = 2)]
    pub token: String,
}

impl KeyRange {
    pub fn key(key: String) -> Self {
        Self { key, end: String::new() }
    }

    /// Every key that starts with `folder` and a slash. In ASCII, `0` follows the slash.
    pub fn prefix(folder: &str) -> Self {
        Self { key: format!("{folder}/"), end: format!("{folder}0") }
    }
}

impl Compare {
    /// Holds if `key` was last written at `mod_revision`, which is 0 for a key that does not exist.
    pub fn unchanged(key: String, mod_revision: i64) -> Self {
        const MOD: i32 = 2;
        Self { target: MOD, key, mod_revision: Some(mod_revision) }
    }
}

impl RequestOp {
    pub fn put(key: String, value: String, lease: i64) -> Self {
        Self { put: Some(PutRequest { key, value, lease }), delete: None }
    }

    pub fn delete(range: KeyRange) -> Self {
        Self { put: None, delete: Some(range) }
    }
}
