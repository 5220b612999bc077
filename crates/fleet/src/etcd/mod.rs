//! A client of etcd that moves on to the next member when one fails. A call may thus take effect
//! twice, or once and then seem to have lost its comparison, and callers allow for both.

pub mod messages;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use farspan_config::Etcd;
use farspan_model::printable;
use farspan_transport::grpc::{Call, Connection, Refusal, Tls};
use farspan_transport::tls::Certified;
use futures_util::future::try_join_all;
use http::HeaderValue;
use messages::*;
use prost::Message;
use tokio::time::{sleep, timeout};

/// For one try at one member.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long members that answer but cannot serve are tried: several elections.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(250);
/// gRPC's codes for which another try may succeed: cancelled, unknown, deadline exceeded,
/// unavailable, and unauthenticated, as for a token that has expired.
const PASSING: [u8; 5] = [1, 2, 4, 14, 16];
pub const PERMISSION_DENIED: u8 = 7;
const FAILED_PRECONDITION: u8 = 9;

pub struct Client {
    pub settings: Etcd,
    member: usize,
    connection: Option<Connection>,
}

/// It ends with the connection that it was made on.
pub struct Watcher(Call);

impl Client {
    /// Fails if a file or a secret is unusable. They are read again for each connection.
    pub fn new(settings: &Etcd) -> Result<Self> {
        credentials(settings)?;
        Ok(Self {
            settings: settings.clone(),
            member: fastrand::usize(..settings.members.len()),
            connection: None,
        })
    }

    pub async fn range(&mut self, range: Range) -> Result<RangeReply> {
        self.call("KV/Range", &range).await
    }

    /// Returns whether the comparisons held.
    pub async fn transact(&mut self, only_if: Vec<Compare>, then: Vec<Operation>) -> Result<bool> {
        Ok(self.call::<TransactionReply>("KV/Txn", &Transaction { only_if, then }).await?.succeeded)
    }

    /// Does nothing if the lease exists.
    pub async fn grant(&mut self, id: i64, life: Duration) -> Result<()> {
        match self.call("Lease/LeaseGrant", &Grant { seconds: life.as_secs() as i64, id }).await {
            Err(error) if code(&error) == Some(FAILED_PRECONDITION) => Ok(()),
            outcome => outcome,
        }
    }

    /// Returns whether the lease exists.
    pub async fn renew(&mut self, id: i64) -> Result<bool> {
        Ok(self.call::<LeaseReply>("Lease/LeaseKeepAlive", &Lease { id }).await?.seconds_left > 0)
    }

    pub async fn times_left(
        &mut self,
        ids: &[i64],
    ) -> Result<impl Iterator<Item = Duration> + use<>> {
        let leases: Vec<_> = ids.iter().map(|&id| Lease { id }).collect();
        let replies: Vec<LeaseReply> = self.call_all("Lease/LeaseTimeToLive", &leases).await?;
        Ok(replies
            .into_iter()
            .map(|reply| Duration::from_secs(reply.seconds_left.try_into().unwrap_or(0))))
    }

    /// For changes after the store's revision `since`, on the connection of the last call.
    pub async fn watch(&self, Range { key, end }: Range, since: i64) -> Result<Watcher> {
        let request =
            Watch { create: CreateWatch { key, end, start_revision: since.saturating_add(1) } }
                .encode_to_vec();
        let connection = self.connection.as_ref().context("the connection has ended")?;
        Ok(Watcher(
            timeout(TIMEOUT, connection.start("etcdserverpb.Watch/Watch", &request, false))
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
        let (start, count) = (Instant::now(), self.settings.members.len());
        loop {
            let (mut failures, mut has_answered) = (Vec::new(), false);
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
                match error.downcast_ref::<Refusal>() {
                    Some(refusal) if !PASSING.contains(&refusal.code) => {
                        return Err(error.context(format!("etcd at {address} refuses")));
                    }
                    refusal => has_answered |= refusal.is_some(),
                }
                failures.push(format!("{address}: {error:#}"));
                self.member = (self.member + 1) % count;
            }
            if !has_answered || start.elapsed() > PATIENCE {
                bail!("cannot reach etcd: {}", failures.join("; "));
            }
            sleep(PAUSE).await;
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

    async fn connect(&self) -> Result<Connection> {
        let (member, (tls, login)) =
            (&self.settings.members[self.member], credentials(&self.settings)?);
        let mut connection =
            Connection::open(&member.authority, tls.as_ref().filter(|_| member.has_tls)).await?;
        // A member that is cut off then refuses calls and ends watches, where it would fall silent.
        connection.metadata.insert("hasleader", HeaderValue::from_static("true"));
        if let Some(login) = login {
            let LoginReply { token } = match unary(&connection, "Auth/Authenticate", &login).await {
                // Its authentication is off.
                Err(error) if code(&error) == Some(FAILED_PRECONDITION) => return Ok(connection),
                reply => reply?,
            };
            let mut token = HeaderValue::try_from(token)?;
            token.set_sensitive(true);
            connection.metadata.insert("token", token);
        }
        Ok(connection)
    }
}

/// That of gRPC, if etcd has refused the call.
pub fn code(error: &anyhow::Error) -> Option<u8> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.code)
}

impl Watcher {
    /// Returns when a key has changed, or etcd has compacted away whether one has. It is spent then.
    pub async fn changed(&mut self) -> Result<()> {
        loop {
            match WatchReply::decode(self.0.next().await?)? {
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
    connection: &Connection,
    method: &str,
    request: &impl Message,
) -> Result<T> {
    let mut call =
        connection.start(&format!("etcdserverpb.{method}"), &request.encode_to_vec(), true).await?;
    Ok(T::decode(call.next().await?)?)
}

fn credentials(
    Etcd { members, login, ca, identity, .. }: &Etcd,
) -> Result<(Option<Tls>, Option<Login>)> {
    let identity = identity.as_ref().map(|[cert, key]| Certified::load(cert, key)).transpose()?;
    let tls = members.iter().any(|it| it.has_tls).then(|| Tls::new(ca.as_ref(), identity));
    let login = login.as_ref().map(|(name, secret)| {
        secret
            .reveal("`secret` in [fleet]", str::parse)
            .map(|password| Login { name: name.clone(), password })
    });
    Ok((tls.transpose()?, login.transpose()?))
}
