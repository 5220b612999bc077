//! Name resolution that never blocks a thread. It follows `/etc/hosts` and `/etc/resolv.conf`,
//! as they were at the first lookup or the last reload, and keeps each answer for its TTL.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Instant;

use farspan_model::{Ending, Party, Reason};
use hickory_resolver::config::{NameServerConfig, ResolverConfig};
use hickory_resolver::lookup::Lookup;
use hickory_resolver::net::NetError;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::system_conf::parse_resolv_conf;
use hickory_resolver::{Hosts, TokioResolver};
use parking_lot::Mutex;

use crate::Family;

/// The most addresses of one family that a dial considers.
const MAX_ADDRESSES: usize = 256;

#[derive(Default)]
pub(crate) struct Resolver(Mutex<Option<Arc<System>>>);

#[derive(Debug, Default)]
pub struct Answer {
    pub addresses: Vec<IpAddr>,
    /// Absent when there is no address.
    pub expires: Option<Instant>,
    /// The lookup of one family has failed.
    pub is_partial: bool,
}

struct System {
    hosts: Hosts,
    dns: TokioResolver,
}

impl Resolver {
    /// The addresses of `name` in one family. None is not an error.
    pub async fn lookup(&self, name: &str, family: Family) -> Result<Answer, Ending> {
        self.try_lookup(name, family).await.or_else(|error| {
            let reason = match error {
                _ if error.is_no_records_found() => return Ok(Answer::default()),
                NetError::Timeout => Reason::DnsTimeout,
                _ => Reason::DnsError,
            };
            Err(Ending::new(reason, Party::Node)
                .because(format_args!("cannot resolve {name}: {error}")))
        })
    }

    pub fn forget(&self) {
        *self.0.lock() = None;
    }

    async fn try_lookup(&self, name: &str, family: Family) -> Result<Answer, NetError> {
        let system = match &mut *self.0.lock() {
            Some(system) => system.clone(),
            none => none.insert(System::load()?).clone(),
        };
        let System { hosts, dns } = &*system;
        let name = Name::from_ascii(name)?;
        let listed =
            |family| hosts.lookup_static_host(&Query::query(name.clone(), record_type(family)));
        // A name in the hosts file has only the addresses listed there, in either family.
        let answer = match (listed(family), listed(family.other())) {
            (None, None) => Some(dns.lookup(name, record_type(family)).await?),
            (listed, _) => listed,
        };
        let records = answer.iter().flat_map(Lookup::answers);
        let addresses =
            records.filter_map(|record| record.data.ip_addr()).take(MAX_ADDRESSES).collect();
        Ok(Answer {
            addresses,
            expires: answer.map(|answer| answer.valid_until()),
            is_partial: false,
        })
    }
}

impl System {
    fn load() -> Result<Arc<Self>, NetError> {
        let [hosts_file, resolver_file] = farspan_sandbox::RESOLVER_FILES.map(read_if_there);
        let mut hosts = Hosts::default();
        let _ = hosts.read_hosts_conf(&hosts_file?[..]);
        let (config, options) = parse_resolv_conf(resolver_file?).unwrap_or_else(|_| {
            // What resolv.conf(5) prescribes when it names no server.
            let local = NameServerConfig::udp_and_tcp(Ipv4Addr::LOCALHOST.into());
            (ResolverConfig::from_name_servers(vec![local]), Default::default())
        });
        let dns = TokioResolver::builder_with_config(config, Default::default())
            .with_options(options)
            .build()?;
        Ok(Arc::new(Self { hosts, dns }))
    }
}

/// Any other failure, such as a lack of descriptors, must not pass for an empty file until the next reload.
fn read_if_there(path: &str) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    match farspan_sandbox::open(path.as_ref()).and_then(|mut file| file.read_to_end(&mut contents))
    {
        Err(error)
            if ![ErrorKind::NotFound, ErrorKind::PermissionDenied].contains(&error.kind()) =>
        {
            Err(error)
        }
        _ => Ok(contents),
    }
}

fn record_type(family: Family) -> RecordType {
    match family {
        Family::V4 => RecordType::A,
        Family::V6 => RecordType::AAAA,
    }
}
