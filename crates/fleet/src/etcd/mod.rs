//! A client of etcd that moves on to the next member when one fails. A call may thus take effect
//! twice, or once and then seem to have lost its comparison, and callers allow for both.

pub mod messages;

use std::time::{Duration, Instant};

use crate::EtcdConfig;
use anyhow::{Context, Result, anyhow, bail};
use farspan_http::client::NodeClient;
use farspan_http::client::grpc::{GrpcCall, GrpcConnection, GrpcStatus};
use farspan_model::printable;
use farspan_net::tls::CertChain;
use futures_util::future::try_join_all;
use http::HeaderValue;
use messages::*;
use prost::Message;
use tokio::time::{sleep, timeout};

/// The limit for one attempt at one member.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long members that answer but cannot serve are retried. It covers several elections.
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// gRPC's codes after which a retry may succeed: cancelled, unknown, deadline exceeded,
/// unavailable, and unauthenticated, as for a token that has expired.
const RETRYABLE: [u8; 5] = [1, 2, 4, 14, 16];
pub const PERMISSION_DENIED: u8 = 7;
const FAILED_PRECONDITION: u8 = 9;

pub struct EtcdClient {
    pub settings: EtcdConfig,
    member: usize,
    connection: Option<GrpcConnection>,
}

/// What the files and the secret in `[fleet]` hold.
struct Credentials {
    https: Option<NodeClient>,
    login: Option<AuthenticateRequest>,
}

/// A watch ends with the connection that it was made on.
pub struct EtcdWatcher(GrpcCall);

impl EtcdClient {
    /// Fails if a file or a secret is unusable. They are read again for each connection.
    pub fn new(settings: &EtcdConfig) -> Result<Self> {
        Credentials::load(settings)?;
        Ok(Self {
            settings: settings.clone(),
            member: fastrand::usize(..settings.members.len()),
            connection: None,
        })
    }

    pub async fn range(&mut self, range: KeyRange) -> Result<RangeResponse> {
        self.call("KV/Range", &range).await
    }

    /// Returns whether the comparisons held.
    pub async fn txn(&mut self, compare: Vec<Compare>, success: Vec<RequestOp>) -> Result<bool> {
        Ok(self.call::<TxnResponse>("KV/Txn", &TxnRequest { compare, success }).await?.succeeded)
    }

    /// Does nothing if the lease exists.
    pub async fn grant(&mut self, id: i64, ttl: Duration) -> Result<()> {
        match self
            .call("Lease/LeaseGrant", &LeaseGrantRequest { ttl: ttl.as_secs() as i64, id })
            .await
        {
            Err(error) if grpc_code(&error) == Some(FAILED_PRECONDITION) => Ok(()),
            outcome => outcome,
        }
    }

    /// Returns whether the lease exists.
    pub async fn keep_alive(&mut self, id: i64) -> Result<bool> {
        Ok(self.call::<LeaseTtlResponse>("Lease/LeaseKeepAlive", &LeaseIdRequest { id }).await?.ttl
            > 0)
    }

    pub async fn ttls(&mut self, ids: &[i64]) -> Result<impl Iterator<Item = Duration> + use<>> {
        let leases: Vec<_> = ids.iter().map(|&id| LeaseIdRequest { id }).collect();
        let replies: Vec<LeaseTtlResponse> =
            self.call_all("Lease/LeaseTimeToLive", &leases).await?;
        Ok(replies.into_iter().map(|reply| Duration::from_secs(reply.ttl.try_into().unwrap_or(0))))
    }

    /// Watches for changes after the store's revision `since`, on the connection of the last call.
    pub async fn watch(&self, KeyRange { key, end }: KeyRange, since: i64) -> Result<EtcdWatcher> {
        let request = WatchRequest {
            create: WatchCreateRequest { key, end, start_revision: since.saturating_add(1) },
        }
        .encode_to_vec();
        let connection = self.connection.as_ref().context("the connection has ended")?;
        Ok(EtcdWatcher(
            timeout(TIMEOUT, connection.call("etcdserverpb.Watch/Watch", &request, false))
                .await??,
        ))
    }

    async fn call<T: Message + Default>(
        &mut self,
        method: &str,
        request: &impl Message,
    ) -> Result<T> {
        Ok(self.call_all(method, std::slice::from_ref(request)).await?.pop().unwrap_or_default())
    }

    async fn call_all<T: Message + Default>(
        &mut self,
        method: &str,
        requests: &[impl Message],
    ) -> Result<Vec<T>> {
        let start = Instant::now();
        let count = self.settings.members.len();
        loop {
            let mut failures = Vec::new();
            let mut has_answered = false;
            for _ in 0..count {
                let outcome = timeout(TIMEOUT, self.try_all(method, requests)).await;
                let error = match outcome
                    .unwrap_or_else(|_| Err(anyhow!("no answer within {TIMEOUT:?}")))
                {
                    Ok(reply) => return Ok(reply),
                    Err(error) => error,
                };
                has_answered |= self.connection.take().is_some();
                let address = &self.settings.members[self.member].authority;
                match error.downcast_ref::<GrpcStatus>() {
                    Some(refusal) if !RETRYABLE.contains(&refusal.code) => {
                        return Err(error.context(format!("etcd at {address} refuses")));
                    }
                    refusal => has_answered |= refusal.is_some(),
                }
                failures.push(format!("{address}: {error:#}"));
                self.member = (self.member + 1) % count;
            }
            if !has_answered || start.elapsed() > RETRY_TIMEOUT {
                bail!("cannot reach etcd: {}", failures.join("; "));
            }
            sleep(RETRY_DELAY).await;
        }
    }

    async fn try_all<T: Message + Default>(
        &mut self,
        method: &str,
        requests: &[impl Message],
    ) -> Result<Vec<T>> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let connection = &*self.connection.insert(connection);
        try_join_all(requests.iter().map(|request| unary(connection, method, request))).await
    }

    async fn connect(&self) -> Result<GrpcConnection> {
        let member = &self.settings.members[self.member];
        let Credentials { https, login } = Credentials::load(&self.settings)?;
        let client = https.filter(|_| member.has_tls).unwrap_or_else(NodeClient::http);
        let mut connection = GrpcConnection::connect(client, &member.authority).await?;
        // A member that is cut off then refuses calls and ends watches, where it would fall silent.
        connection.metadata.insert("hasleader", HeaderValue::from_static("true"));
        if let Some(login) = login {
            let AuthenticateResponse { token } =
                match unary(&connection, "Auth/Authenticate", &login).await {
                    // The cluster has authentication turned off.
                    Err(error) if grpc_code(&error) == Some(FAILED_PRECONDITION) => {
                        return Ok(connection);
                    }
                    reply => reply?,
                };
            let mut token = HeaderValue::try_from(token)?;
            token.set_sensitive(true);
            connection.metadata.insert("token", token);
        }
        Ok(connection)
    }
}

/// Returns the gRPC status code, if etcd has refused the call.
pub fn grpc_code(error: &anyhow::Error) -> Option<u8> {
    error.downcast_ref::<GrpcStatus>().map(|refusal| refusal.code)
}

impl EtcdWatcher {
    /// Returns when a key has changed, or when compaction has hidden whether one has. The watch
    /// cannot be used after that.
    pub async fn changed(&mut self) -> Result<()> {
        loop {
            match WatchResponse::decode(self.0.next().await?)? {
                reply if !reply.events.is_empty() || reply.compact_revision != 0 => return Ok(()),
                reply if reply.canceled => {
                    bail!("etcd has ended the watch: {}", printable(&reply.cancel_reason))
                }
                _ => {}
            }
        }
    }
}

async fn unary<T: Message + Default>(
    connection: &GrpcConnection,
    method: &str,
    request: &impl Message,
) -> Result<T> {
    let mut call =
        connection.call(&format!("etcdserverpb.{method}"), &request.encode_to_vec(), true).await?;
    Ok(T::decode(call.next().await?)?)
}

impl Credentials {
    fn load(config: &EtcdConfig) -> Result<Self> {
        let identity = config
            .client_cert
            .as_ref()
            .map(|[cert, key]| CertChain::load(cert, key))
            .transpose()?;
        let needs_tls = config.members.iter().any(|member| member.has_tls);
        let https =
            needs_tls.then(|| NodeClient::https(config.ca.as_ref(), identity)).transpose()?;
        let login = config.credentials.as_ref().map(|(name, secret)| {
            let password = secret.reveal("`secret` in [fleet]", str::parse);
            password.map(|password| AuthenticateRequest { name: name.clone(), password })
        });
        Ok(Self { https, login: login.transpose()? })
    }
}
