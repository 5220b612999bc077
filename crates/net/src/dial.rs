//! Reaching a target from this node. A name's addresses race as in Happy Eyeballs (RFC 8305).
//! The caller's policy sees each address after resolution, and that same address is dialled.

use std::collections::{HashMap, VecDeque};
use std::future::ready;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use farspan_flow::Socket;
use farspan_model::{Authority, CloseCode, CloseReason, Host, Party, embedded_ipv4, is_public};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use crate::Egress;
use crate::dns::{DnsAnswer, Resolver};

/// For the whole of a dial, resolution included.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// RFC 8305 §8.
const RESOLUTION_DELAY: Duration = Duration::from_millis(50);
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// How long the list of this machine's addresses is used before it is read again.
const ADDRESSES_TTL: Duration = Duration::from_secs(1);
/// The IPv6 addresses whose routes are remembered for that long. Further ones are looked up each time.
const MAX_ROUTES: usize = 4096;
/// A site's prefix (RFC 6177). A wider route with no gateway is a tunnel or PPP to the internet.
const MIN_LINK_PREFIX: u8 = 48;

#[derive(Default)]
pub struct Dialer {
    resolver: Resolver,
    local_networks: Mutex<Option<LocalNetworks>>,
}

/// What this machine is attached to, at one moment.
struct LocalNetworks {
    read_at: Instant,
    addresses: Vec<IpNet>,
    is_on_link: HashMap<Ipv6Addr, bool>,
}

/// Passes an address, or says why not.
pub type AddressFilter<'a> = &'a (dyn Fn(IpAddr) -> Result<(), CloseReason> + Sync);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

/// How to dial one target.
#[derive(Clone, Copy)]
pub struct DialOptions<'a> {
    /// The addresses to use for a name. With none, it is looked up.
    pub resolved: &'a [IpAddr],
    /// What goes first, in place of the protocol's own choice.
    pub family: Option<Family>,
    pub policy: AddressFilter<'a>,
    pub egress: &'a Egress,
    pub timeout: Duration,
    /// Datagrams that do not fit the path are to be dropped.
    pub dont_fragment: bool,
}

impl Default for DialOptions<'_> {
    /// Any address, from any.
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
    /// The socket, and the address that it reached.
    pub async fn tcp(
        &self,
        target: &Authority,
        dial_options: DialOptions<'_>,
    ) -> Result<(Socket, SocketAddr), CloseReason> {
        let attempt = async |address| Ok((dial_options.egress.tcp(address).await?, address));
        self.race(target, Family::V6, dial_options, &attempt).await
    }

    /// UDP has no handshake to race, so it prefers the family that more servers listen on.
    pub async fn udp(
        &self,
        target: &Authority,
        dial_options: DialOptions<'_>,
    ) -> Result<(Socket, SocketAddr), CloseReason> {
        let attempt = |address| {
            ready(
                dial_options
                    .egress
                    .udp(address, dial_options.dont_fragment)
                    .map(|socket| (socket, address)),
            )
        };
        self.race(target, Family::V4, dial_options, attempt).await
    }

    /// The addresses of `name` in both families, and when they may have changed.
    pub async fn resolve(&self, name: &str) -> Result<DnsAnswer, CloseReason> {
        match tokio::join!(
            self.resolver.lookup(name, Family::V6),
            self.resolver.lookup(name, Family::V4)
        ) {
            (Ok(one), Ok(other)) => Ok(DnsAnswer {
                addresses: [one.addresses, other.addresses].concat(),
                expires: one.expires.into_iter().chain(other.expires).min(),
                is_partial: false,
            }),
            (Ok(answer), Err(_)) | (Err(_), Ok(answer)) if !answer.addresses.is_empty() => {
                Ok(DnsAnswer { is_partial: true, ..answer })
            }
            (Err(close_reason), _) | (_, Err(close_reason)) => Err(close_reason),
        }
    }

    /// The addresses of `name`, of which there is at least one.
    pub async fn addresses(&self, name: &str) -> Result<Vec<IpAddr>, CloseReason> {
        let addresses = self.resolve(name).await?.addresses;
        if addresses.is_empty() { Err(no_address(name)) } else { Ok(addresses) }
    }

    /// The node's own addresses do not count, since its services may trust what comes from itself.
    /// Nor do its IPv6 neighbours: a LAN has global addresses, and relies on its router's firewall.
    pub fn is_public(&self, ip: IpAddr) -> bool {
        is_public(ip)
            && ![ip].into_iter().chain(embedded_ipv4(ip)).any(|ip| self.is_local(ip))
            && !matches!(ip.to_canonical(), IpAddr::V6(ip) if self.is_on_link(ip))
    }

    /// When it cannot tell, it says so of every address.
    pub fn is_local(&self, ip: IpAddr) -> bool {
        ip.is_loopback()
            || ip.is_unspecified()
            || self.has_network(|own| own.addr() == ip.to_canonical())
    }

    /// Whether this machine takes `ip` along with others: as the broadcast address of one of its
    /// networks, or in IPv6 that of its routers (RFC 4291 §2.6.1). The same when it cannot tell.
    pub fn is_broadcast(&self, ip: IpAddr) -> bool {
        self.has_network(|own| {
            own.prefix_len() + 1 < own.max_prefix_len()
                && ip != own.addr()
                && (ip == own.network() || ip.is_ipv4() && ip == own.broadcast())
        })
    }

    /// An address by DHCPv6 has no prefix, so the routes count too. The same when it cannot tell.
    fn is_on_link(&self, ip: Ipv6Addr) -> bool {
        self.with_local_networks(|own| {
            if let Some(&known) = own.is_on_link.get(&ip) {
                return known;
            }
            // NAT64 stands for the IPv4 internet, whatever leads to its translator.
            let is_translated = ip.segments()[..2] == [0x64, 0xff9b];
            let has_route = || match farspan_sys::route::on_link_prefix_length(ip) {
                Ok(length) => length.is_some_and(|length| length >= MIN_LINK_PREFIX),
                Err(_) => true,
            };
            let is_in_prefix =
                |it: &IpNet| it.prefix_len() >= MIN_LINK_PREFIX && it.contains(&IpAddr::V6(ip));
            let is_on_link =
                !is_translated && (own.addresses.iter().any(is_in_prefix) || has_route());
            if own.is_on_link.len() < MAX_ROUTES {
                own.is_on_link.insert(ip, is_on_link);
            }
            is_on_link
        })
    }

    fn has_network(&self, suits: impl Fn(&IpNet) -> bool) -> bool {
        self.with_local_networks(|own| own.addresses.iter().any(suits))
    }

    /// The answer is yes if they cannot be read.
    fn with_local_networks(&self, question: impl FnOnce(&mut LocalNetworks) -> bool) -> bool {
        let mut cached = self.local_networks.lock();
        if cached.as_ref().is_none_or(|own| own.read_at.elapsed() > ADDRESSES_TTL) {
            *cached = farspan_sys::host::networks(None).ok().map(|addresses| LocalNetworks {
                read_at: Instant::now(),
                addresses,
                is_on_link: HashMap::new(),
            });
        }
        cached.as_mut().is_none_or(question)
    }

    /// Has the next lookup read `/etc/hosts` and `/etc/resolv.conf` again.
    pub fn clear_cache(&self) {
        self.resolver.clear_cache();
    }

    /// The result of the first `attempt` that succeeds at one of the target's addresses.
    pub async fn race<T, F: Future<Output = Result<T, CloseReason>>>(
        &self,
        target: &Authority,
        preferred: Family,
        dial_options: DialOptions<'_>,
        attempt: impl Fn(SocketAddr) -> F,
    ) -> Result<T, CloseReason> {
        let mut attempted = false;
        let mut attempt = |ip| {
            attempted = true;
            attempt(SocketAddr::new(ip, target.port))
        };
        let outcome = timeout(dial_options.timeout, async {
            match (&target.host, dial_options.resolved) {
                (Host::Ip(ip), _) | (_, [ip]) => {
                    (dial_options.policy)(*ip)?;
                    attempt(*ip).await
                }
                // Boxed, so that a dial by address does not carry the resolver's state.
                (Host::Name(name), _) => {
                    Box::pin(self.race_name(
                        name,
                        dial_options.family.unwrap_or(preferred),
                        dial_options,
                        attempt,
                    ))
                    .await
                }
            }
        });
        outcome.await.unwrap_or_else(|_| {
            let (close_reason, what) = match attempted {
                true => (
                    CloseReason::new(CloseCode::ConnectionTimeout, Party::Target),
                    "no answer from",
                ),
                false => {
                    (CloseReason::new(CloseCode::DnsTimeout, Party::Node), "no DNS answer for")
                }
            };
            Err(close_reason
                .with_detail(format_args!("{what} {target} within {:?}", dial_options.timeout)))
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
        // Index 0 is the preferred family.
        let mut lookups: FuturesUnordered<_> = [preferred, preferred.other()]
            .into_iter()
            .enumerate()
            .map(|(index, family)| async move { (index, lookup(family).await) })
            .collect();
        let mut waiting = [VecDeque::new(), VecDeque::new()];
        let mut attempts = FuturesUnordered::new();
        let mut turn = 0;
        let mut next_at = Instant::now();
        let mut error = None;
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
                else => return Err(error.unwrap_or_else(|| no_address(name))),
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

fn no_address(name: &str) -> CloseReason {
    CloseReason::new(CloseCode::DnsError, Party::Node)
        .with_detail(format_args!("{name} has no address"))
}
