//! `/metrics`, in the OpenMetrics text format. The names are public. The data path counts nothing
//! for them, since each scrape is derived from the node's status.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use farspan_mesh::NodeStatus;
use farspan_model::{CloseCode, DropCause};
use farspan_postgres::PostgresStatus;
use farspan_service::Exit;
use farspan_shield::ShieldStatus;
use prometheus_client::metrics::TypedMetric;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};

use crate::status::{FlowCounts, ServiceStatus, Status};
use crate::worker::Worker;

pub const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A series that starts at zero lets a monitor see its first rise. Each service has about fifty such
/// series, so a node with more services than this leaves them out.
const MAX_WITH_ZEROS: usize = 100;

type Labels = Vec<(&'static str, String)>;

struct Page(Registry);

/// Things of one kind, each with its labels. A metric of the group has one series for each.
struct Group<'a, T> {
    registry: &'a mut Registry,
    rows: Vec<(Labels, T)>,
}

pub async fn render(worker: &Worker) -> Result<String, std::fmt::Error> {
    let status = worker.status().await;
    let mut page = Page(Registry::with_prefix("farspan"));
    page.node(&status, worker);
    page.flows(&status);
    page.services(&status.services);
    page.sites(&status.services);
    page.trunks(&worker.node.mesh().nodes());
    page.shield(&status.shield);
    page.postgres(&status.postgres);
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &page.0).map(|()| text)
}

impl Page {
    fn node(&mut self, status: &Status, worker: &Worker) {
        let Status { node, version, memory, records, sandbox, fleet, .. } = status;
        self.group(["node", "version"], [([&**node, version], 1.0)]).gauge(
            "build_info",
            "The node and its version",
            |one| one,
        );
        self.group([], [([], ())])
            .gauge("memory_used_bytes", "Buffered flow data", |()| memory.used as f64)
            .gauge("memory_limit_bytes", "The most buffered flow data", |()| memory.limit as f64)
            .flag("records_up", "Whether records reach the store and ClickHouse", |()| {
                records.error.is_none()
            })
            .gauge("records_stored_bytes", "What the flow store takes on disk", |()| {
                records.stored_bytes as f64
            })
            .counter(
                "dropped_log_entries",
                "Records and lines that the log had no room for",
                |()| worker.log.dropped(),
            );
        let thinned =
            [(["store"], records.thinned_for_store), (["clickhouse"], records.thinned_for_export)];
        self.group(["sink"], thinned)
            .counts("thinned_records", "Records that were left out, and that others stand for");
        self.group([], fleet.iter().map(|fleet| ([], fleet)))
            .gauge("fleet_revision", "The revision that this node runs", |fleet| {
                fleet.revision.unwrap_or(0) as f64
            })
            .flag("fleet_refused", "Whether it has refused the one that it should run", |fleet| {
                fleet.error.is_some()
            })
            .flag("fleet_up", "Whether it reaches etcd", |fleet| fleet.connected);
        self.group(["layer"], [(["landlock"], sandbox.landlock), (["seccomp"], sandbox.seccomp)])
            .flag("sandbox_up", "Whether a layer of the sandbox is in force", |is_up| is_up);
        let reloads =
            [(["applied"], &worker.reloads_applied), (["refused"], &worker.reloads_refused)];
        self.group(["outcome"], reloads)
            .counter("reloads", "Reloads of this worker", |count| count.load(Relaxed));
    }

    fn flows(&mut self, status: &Status) {
        let services = status.services.iter().map(|service| ([&*service.name], &service.counts));
        let services = services.chain([([Exit::NAME], &status.exit)]);
        self.group(["service"], services.clone())
            .gauge("open_flows", "Flows that are open", |counts| counts.flows as f64)
            .counter(
                "would_refuse_flows",
                "Ended flows that rules which only watch would have refused",
                |counts| counts.would_refuse,
            );

        let shows_zeros = status.services.len() <= MAX_WITH_ZEROS;
        let by_reason = |reasons: Vec<&'static str>, of: fn(&FlowCounts, &str) -> Option<u64>| {
            let mut rows = Vec::new();
            for ([name], counts) in services.clone() {
                rows.extend(reasons.iter().map(|&why| ([name, why], of(counts, why).unwrap_or(0))));
            }
            rows.into_iter().filter(move |&(_, count)| shows_zeros || count > 0)
        };
        let codes = CloseCode::ALL.iter().map(|code| code.word()).collect();
        let ended = by_reason(codes, |counts, why| counts.ended.get(why).copied());
        self.group(["service", "reason"], ended)
            .counts("ended_flows", "Flows that have ended or were refused");
        let causes = DropCause::ALL.iter().map(|cause| cause.word()).collect();
        let dropped = by_reason(causes, |counts, why| counts.dropped.get(why).copied());
        self.group(["service", "reason"], dropped)
            .counts("dropped_datagrams", "Datagrams that this node has dropped");

        let carried = services.flat_map(|([name], counts)| {
            [([name, "up"], counts.bytes_up), ([name, "down"], counts.bytes_down)]
        });
        self.group(["service", "direction"], carried)
            .counts("carried_bytes", "Bytes carried; up is from client to target");
    }

    fn services(&mut self, services: &[ServiceStatus]) {
        let targets = services.iter().flat_map(|service| {
            service.targets.iter().map(|target| ([&*service.name, &target.target], target))
        });
        self.group(["service", "target"], targets)
            .flag("target_up", "Whether a target gets new flows", |target| target.up)
            .gauge("target_flows", "Open flows to a target", |target| target.flows as f64)
            .gauge(
                "target_connect_seconds",
                "How long a target has lately taken to accept",
                |target| Some(target.connect_ms? / 1e3),
            );
        self.by_service(services, |service| service.of_kind.vpn.as_ref())
            .gauge("vpn_tunnels", "Open IP tunnels", |vpn| vpn.tunnels as f64)
            .gauge("vpn_capacity_tunnels", "The tunnels that a pool has addresses for", |vpn| {
                vpn.capacity as f64
            });
        self.by_service(services, |service| service.certificate_starts).gauge(
            "certificate_start_seconds",
            "When a certificate became valid, since 1970",
            |time| time as f64,
        );
        self.by_service(services, |service| service.certificate_expires).gauge(
            "certificate_expiry_seconds",
            "When a certificate expires, since 1970",
            |time| time as f64,
        );
    }

    fn sites(&mut self, services: &[ServiceStatus]) {
        let responses = services.iter().flat_map(|service| {
            let classes = service.of_kind.http.iter().flat_map(|site| &site.responses);
            classes.map(|(class, count)| ([&*service.name, class], *count))
        });
        self.group(["service", "status"], responses)
            .counts("site_responses", "Responses, by the class of their status");
        self.by_service(services, |service| service.of_kind.http.as_ref())
            .counter("site_retried_requests", "Requests that were sent again", |site| site.retries)
            .counter("site_origin_connections", "Connections made to origins", |site| {
                site.origin_connections
            })
            .counter("site_cold_reads", "Reads of files that had to wait for a disk", |site| {
                site.cold_reads
            })
            .counter(
                "site_sampled_connections",
                "Clients' TCP connections whose statistics were read",
                |site| site.sampled_connections,
            )
            .counter("site_sampled_rtt_microseconds", "The sum of their round-trip times", |site| {
                site.sampled_rtt_us
            })
            .counter("site_sampled_segments", "The segments that they have sent", |site| {
                site.sampled_segments
            })
            .counter("site_sampled_retransmitted_segments", "Those that were sent again", |site| {
                site.sampled_retransmitted
            });
    }

    fn trunks(&mut self, nodes: &[NodeStatus]) {
        self.group(["node"], nodes.iter().map(|node| ([&*node.name], node)))
            .flag("trunk_up", "Whether there is a path to a node", |node| node.up)
            .gauge("trunk_rtt_seconds", "The round-trip time to a node", |node| {
                Some(node.rtt_ms? / 1e3)
            })
            .gauge("trunk_loss_ratio", "Recent loss on the path to a node", |node| node.loss);
    }

    fn shield(&mut self, ShieldStatus { lists, services, xdp, bans, .. }: &ShieldStatus) {
        self.group(["file"], lists.iter().map(|list| ([&*list.file], list)))
            .gauge(
                "shield_list_prefixes",
                "The prefixes of a block list that are in force",
                |list| list.prefixes as f64,
            )
            .flag(
                "shield_list_up",
                "Whether a block list is in force as its file now is",
                |list| list.error.is_none(),
            );
        self.group([], [([], *bans)]).gauge("shield_bans", "Banned prefixes", |bans| bans as f64);
        let rules = services.iter().flat_map(|service| {
            let name = &*service.name;
            [([name, "enforce"], service.enforced_rules), ([name, "watch"], service.watched_rules)]
        });
        self.group(["service", "mode"], rules).gauge(
            "shield_rules",
            "Rules against floods",
            |count| count as f64,
        );
        self.group(["service"], services.iter().map(|service| ([&*service.name], service)))
            .counter("shield_derived_rules", "Rules that this worker has made", |service| {
                service.rules_made
            })
            .flag(
                "shield_overloaded",
                "Whether a service has a surge that no rule explains",
                |service| service.overloaded,
            )
            .gauge("shield_anomaly_score", "How unusual the last five minutes were", |service| {
                Some(service.anomaly.as_ref()?.score)
            })
            .gauge("shield_anomaly_alert", "Whether that is over its threshold", |service| {
                Some(f64::from(service.anomaly.as_ref()?.alert))
            });
        self.group(["interface"], xdp.interfaces.iter().map(|link| ([&*link.name], link))).flag(
            "shield_xdp_up",
            "Whether XDP is attached",
            |link| link.attached,
        );
        self.group(["reason"], xdp.dropped.iter().map(|(why, count)| ([&**why], *count)))
            .counts("shield_xdp_dropped_packets", "Packets that XDP has dropped");
    }

    fn postgres(&mut self, PostgresStatus { pools, caches }: &PostgresStatus) {
        let pools = pools
            .iter()
            .map(|pool| ([&*pool.id, &pool.target, &pool.database, &pool.user], &pool.counts));
        self.group(["pool", "target", "database", "user"], pools)
            .gauge("postgres_pool_size", "The most backends that a pool may have", |pool| {
                pool.size as f64
            })
            .gauge("postgres_busy_backends", "Backends that clients have", |pool| pool.busy as f64)
            .gauge(
                "postgres_pinned_backends",
                "Those that they keep between transactions",
                |pool| pool.pinned as f64,
            )
            .gauge("postgres_idle_backends", "Open backends that no client has", |pool| {
                pool.idle as f64
            })
            .gauge("postgres_waiting_clients", "Clients in the queue", |pool| pool.waiting as f64)
            .counter("postgres_transactions", "Turns that clients have had on a backend", |pool| {
                pool.transactions
            })
            .counter("postgres_backend_connections", "Logins to the database", |pool| {
                pool.connections
            })
            .counter("postgres_waits", "Waits in the queue", |pool| pool.waits)
            .counter("postgres_waited_microseconds", "The sum of their lengths", |pool| {
                pool.waited_us
            })
            .counter("postgres_queue_timeouts", "Those that got no backend in time", |pool| {
                pool.timeouts
            });
        let caches = caches.iter().map(|cache| ([&*cache.target, &cache.database], &cache.counts));
        self.group(["target", "database"], caches)
            .counter("postgres_cache_hits", "Queries answered from this node's memory", |cache| {
                cache.hits
            })
            .counter(
                "postgres_cache_misses",
                "Responses that were fit to keep and had to be fetched",
                |cache| cache.misses,
            )
            .counter("postgres_cache_invalidations", "Writes that the cache was told of", |cache| {
                cache.invalidations
            })
            .gauge("postgres_cache_bytes", "The memory of kept responses", |cache| {
                cache.bytes as f64
            });
    }

    /// Each row has a value for each label in `keys`.
    fn group<'v, const N: usize, T>(
        &mut self,
        keys: [&'static str; N],
        rows: impl IntoIterator<Item = ([&'v str; N], T)>,
    ) -> Group<'_, T> {
        let labels = |values: [&str; N]| keys.into_iter().zip(values.map(String::from)).collect();
        let rows = rows.into_iter().map(|(values, row)| (labels(values), row)).collect();
        Group { registry: &mut self.0, rows }
    }

    /// The services for which `part` returns something.
    fn by_service<'s, T>(
        &mut self,
        services: &'s [ServiceStatus],
        part: impl Fn(&'s ServiceStatus) -> Option<T>,
    ) -> Group<'_, T> {
        let rows = services.iter().filter_map(|service| Some(([&*service.name], part(service)?)));
        self.group(["service"], rows)
    }
}

impl<T: Copy> Group<'_, T> {
    /// A row whose value is `None` gets no series.
    fn gauge<V: Into<Option<f64>>>(self, name: &str, help: &str, value: impl Fn(T) -> V) -> Self {
        self.register(name, help, |row| value(row).into(), Gauge::<f64, AtomicU64>::set)
    }

    fn flag(self, name: &str, help: &str, value: impl Fn(T) -> bool) -> Self {
        self.gauge(name, help, |row| f64::from(value(row)))
    }

    fn counter(self, name: &str, help: &str, value: impl Fn(T) -> u64) -> Self {
        self.register(name, help, |row| Some(value(row)), Counter::<u64>::inc_by)
    }

    fn register<M: Metric + TypedMetric + Clone + Default, V>(
        self,
        name: &str,
        help: &str,
        value: impl Fn(T) -> Option<V>,
        set: fn(&M, V) -> V,
    ) -> Self {
        let family = Family::<Labels, M>::default();
        for (labels, row) in &self.rows {
            let Some(value) = value(*row) else { continue };
            let metric = family.get_or_create_owned(labels);
            set(&metric, value);
            // A family would print an empty pair of braces.
            if labels.is_empty() {
                self.registry.register(name, help, metric);
                return self;
            }
        }
        self.registry.register(name, help, family);
        self
    }
}

impl Group<'_, u64> {
    /// A counter whose values are the rows themselves.
    fn counts(self, name: &str, help: &str) {
        self.counter(name, help, |count| count);
    }
}
