//! Queries name servers in their configured order. A later server often knows less, such as a
//! public one listed after an internal one, so it is asked only when the one before fails or is
//! silent.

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

/// How long a server has to answer before the next is asked too.
const FALLBACK_DELAY: Duration = Duration::from_secs(1);
/// For this long after a server was silent on a name, the next is asked about that name at once.
/// Its negative answers still wait for the delay. Other names are not affected, because any client
/// can ask for a name that is slow to resolve.
const TIMEOUT_TTL: Duration = Duration::from_secs(30);
const MAX_TIMEOUTS: usize = 4096;
/// The C library uses no more servers than this.
const MAX_SERVERS: usize = 3;

type LookupResult = Result<Lookup, NetError>;

pub(super) struct DnsServers(Vec<DnsServer>);

struct DnsServer {
    resolver: Resolver<ZonedProvider>,
    /// When the server last failed to answer in time, for each name.
    timeouts: Mutex<HashMap<Name, Instant>>,
}

impl DnsServers {
    pub fn new(servers: Vec<NameServer>, mut options: ResolverOpts) -> Result<Self, NetError> {
        options.use_hosts_file = ResolveHosts::Never;
        let server = |NameServer { ip, zone }| {
            let config = ResolverConfig::from_name_servers(vec![NameServerConfig::udp_and_tcp(ip)]);
            let builder = Resolver::builder_with_config(config, ZonedProvider::new(zone));
            let resolver = builder.with_options(options.clone()).build()?;
            Ok(DnsServer { resolver, timeouts: Mutex::default() })
        };
        servers.into_iter().take(MAX_SERVERS).map(server).collect::<Result<_, _>>().map(Self)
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
        let primary = first.resolver.lookup(name.clone(), kind);
        if rest.is_empty() {
            return primary.await;
        }
        let deadline = Instant::now() + FALLBACK_DELAY;
        let fallback = async {
            if first.timeouts.lock().get(name).is_none_or(|at| at.elapsed() > TIMEOUT_TTL) {
                sleep_until(deadline).await;
            }
            let result = query(rest, name, kind).await;
            if !is_answer(&result) {
                pending::<()>().await;
            } else if result.is_err() {
                sleep_until(deadline).await;
            }
            if Instant::now() >= deadline {
                let mut timeouts = first.timeouts.lock();
                if timeouts.len() >= MAX_TIMEOUTS {
                    timeouts.clear();
                }
                timeouts.insert(name.clone(), Instant::now());
            }
            result
        };
        tokio::select! {
            biased;
            result = primary => match is_answer(&result) {
                true => {
                    first.timeouts.lock().remove(name);
                    result
                }
                false => query(rest, name, kind).await,
            },
            result = fallback => result,
        }
    })
}

/// A response that the name has no address is an answer too.
fn is_answer(result: &LookupResult) -> bool {
    result.as_ref().err().is_none_or(NetError::is_no_records_found)
}
