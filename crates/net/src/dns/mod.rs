//! Name resolution that never blocks a thread. It follows `/etc/hosts` and `/etc/resolv.conf`, and
//! keeps each answer for its TTL.
//!
//! `hickory` only queries and caches. This module decides which name and which server come first,
//! as the C library does, so that farspan reaches the same host as `getent`.

mod servers;
mod zone;

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_model::{CloseCode, CloseReason, Party};
use hickory_resolver::Hosts;
use hickory_resolver::config::ResolverOpts;
use hickory_resolver::lookup::Lookup;
use hickory_resolver::net::NetError;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::system_conf::parse_resolv_conf;
use parking_lot::Mutex;
use servers::DnsServers;
use zone::NameServer;

use crate::Family;

/// The most addresses of one family that a dial considers.
const MAX_ADDRESSES: usize = 256;
/// How long the two files are cached before a lookup reads them again.
const CONFIG_TTL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Resolver {
    cached: Mutex<Option<CachedResolver>>,
    /// This lets one lookup read the files while the others wait.
    reload_lock: tokio::sync::Mutex<()>,
}

#[derive(Debug, Default)]
pub struct DnsAnswer {
    pub addresses: Vec<IpAddr>,
    /// When the answer may change. An answer with no address has no such time.
    pub expires: Option<Instant>,
    /// Whether the lookup of one family has failed.
    pub is_partial: bool,
}

struct CachedResolver {
    system: Arc<SystemResolver>,
    read_at: Instant,
}

/// The contents of `/etc/hosts` and `/etc/resolv.conf`.
#[derive(PartialEq)]
struct ResolverFiles {
    hosts: Vec<u8>,
    resolv_conf: Vec<u8>,
}

/// A resolver for one version of those files.
struct SystemResolver {
    files: ResolverFiles,
    hosts: Hosts,
    search: Vec<Name>,
    ndots: usize,
    servers: DnsServers,
}

impl Resolver {
    /// Resolves `name` in one family. Having no address is not an error.
    pub async fn lookup(&self, name: &str, family: Family) -> Result<DnsAnswer, CloseReason> {
        let found = async { self.system().await?.lookup(Name::from_ascii(name)?, family).await };
        let found = found.await.map_err(|error| {
            let code = match error {
                NetError::Timeout => CloseCode::DnsTimeout,
                _ => CloseCode::DnsError,
            };
            code.by(Party::Node).with_detail(format_args!("cannot resolve {name}: {error}"))
        })?;
        let records = found.iter().flat_map(Lookup::answers);
        Ok(DnsAnswer {
            addresses: records
                .filter_map(|record| record.data.ip_addr())
                .take(MAX_ADDRESSES)
                .collect(),
            expires: found.map(|found| found.valid_until()),
            is_partial: false,
        })
    }

    pub fn clear_cache(&self) {
        *self.cached.lock() = None;
    }

    async fn system(&self) -> Result<Arc<SystemResolver>, NetError> {
        let fresh = || {
            let cached = self.cached.lock();
            let fresh = cached.as_ref().filter(|cached| cached.read_at.elapsed() < CONFIG_TTL);
            fresh.map(|cached| cached.system.clone())
        };
        if let Some(system) = fresh() {
            return Ok(system);
        }
        let _reloading = self.reload_lock.lock().await;
        if let Some(system) = fresh() {
            return Ok(system);
        }
        let files = tokio::task::spawn_blocking(read_files).await.map_err(io::Error::other)?;
        let mut cached = self.cached.lock();
        let system = match (files, cached.as_ref().map(|cached| &cached.system)) {
            // Keeping the resolver keeps its cache of answers.
            (Ok(files), Some(system)) if files == system.files => system.clone(),
            (Err(_), Some(system)) => system.clone(),
            (files, _) => SystemResolver::new(files?)?,
        };
        *cached = Some(CachedResolver { system: system.clone(), read_at: Instant::now() });
        Ok(system)
    }
}

impl SystemResolver {
    fn new(files: ResolverFiles) -> Result<Arc<Self>, NetError> {
        let mut hosts = Hosts::default();
        let _ = hosts.read_hosts_conf(&files.hosts[..]);
        let settings = String::from_utf8_lossy(&files.resolv_conf);
        let mut servers: Vec<_> = settings.lines().filter_map(NameServer::parse).collect();
        if servers.is_empty() {
            // resolv.conf(5) prescribes this when the file names no server.
            servers.push(NameServer { ip: Ipv4Addr::LOCALHOST.into(), zone: None });
        }
        let (search, options) = search_and_options(&settings);
        let ndots = options.ndots;
        let servers = DnsServers::new(servers, options)?;
        Ok(Arc::new(Self { files, hosts, search, ndots, servers }))
    }

    /// After a server's failure, no other search domain is tried, because that would name another
    /// host. Only a name that has a dot is still tried as it is written.
    async fn lookup(&self, name: Name, family: Family) -> Result<Option<Lookup>, NetError> {
        let in_hosts = |family| {
            self.hosts.lookup_static_host(&Query::query(name.clone(), record_type(family)))
        };
        if let Some(found) = in_hosts(family) {
            let expires = Instant::now() + CONFIG_TTL;
            let answers = found.answers().to_vec();
            return Ok(Some(Lookup::new_with_deadline(found.query().clone(), answers, expires)));
        } else if in_hosts(family.other()).is_some() {
            return Ok(None);
        }
        let names = self.candidates(name.clone());
        let as_written = names[1..].last().filter(|last| last.num_labels() == name.num_labels());
        match (self.search_names(&names, family).await, as_written) {
            (Err(error @ NetError::Dns(_)), Some(as_written)) if as_written.num_labels() > 1 => {
                self.servers
                    .query(as_written, record_type(family))
                    .await
                    .map(Some)
                    .map_err(|_| error)
            }
            (result, _) => result,
        }
    }

    /// Tries `names` in order. The first that has an address of either family decides for both.
    async fn search_names(
        &self,
        names: &[Name],
        family: Family,
    ) -> Result<Option<Lookup>, NetError> {
        let mut names = names.iter().peekable();
        while let Some(name) = names.next() {
            match self.servers.query(name, record_type(family)).await {
                Err(error) if error.is_nx_domain() => {}
                Err(error) if error.is_no_records_found() && names.peek().is_none() => {}
                Err(error) if error.is_no_records_found() => {
                    match self.servers.query(name, record_type(family.other())).await {
                        Err(error) if error.is_no_records_found() => {}
                        result => return result.map(|_| None),
                    }
                }
                result => return result.map(Some),
            }
        }
        Ok(None)
    }

    /// Returns the fully qualified names that `name` may stand for, in the order of resolv.conf(5).
    fn candidates(&self, mut name: Name) -> Vec<Name> {
        let searched =
            self.search.iter().filter_map(|domain| name.clone().append_domain(domain).ok());
        let mut names: Vec<_> = searched.collect();
        name.set_fqdn(true);
        let goes_first = usize::from(name.num_labels()) > self.ndots || name.is_localhost();
        names.insert(if goes_first { 0 } else { names.len() }, name);
        names
    }
}

/// Parses all of resolv.conf(5) but its servers. `hickory` refuses a file whose servers it cannot
/// read, so it is given a placeholder.
fn search_and_options(settings: &str) -> (Vec<Name>, ResolverOpts) {
    let rest = settings.lines().filter(|line| NameServer::parse(line).is_none());
    let lines: Vec<_> = rest.chain(["nameserver 127.0.0.1"]).collect();
    match parse_resolv_conf(lines.join("\n")) {
        Ok((config, options)) if config.search.is_empty() => {
            (Vec::from_iter(config.domain), options)
        }
        Ok((config, options)) => (config.search, options),
        Err(_) => Default::default(),
    }
}

/// A file that is missing or forbidden counts as empty. Any other error, such as `EMFILE`, does
/// not.
fn read_files() -> io::Result<ResolverFiles> {
    let [hosts, resolv_conf] = farspan_sandbox::RESOLVER_FILES.map(|path| {
        let mut contents = Vec::new();
        let read = farspan_sandbox::open(path.as_ref())
            .and_then(|mut file| file.read_to_end(&mut contents));
        match read.as_ref().map_err(io::Error::kind) {
            Ok(_) | Err(ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(contents),
            Err(_) => read.map(|_| contents),
        }
    });
    Ok(ResolverFiles { hosts: hosts?, resolv_conf: resolv_conf? })
}

fn record_type(family: Family) -> RecordType {
    match family {
        Family::V4 => RecordType::A,
        Family::V6 => RecordType::AAAA,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ndots_decides_whether_a_name_is_tried_before_its_search_domains() {
        let resolv_conf = b"search a.test b.test\noptions ndots:2\n".into();
        let system = SystemResolver::new(ResolverFiles { hosts: Vec::new(), resolv_conf }).unwrap();
        let candidates = |name| {
            let names = system.candidates(Name::from_ascii(name).unwrap());
            names.iter().map(Name::to_ascii).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(candidates("x.y"), "x.y.a.test. x.y.b.test. x.y.");
        assert_eq!(candidates("x.y.z"), "x.y.z. x.y.z.a.test. x.y.z.b.test.");
    }
}
