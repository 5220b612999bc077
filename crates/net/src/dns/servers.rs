//! Name servers, in their order. A later one often knows less, as a public one behind an internal
//! one does, so it is asked only when the one before has failed or is silent.

use std::collections::HashMap;
use std::future::pending;
use std::time::Duration;

use futures_util::future::BoxFuture;
use hickory_resolver::Resolver;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts};
use hickory_resolver::lookup::Lookup;
use hickory_resolver::net::NetError;
use hickory_resolver::proto::rr::{Name, RecordType};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::zone::{NameServer, ZonedProvider};

/// How long a server is waited for alone.
const FALLBACK_DELAY: Duration = Duration::from_secs(1);
/// For this long after one was silent on a name, the next is asked about it at once. Its denials
/// still have to wait. Other names are not affected, since any client may choose a slow one.
const TIMEOUT_TTL: Duration = Duration::from_secs(30);
const MAX_TIMEOUTS: usize = 4096;
/// As in the C library.
const MAX_SERVERS: usize = 3;

type LookupResult = Result<Lookup, NetError>;

pub(super) struct DnsServers(Vec<DnsServer>);

struct DnsServer {
    resolver: Resolver<ZonedProvider>,
    timeouts: Mutex<HashMap<Name, Instant>>,
}

impl DnsServers {
    pub fn new(all: Vec<NameServer>, mut options: ResolverOpts) -> Result<Self, NetError> {
        options.use_hosts_file = ResolveHosts::Never;
        let server = |NameServer { ip, zone }| {
            let config = ResolverConfig::from_name_servers(vec![NameServerConfig::udp_and_tcp(ip)]);
            let builder = Resolver::builder_with_config(config, ZonedProvider::new(zone));
            let resolver = builder.with_options(options.clone()).build()?;
            Ok(DnsServer { resolver, timeouts: Mutex::default() })
        };
        all.into_iter().take(MAX_SERVERS).map(server).collect::<Result<_, _>>().map(Self)
    }

    pub async fn query(&self, name: &Name, kind: RecordType) -> LookupResult {
        query(&self.0, name, kind).await
    }
}

fn query<'a>(
    servers: &'a [DnsServer],
    name: &'a Name,
    kind: RecordType,
) -> BoxFuture<'a, LookupResult> {
    Box::pin(async move {
        let (first, rest) = servers.split_first().ok_or(NetError::NoConnections)?;
        let own = first.resolver.lookup(name.clone(), kind);
        if rest.is_empty() {
            return own.await;
        }
        let deadline = Instant::now() + FALLBACK_DELAY;
        let others = async {
            if first.timeouts.lock().get(name).is_none_or(|at| at.elapsed() > TIMEOUT_TTL) {
                sleep_until(deadline).await;
            }
            let outcome = query(rest, name, kind).await;
            if !is_answer(&outcome) {
                pending::<()>().await;
            } else if outcome.is_err() {
                sleep_until(deadline).await;
            }
            if Instant::now() >= deadline {
                let mut doubts = first.timeouts.lock();
                if doubts.len() >= MAX_TIMEOUTS {
                    doubts.clear();
                }
                doubts.insert(name.clone(), Instant::now());
            }
            outcome
        };
        tokio::select! {
            biased;
            outcome = own => match is_answer(&outcome) {
                true => {
                    first.timeouts.lock().remove(name);
                    outcome
                }
                false => query(rest, name, kind).await,
            },
            outcome = others => outcome,
        }
    })
}

/// That a name has no address is an answer too.
fn is_answer(outcome: &LookupResult) -> bool {
    outcome.as_ref().err().is_none_or(NetError::is_no_records_found)
}
