//! Connects to a target from this node. A name's addresses race as in Happy Eyeballs (RFC 8305).
//! The caller's policy sees each address after resolution, and that same address is dialled, so a
//! second DNS answer cannot get around the policy.

use std::collections::VecDeque;
use std::future::ready;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use farspan_flow::Socket;
use farspan_model::{Authority, CloseCode, CloseReason, Host, Party};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use crate::Egress;
use crate::dns::{DnsAnswer, Resolver};
use crate::local_networks::LocalNetworks;

/// The time for a whole dial, including resolution.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// These two delays are the values that RFC 8305 §8 recommends.
const RESOLUTION_DELAY: Duration = Duration::from_millis(50);
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Dialer {
    resolver: Resolver,
    pub(crate) local_networks: Mutex<Option<LocalNetworks>>,
}

/// A callback that allows an address, or returns why it is refused.
pub type AddressFilter<'a> = &'a (dyn Fn(IpAddr) -> Result<(), CloseReason> + Sync);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

/// How to dial one target.
#[derive(Clone, Copy)]
pub struct DialOptions<'a> {
    /// The addresses to use for a name. If there are none, the name is resolved.
    pub resolved: &'a [IpAddr],
    /// The family to try first, in place of the protocol's default.
    pub family: Option<Family>,
    pub policy: AddressFilter<'a>,
    pub egress: &'a Egress,
    pub timeout: Duration,
    /// Whether datagrams that exceed the path's MTU are dropped instead of fragmented.
    pub dont_fragment: bool,
}

impl Default for DialOptions<'_> {
    /// Allows every address, and lets the kernel choose the source.
    fn default() -> Self {
        static ANY: Egress = Egress::new(Vec::new(), false);
        Self {
            resolved: &[],
            family: None,
            policy: &|_| Ok(()),
            egress: &ANY,
            timeout: CONNECT_TIMEOUT,
            dont_fragment: false,
        }
    }
}

impl Dialer {
    /// Returns the connected socket, and the address that it has reached.
    pub async fn tcp(
        &self,
        target: &Authority,
        options: DialOptions<'_>,
    ) -> Result<(Socket, SocketAddr), CloseReason> {
        let attempt = async |address| Ok((options.egress.tcp(address).await?, address));
        self.race(target, Family::V6, options, &attempt).await
    }

    /// UDP has no handshake to race, so it prefers the family that more servers listen on.
    pub async fn udp(
        &self,
        target: &Authority,
        options: DialOptions<'_>,
    ) -> Result<(Socket, SocketAddr), CloseReason> {
        let attempt = |address| {
            let socket = options.egress.udp(address, options.dont_fragment);
            ready(socket.map(|socket| (socket, address)))
        };
        self.race(target, Family::V4, options, attempt).await
    }

    /// Resolves `name` in both families.
    pub async fn resolve(&self, name: &str) -> Result<DnsAnswer, CloseReason> {
        let lookup = |family| self.resolver.lookup(name, family);
        match tokio::join!(lookup(Family::V6), lookup(Family::V4)) {
            (Ok(v6), Ok(v4)) => Ok(DnsAnswer {
                addresses: [v6.addresses, v4.addresses].concat(),
                expires: v6.expires.into_iter().chain(v4.expires).min(),
                is_partial: false,
            }),
            (Ok(answer), Err(_)) | (Err(_), Ok(answer)) if !answer.addresses.is_empty() => {
                Ok(DnsAnswer { is_partial: true, ..answer })
            }
            (Err(reason), _) | (_, Err(reason)) => Err(reason),
        }
    }

    /// Resolves `name`, and fails if it has no address.
    pub async fn addresses(&self, name: &str) -> Result<Vec<IpAddr>, CloseReason> {
        let addresses = self.resolve(name).await?.addresses;
        if addresses.is_empty() { Err(no_address(name)) } else { Ok(addresses) }
    }

    /// Makes the next lookup read `/etc/hosts` and `/etc/resolv.conf` again.
    pub fn clear_cache(&self) {
        self.resolver.clear_cache();
    }

    /// Calls `attempt` on the target's addresses, and returns the first result that is a success.
    pub async fn race<T, F: Future<Output = Result<T, CloseReason>>>(
        &self,
        target: &Authority,
        preferred: Family,
        options: DialOptions<'_>,
        attempt: impl Fn(SocketAddr) -> F,
    ) -> Result<T, CloseReason> {
        let mut attempted = false;
        let mut attempt = |ip| {
            attempted = true;
            attempt(SocketAddr::new(ip, target.port))
        };
        let result = timeout(options.timeout, async {
            match (&target.host, options.resolved) {
                (Host::Ip(ip), _) | (_, [ip]) => {
                    (options.policy)(*ip)?;
                    attempt(*ip).await
                }
                // The box keeps the resolver's state out of the future of a dial by address.
                (Host::Name(name), _) => {
                    let preferred = options.family.unwrap_or(preferred);
                    Box::pin(self.race_name(name, preferred, options, attempt)).await
                }
            }
        });
        result.await.unwrap_or_else(|_| {
            let timeout = options.timeout;
            Err(match attempted {
                true => CloseCode::ConnectionTimeout
                    .by(Party::Target)
                    .with_detail(format_args!("no answer from {target} within {timeout:?}")),
                false => CloseCode::DnsTimeout
                    .by(Party::Node)
                    .with_detail(format_args!("no DNS answer for {target} within {timeout:?}")),
            })
        })
    }

    async fn race_name<T, F: Future<Output = Result<T, CloseReason>>>(
        &self,
        name: &str,
        preferred: Family,
        DialOptions { resolved, policy, .. }: DialOptions<'_>,
        mut attempt: impl FnMut(IpAddr) -> F,
    ) -> Result<T, CloseReason> {
        let lookup = async |family| match resolved {
            [] => self.resolver.lookup(name, family).await.map(|answer| answer.addresses),
            _ => Ok(resolved
                .iter()
                .copied()
                .filter(|ip| ip.is_ipv4() == (family == Family::V4))
                .collect()),
        };
        let lookup = &lookup;
        let mut lookups: FuturesUnordered<_> = [preferred, preferred.other()]
            .into_iter()
            .map(|family| async move { (family, lookup(family).await) })
            .collect();
        let mut candidates = Candidates::new(preferred);
        let mut attempts = FuturesUnordered::new();
        let mut next_attempt_at = Instant::now();
        let mut error = None;
        loop {
            if next_attempt_at <= Instant::now()
                && let Some(ip) = candidates.pop()
            {
                attempts.push(attempt(ip));
                next_attempt_at = Instant::now() + ATTEMPT_DELAY;
            }
            let delay = pin!(sleep_until(next_attempt_at));
            tokio::select! {
                biased;
                Some(result) = attempts.next() => match result {
                    Ok(connected) => return Ok(connected),
                    Err(failure) => {
                        error = Some(failure);
                        next_attempt_at = Instant::now();
                    }
                },
                Some((family, answer)) = lookups.next() => {
                    let checked = answer.iter().flatten().map(|&ip| policy(ip).map(|()| ip));
                    for result in checked.chain(answer.clone().err().map(Err)) {
                        match result {
                            Ok(ip) => candidates.queue(family).push_back(ip),
                            Err(refusal) => _ = error.get_or_insert(refusal),
                        }
                    }
                    if attempts.is_empty() {
                        let awaits_preferred = family != preferred && !lookups.is_empty();
                        next_attempt_at = Instant::now() + RESOLUTION_DELAY * awaits_preferred.into();
                    }
                }
                () = delay, if !candidates.is_empty() => {}
                else => return Err(error.unwrap_or_else(|| no_address(name))),
            }
        }
    }
}

/// The addresses that have yet to be tried, which alternate between the families (RFC 8305 §4).
struct Candidates {
    v4: VecDeque<IpAddr>,
    v6: VecDeque<IpAddr>,
    next: Family,
}

impl Candidates {
    fn new(preferred: Family) -> Self {
        Self { v4: VecDeque::new(), v6: VecDeque::new(), next: preferred }
    }

    fn queue(&mut self, family: Family) -> &mut VecDeque<IpAddr> {
        match family {
            Family::V4 => &mut self.v4,
            Family::V6 => &mut self.v6,
        }
    }

    fn is_empty(&self) -> bool {
        self.v4.is_empty() && self.v6.is_empty()
    }

    fn pop(&mut self) -> Option<IpAddr> {
        let family = if self.queue(self.next).is_empty() { self.next.other() } else { self.next };
        let ip = self.queue(family).pop_front()?;
        self.next = family.other();
        Some(ip)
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

fn no_address(name: &str) -> CloseReason {
    CloseCode::DnsError.by(Party::Node).with_detail(format_args!("{name} has no address"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempts_alternate_between_the_families_and_skip_refused_addresses() {
        let resolved =
            ["192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4", "2001:db8::1", "2001:db8::2"]
                .map(|ip| ip.parse().unwrap());
        let refused = CloseCode::ConnectionRefused.by(Party::Target);
        let policy = |ip| match ip == resolved[1] {
            true => Err(CloseCode::TargetDenied.by(Party::Node)),
            false => Ok(()),
        };
        let options =
            DialOptions { resolved: &resolved, policy: &policy, ..DialOptions::default() };
        let tried = Mutex::new(Vec::new());
        // An attempt opens no socket. It yields once, so that both lookups finish before it fails.
        let attempt = async |address: SocketAddr| {
            tried.lock().push(address.ip());
            tokio::task::yield_now().await;
            Err::<(), _>(refused.clone())
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let target = "a.test:1".parse().unwrap();
        let result =
            runtime.block_on(Dialer::default().race(&target, Family::V6, options, &attempt));
        assert_eq!(result, Err(refused.clone()));
        assert_eq!(*tried.lock(), [4, 0, 5, 2, 3].map(|index| resolved[index]));
    }
}
