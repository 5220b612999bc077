//! Reaching a target from this node. A name's addresses race as in Happy Eyeballs (RFC 8305).
//! The caller's policy sees each address after resolution, and that same address is dialled.

use std::collections::VecDeque;
use std::future::{poll_fn, ready};
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use farspan_flow::{Socket, ending_for};
use farspan_model::{Authority, Ending, Host, Party, Reason};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until, timeout};

use crate::dns::Resolver;

/// For the whole of a dial, resolution included.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// RFC 8305 §8.
const RESOLUTION_DELAY: Duration = Duration::from_millis(50);
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Dialer {
    resolver: Resolver,
}

/// Passes an address, or says why not.
pub type Policy<'a> = &'a (dyn Fn(IpAddr) -> Result<(), Ending> + Sync);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Dialer {
    pub async fn tcp(&self, target: &Authority, policy: Policy<'_>) -> Result<Socket, Ending> {
        self.race(target, Family::V6, policy, connect_tcp).await
    }

    /// UDP has no handshake to race, so it prefers the family that more servers listen on.
    pub async fn udp(&self, target: &Authority, policy: Policy<'_>) -> Result<Socket, Ending> {
        self.race(target, Family::V4, policy, |address| {
            let socket = farspan_sys::udp::connect(address).and_then(Socket::reader);
            ready(socket.map_err(|error| failure(address, &error)))
        })
        .await
    }

    /// The result of the first `attempt` that succeeds at one of the target's addresses.
    pub async fn race<T, F: Future<Output = Result<T, Ending>>>(
        &self,
        target: &Authority,
        preferred: Family,
        policy: Policy<'_>,
        attempt: impl Fn(SocketAddr) -> F,
    ) -> Result<T, Ending> {
        let mut attempted = false;
        let mut attempt = |ip| {
            attempted = true;
            attempt(SocketAddr::new(ip, target.port))
        };
        let outcome = timeout(CONNECT_TIMEOUT, async {
            match &target.host {
                Host::Ip(ip) => {
                    policy(*ip)?;
                    attempt(*ip).await
                }
                // Boxed, so that a dial by address does not carry the resolver's state.
                Host::Name(name) => {
                    Box::pin(self.race_name(name, preferred, policy, attempt)).await
                }
            }
        });
        outcome.await.unwrap_or_else(|_| {
            let (ending, what) = match attempted {
                true => (Ending::new(Reason::ConnectionTimeout, Party::Target), "no answer from"),
                false => (Ending::new(Reason::DnsTimeout, Party::Node), "no DNS answer for"),
            };
            Err(ending.because(format_args!("{what} {target} within {CONNECT_TIMEOUT:?}")))
        })
    }

    async fn race_name<T, F: Future<Output = Result<T, Ending>>>(
        &self,
        name: &str,
        preferred: Family,
        policy: Policy<'_>,
        mut attempt: impl FnMut(IpAddr) -> F,
    ) -> Result<T, Ending> {
        // Index 0 is the preferred family.
        let mut lookups: FuturesUnordered<_> = [preferred, preferred.other()]
            .into_iter()
            .enumerate()
            .map(|(index, family)| async move { (index, self.resolver.lookup(name, family).await) })
            .collect();
        let mut waiting = [VecDeque::new(), VecDeque::new()];
        let mut attempts = FuturesUnordered::new();
        let (mut turn, mut next_at, mut error) = (0, Instant::now(), None);
        loop {
            if next_at <= Instant::now()
                && let Some(index) =
                    [turn, 1 - turn].into_iter().find(|&index| !waiting[index].is_empty())
            {
                attempts.extend(waiting[index].pop_front().map(&mut attempt));
                (turn, next_at) = (1 - index, Instant::now() + ATTEMPT_DELAY);
            }
            let pause = pin!(sleep_until(next_at));
            tokio::select! {
                biased;
                Some(outcome) = attempts.next() => match outcome {
                    Ok(connected) => return Ok(connected),
                    Err(failure) => (error, next_at) = (Some(failure), Instant::now()),
                },
                Some((index, answer)) = lookups.next() => {
                    let judged = answer.iter().flatten().map(|&ip| policy(ip).map(|()| ip));
                    for outcome in judged.chain(answer.clone().err().map(Err)) {
                        match outcome {
                            Ok(ip) => waiting[index].push_back(ip),
                            Err(refusal) => _ = error.get_or_insert(refusal),
                        }
                    }
                    if attempts.is_empty() {
                        let awaits_preferred = index == 1 && !lookups.is_empty();
                        next_at = Instant::now() + RESOLUTION_DELAY * awaits_preferred.into();
                    }
                }
                () = pause, if waiting.iter().any(|addresses| !addresses.is_empty()) => {}
                else => return Err(error.unwrap_or_else(|| {
                    Ending::new(Reason::DnsError, Party::Node).because(format_args!("{name} has no address"))
                })),
            }
        }
    }
}

impl Family {
    pub(crate) fn other(self) -> Self {
        match self {
            Self::V4 => Self::V6,
            Self::V6 => Self::V4,
        }
    }
}

async fn connect_tcp(address: SocketAddr) -> Result<Socket, Ending> {
    let connect = async {
        let socket = Socket::stream(farspan_sys::tcp::connect(address)?)?;
        // A failed attempt shows as a hang-up, so success needs no system call to confirm it.
        let hung_up =
            poll_fn(|cx| socket.poll_writable(cx).map_ok(|it| it.ready().is_write_closed()))
                .await?;
        match hung_up.then(|| socket.raw().take_error()).transpose()?.flatten() {
            Some(error) => Err(error),
            None => Ok(socket),
        }
    };
    connect.await.map_err(|error| failure(address, &error))
}

fn failure(address: SocketAddr, error: &std::io::Error) -> Ending {
    ending_for(error, Party::Target).because(format_args!("cannot connect to {address}: {error}"))
}
