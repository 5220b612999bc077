//! Name resolution that never blocks a thread. It follows `/etc/hosts` and `/etc/resolv.conf`, and
//! keeps each answer for its TTL.
//!
//! The library only asks and caches. Which name and which server come first is decided here, as the
//! C library does, so that farspan reaches the host that `getent` names.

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
/// How long the two files are believed before a lookup reads them again.
const CONFIG_TTL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Resolver {
    /// With the time at which its files were read.
    system: Mutex<Option<(Arc<SystemResolver>, Instant)>>,
    /// One lookup reads them for all.
    reload_lock: tokio::sync::Mutex<()>,
}

#[derive(Debug, Default)]
pub struct DnsAnswer {
    pub addresses: Vec<IpAddr>,
    /// Absent when there is no address.
    pub expires: Option<Instant>,
    /// The lookup of one family has failed.
    pub is_partial: bool,
}

struct SystemResolver {
    files: [Vec<u8>; 2],
    hosts: Hosts,
    search: Vec<Name>,
    ndots: usize,
    servers: DnsServers,
}

impl Resolver {
    /// The addresses of `name` in one family. None is not an error.
    pub async fn lookup(&self, name: &str, family: Family) -> Result<DnsAnswer, CloseReason> {
        let found = async { self.system().await?.lookup(Name::from_ascii(name)?, family).await };
        let found = found.await.map_err(|error| {
            let is_slow = matches!(error, NetError::Timeout);
            CloseReason::new(
                if is_slow { CloseCode::DnsTimeout } else { CloseCode::DnsError },
                Party::Node,
            )
            .with_detail(format_args!("cannot resolve {name}: {error}"))
        })?;
        let records = found.iter().flat_map(Lookup::answers);
        Ok(DnsAnswer {
            addresses: records.filter_map(|it| it.data.ip_addr()).take(MAX_ADDRESSES).collect(),
            expires: found.map(|found| found.valid_until()),
            is_partial: false,
        })
    }

    pub fn clear_cache(&self) {
        *self.system.lock() = None;
    }

    async fn system(&self) -> Result<Arc<SystemResolver>, NetError> {
        let fresh = || self.system.lock().clone().filter(|(_, read)| read.elapsed() < CONFIG_TTL);
        if let Some((system, _)) = fresh() {
            return Ok(system);
        }
        let _turn = self.reload_lock.lock().await;
        if let Some((system, _)) = fresh() {
            return Ok(system);
        }
        let files = tokio::task::spawn_blocking(read_files).await.map_err(io::Error::other)?;
        let known = &mut *self.system.lock();
        let system = match (files, &*known) {
            (Ok(files), Some((system, _))) if files == system.files => system.clone(),
            (Err(_), Some((system, _))) => system.clone(),
            (files, _) => SystemResolver::new(files?)?,
        };
        Ok(known.insert((system, Instant::now())).0.clone())
    }
}

impl SystemResolver {
    fn new(files: [Vec<u8>; 2]) -> Result<Arc<Self>, NetError> {
        let mut hosts = Hosts::default();
        let _ = hosts.read_hosts_conf(&files[0][..]);
        let settings = String::from_utf8_lossy(&files[1]);
        let mut listed: Vec<_> = settings.lines().filter_map(NameServer::parse).collect();
        if listed.is_empty() {
            // What resolv.conf(5) prescribes when it names no server.
            listed.push(NameServer { ip: Ipv4Addr::LOCALHOST.into(), zone: None });
        }
        let (search, options) = search_and_options(&settings);
        let ndots = options.ndots;
        let servers = DnsServers::new(listed, options)?;
        Ok(Arc::new(Self { files, hosts, search, ndots, servers }))
    }

    /// After a failure no other search domain is tried, since it would stand for another host. A
    /// name with a dot may still be meant as it is written.
    async fn lookup(&self, name: Name, family: Family) -> Result<Option<Lookup>, NetError> {
        let kinds @ [own, other] = [family, family.other()].map(record_type);
        let listed = |kind| self.hosts.lookup_static_host(&Query::query(name.clone(), kind));
        if let listed @ ((Some(_), _) | (_, Some(_))) = (listed(own), listed(other)) {
            let expires = Instant::now() + CONFIG_TTL;
            return Ok(listed.0.map(|it| {
                Lookup::new_with_deadline(it.query().clone(), it.answers().to_vec(), expires)
            }));
        }
        let names = self.candidates(name.clone());
        let written = names[1..].last().filter(|last| last.num_labels() == name.num_labels());
        match (self.search_names(&names, kinds).await, written) {
            (Err(error @ NetError::Dns(_)), Some(written)) if written.num_labels() > 1 => {
                self.servers.query(written, own).await.map(Some).map_err(|_| error)
            }
            (outcome, _) => outcome,
        }
    }

    /// The first name that has an address of either family decides for both.
    async fn search_names(
        &self,
        names: &[Name],
        [own, other]: [RecordType; 2],
    ) -> Result<Option<Lookup>, NetError> {
        let mut names = names.iter().peekable();
        while let Some(name) = names.next() {
            match self.servers.query(name, own).await {
                Err(error) if error.is_nx_domain() => {}
                Err(error) if error.is_no_records_found() && names.peek().is_none() => {}
                Err(error) if error.is_no_records_found() => {
                    match self.servers.query(name, other).await {
                        Err(error) if error.is_no_records_found() => {}
                        outcome => return outcome.map(|_| None),
                    }
                }
                outcome => return outcome.map(Some),
            }
        }
        Ok(None)
    }

    /// The whole names that `name` may stand for, in the order of resolv.conf(5).
    fn candidates(&self, mut name: Name) -> Vec<Name> {
        let searched = self.search.iter().filter_map(|it| name.clone().append_domain(it).ok());
        let mut names: Vec<_> = searched.collect();
        name.set_fqdn(true);
        let goes_first = usize::from(name.num_labels()) > self.ndots || name.is_localhost();
        names.insert(if goes_first { 0 } else { names.len() }, name);
        names
    }
}

/// All else that resolv.conf(5) says. The library refuses a file whose servers it cannot read, so it
/// is given one that it can.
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

/// Only a file that is missing or closed counts as empty, and not a lack of descriptors.
fn read_files() -> io::Result<[Vec<u8>; 2]> {
    let [hosts, resolver] = farspan_sandbox::RESOLVER_FILES.map(|path| {
        let mut contents = Vec::new();
        let read =
            farspan_sandbox::open(path.as_ref()).and_then(|mut it| it.read_to_end(&mut contents));
        match read.as_ref().map_err(io::Error::kind) {
            Ok(_) | Err(ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(contents),
            Err(_) => read.map(|_| contents),
        }
    });
    Ok([hosts?, resolver?])
}

fn record_type(family: Family) -> RecordType {
    match family {
        Family::V4 => RecordType::A,
        Family::V6 => RecordType::AAAA,
    }
}
