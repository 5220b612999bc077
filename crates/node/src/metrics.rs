//! `/metrics`, in the OpenMetrics text format. The names are public. Nothing is counted for them on
//! the data path: each scrape is drawn from the node's status.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use farspan_fleet::FleetStatus;
use farspan_model::{CloseCode, DropCause};
use farspan_postgres::{CacheCounts, PoolCounts, PostgresStatus};
use farspan_service::Exit;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::worker::Worker;

pub const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A series from zero lets a monitor see its first rise. That is some fifty for each service.
const MAX_WITH_ZEROS: usize = 100;

type Labels = Vec<(&'static str, String)>;
/// The values of a metric's labels, and its own.
type MetricSample<'a, const N: usize, V> = ([&'a str; N], V);

struct MetricsPage(Registry);

pub async fn render(worker: &Worker) -> Result<String, std::fmt::Error> {
    let status = worker.status().await;
    let nodes = worker.node.mesh().nodes();
    let accounts = || {
        status.services.iter().map(|it| (&*it.name, &it.counts)).chain([(Exit::NAME, &status.exit)])
    };
    let targets = || {
        status.services.iter().flat_map(|service| {
            service.targets.iter().map(|it| ([&*service.name, &*it.target], it))
        })
    };
    let mut page = MetricsPage(Registry::with_prefix("farspan"));

    page.gauge(
        "build_info",
        "The node and its version",
        ["node", "version"],
        [([&*status.node, &*status.version], 1.0)],
    );
    page.gauge(
        "open_flows",
        "Flows that are open",
        ["service"],
        accounts().map(|(name, it)| ([name], it.flows as f64)),
    );
    let shows_zeros = status.services.len() <= MAX_WITH_ZEROS;
    let ended = accounts().flat_map(|(name, it)| {
        CloseCode::ALL
            .iter()
            .map(move |why| ([name, why.word()], it.ended.get(why.word()).copied().unwrap_or(0)))
    });
    page.counter(
        "ended_flows",
        "Flows that have ended or were refused",
        ["service", "reason"],
        ended.filter(|(_, count)| shows_zeros || *count > 0),
    );
    page.counter(
        "would_refuse_flows",
        "Ended flows that rules which only watch would have refused",
        ["service"],
        accounts().map(|(name, it)| ([name], it.would_refuse)),
    );
    let dropped = accounts().flat_map(|(name, it)| {
        DropCause::ALL
            .iter()
            .map(move |why| ([name, why.word()], it.dropped.get(why.word()).copied().unwrap_or(0)))
    });
    page.counter(
        "dropped_datagrams",
        "Datagrams that this node has dropped",
        ["service", "reason"],
        dropped.filter(|(_, count)| shows_zeros || *count > 0),
    );
    let carried = accounts()
        .flat_map(|(name, it)| [([name, "up"], it.bytes_up), ([name, "down"], it.bytes_down)]);
    page.counter(
        "carried_bytes",
        "Bytes carried; up is from client to target",
        ["service", "direction"],
        carried,
    );

    page.gauge(
        "target_up",
        "Whether a target gets new flows",
        ["service", "target"],
        targets().map(|(labels, it)| (labels, it.up.into())),
    );
    page.gauge(
        "target_flows",
        "Open flows to a target",
        ["service", "target"],
        targets().map(|(labels, it)| (labels, it.flows as f64)),
    );
    let times = targets().filter_map(|(labels, it)| Some((labels, it.connect_ms? / 1e3)));
    page.gauge(
        "target_connect_seconds",
        "How long a target has lately taken to accept",
        ["service", "target"],
        times,
    );
    let vpns =
        || status.services.iter().filter_map(|it| Some(([&*it.name], it.of_kind.vpn.as_ref()?)));
    page.gauge(
        "vpn_tunnels",
        "Open IP tunnels",
        ["service"],
        vpns().map(|(labels, it)| (labels, it.tunnels as f64)),
    );
    page.gauge(
        "vpn_capacity_tunnels",
        "The tunnels that a pool has addresses for",
        ["service"],
        vpns().map(|(labels, it)| (labels, it.capacity as f64)),
    );
    page.gauge(
        "certificate_start_seconds",
        "When a certificate became valid, since 1970",
        ["service"],
        status.services.iter().filter_map(|it| Some(([&*it.name], it.certificate_starts? as f64))),
    );
    let expiries =
        status.services.iter().filter_map(|it| Some(([&*it.name], it.certificate_expires? as f64)));
    page.gauge(
        "certificate_expiry_seconds",
        "When a certificate expires, since 1970",
        ["service"],
        expiries,
    );

    page.gauge(
        "trunk_up",
        "Whether there is a way to a node",
        ["node"],
        nodes.iter().map(|it| ([&*it.name], it.up.into())),
    );
    page.gauge(
        "trunk_rtt_seconds",
        "The round-trip time to a node",
        ["node"],
        nodes.iter().filter_map(|it| Some(([&*it.name], it.rtt_ms? / 1e3))),
    );
    page.gauge(
        "trunk_loss_ratio",
        "Recent loss on the way to a node",
        ["node"],
        nodes.iter().filter_map(|it| Some(([&*it.name], it.loss?))),
    );

    page.gauge("memory_used_bytes", "Buffered flow data", [], [([], status.memory.used as f64)]);
    page.gauge(
        "memory_limit_bytes",
        "The most buffered flow data",
        [],
        [([], status.memory.limit as f64)],
    );
    let records = &status.records;
    page.gauge(
        "records_up",
        "Whether records reach the store and ClickHouse",
        [],
        [([], records.error.is_none().into())],
    );
    page.gauge(
        "records_stored_bytes",
        "What the flow store takes on disk",
        [],
        [([], records.stored_bytes as f64)],
    );
    page.counter(
        "thinned_records",
        "Records that were left out, and that others stand for",
        ["sink"],
        [(["store"], records.thinned_for_store), (["clickhouse"], records.thinned_for_export)],
    );
    shield(&mut page, &status.shield);
    sites(&mut page, &status.services);
    postgres(&mut page, &status.postgres);
    let fleet = |value: fn(&FleetStatus) -> f64| status.fleet.iter().map(move |it| ([], value(it)));
    page.gauge(
        "fleet_revision",
        "The revision that this node runs",
        [],
        fleet(|it| it.revision.unwrap_or(0) as f64),
    );
    page.gauge(
        "fleet_refused",
        "Whether it has refused the one that it should run",
        [],
        fleet(|it| it.error.is_some().into()),
    );
    page.gauge("fleet_up", "Whether it reaches etcd", [], fleet(|it| it.connected.into()));
    let layers = [(["landlock"], status.sandbox.landlock), (["seccomp"], status.sandbox.seccomp)];
    page.gauge(
        "sandbox_up",
        "Whether a layer of the sandbox is in force",
        ["layer"],
        layers.map(|(labels, is_up)| (labels, is_up.into())),
    );
    let reloads = [(["applied"], &worker.reloads_applied), (["refused"], &worker.reloads_refused)];
    page.counter(
        "reloads",
        "Reloads of this worker",
        ["outcome"],
        reloads.map(|(labels, count)| (labels, count.load(Relaxed))),
    );
    page.counter(
        "dropped_log_entries",
        "Records and lines that the log had no room for",
        [],
        [([], worker.log.dropped())],
    );

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &page.0).map(|()| text)
}

fn sites(page: &mut MetricsPage, services: &[crate::status::ServiceStatus]) {
    let sites = || services.iter().filter_map(|it| Some((&*it.name, it.of_kind.http.as_ref()?)));
    let responses = sites().flat_map(|(name, it)| {
        it.responses.iter().map(move |(class, count)| ([name, &**class], *count))
    });
    page.counter(
        "site_responses",
        "Responses, by the class of their status",
        ["service", "status"],
        responses,
    );
    let mut counter = |name, help, of: fn(&farspan_site::SiteCounts) -> u64| {
        page.counter(name, help, ["service"], sites().map(|(name, it)| ([name], of(it))))
    };
    counter("site_retried_requests", "Requests that were sent again", |it| it.retries);
    counter("site_origin_connections", "Connections made to origins", |it| it.origin_connections);
    counter("site_cold_reads", "Reads of files that had to wait for a disk", |it| it.cold_reads);
    counter(
        "site_sampled_connections",
        "Clients' TCP connections whose statistics were read",
        |it| it.sampled_connections,
    );
    counter("site_sampled_rtt_microseconds", "The sum of their round-trip times", |it| {
        it.sampled_rtt_us
    });
    counter("site_sampled_segments", "The segments that they have sent", |it| it.sampled_segments);
    counter("site_sampled_retransmitted_segments", "Those that were sent again", |it| {
        it.sampled_retransmitted
    });
}

fn postgres(page: &mut MetricsPage, PostgresStatus { pools, caches }: &PostgresStatus) {
    const POOL: [&str; 4] = ["pool", "target", "database", "user"];
    const CACHE: [&str; 2] = ["target", "database"];
    let pools = |of: fn(&PoolCounts) -> u64| {
        pools.iter().map(move |it| ([&*it.id, &it.target, &it.database, &it.user], of(&it.counts)))
    };
    let caches = |of: fn(&CacheCounts) -> u64| {
        caches.iter().map(move |it| ([&*it.target, &it.database], of(&it.counts)))
    };
    let mut gauge = |name, help, of| {
        page.gauge(name, help, POOL, pools(of).map(|(labels, count)| (labels, count as f64)))
    };
    gauge("postgres_pool_size", "The most backends that a pool may have", |it| it.size);
    gauge("postgres_busy_backends", "Backends that clients have", |it| it.busy);
    gauge("postgres_pinned_backends", "Those that they keep between transactions", |it| it.pinned);
    gauge("postgres_idle_backends", "Open backends that no client has", |it| it.idle);
    gauge("postgres_waiting_clients", "Clients in the queue", |it| it.waiting);
    let mut counter = |name, help, of| page.counter(name, help, POOL, pools(of));
    counter("postgres_transactions", "Turns that clients have had on a backend", |it| {
        it.transactions
    });
    counter("postgres_backend_connections", "Logins to the database", |it| it.connections);
    counter("postgres_waits", "Waits in the queue", |it| it.waits);
    counter("postgres_waited_microseconds", "The sum of their lengths", |it| it.waited_us);
    counter("postgres_queue_timeouts", "Those that got no backend in time", |it| it.timeouts);
    let mut counter = |name, help, of| page.counter(name, help, CACHE, caches(of));
    counter("postgres_cache_hits", "Queries answered from this node's memory", |it| it.hits);
    counter(
        "postgres_cache_misses",
        "Responses that were fit to keep and had to be fetched",
        |it| it.misses,
    );
    counter("postgres_cache_invalidations", "Writes that the cache was told of", |it| {
        it.invalidations
    });
    page.gauge(
        "postgres_cache_bytes",
        "The memory of kept responses",
        CACHE,
        caches(|it| it.bytes).map(|(labels, count)| (labels, count as f64)),
    );
}

fn shield(page: &mut MetricsPage, report: &farspan_shield::ShieldStatus) {
    let lists = &report.lists;
    let services = &report.services;
    let xdp = &report.xdp;
    page.gauge(
        "shield_list_prefixes",
        "The prefixes of a block list that are in force",
        ["file"],
        lists.iter().map(|it| ([&*it.file], it.prefixes as f64)),
    );
    page.gauge(
        "shield_list_up",
        "Whether a block list is in force as its file now is",
        ["file"],
        lists.iter().map(|it| ([&*it.file], it.error.is_none().into())),
    );
    page.gauge("shield_bans", "Banned prefixes", [], [([], report.bans as f64)]);
    let rules = services.iter().flat_map(|it| {
        [
            ([&*it.name, "enforce"], it.enforced_rules as f64),
            ([&*it.name, "watch"], it.watched_rules as f64),
        ]
    });
    page.gauge("shield_rules", "Rules against floods", ["service", "mode"], rules);
    page.counter(
        "shield_derived_rules",
        "Rules that this worker has made",
        ["service"],
        services.iter().map(|it| ([&*it.name], it.rules_made)),
    );
    page.gauge(
        "shield_overloaded",
        "Whether a service has a surge that no rule explains",
        ["service"],
        services.iter().map(|it| ([&*it.name], it.overloaded.into())),
    );
    let anomalies = || services.iter().filter_map(|it| Some(([&*it.name], it.anomaly.as_ref()?)));
    page.gauge(
        "shield_anomaly_score",
        "How unusual the last five minutes were",
        ["service"],
        anomalies().map(|(name, it)| (name, it.score)),
    );
    page.gauge(
        "shield_anomaly_alert",
        "Whether that is over its threshold",
        ["service"],
        anomalies().map(|(name, it)| (name, it.alert.into())),
    );
    page.gauge(
        "shield_xdp_up",
        "Whether XDP is attached",
        ["interface"],
        xdp.interfaces.iter().map(|it| ([&*it.name], it.attached.into())),
    );
    page.counter(
        "shield_xdp_dropped_packets",
        "Packets that XDP has dropped",
        ["reason"],
        xdp.dropped.iter().map(|(why, count)| ([&**why], *count)),
    );
}

impl MetricsPage {
    fn gauge<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        keys: [&'static str; N],
        samples: impl IntoIterator<Item = MetricSample<'a, N, f64>>,
    ) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (values, value) in samples {
            let gauge = family.get_or_create_owned(&labels(keys, values));
            gauge.set(value);
            if N == 0 {
                return self.0.register(name, help, gauge);
            }
        }
        self.0.register(name, help, family);
    }

    fn counter<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        keys: [&'static str; N],
        samples: impl IntoIterator<Item = MetricSample<'a, N, u64>>,
    ) {
        let family = Family::<Labels, Counter>::default();
        for (values, value) in samples {
            let counter = family.get_or_create_owned(&labels(keys, values));
            counter.inc_by(value);
            if N == 0 {
                return self.0.register(name, help, counter);
            }
        }
        self.0.register(name, help, family);
    }
}

fn labels<const N: usize>(keys: [&'static str; N], values: [&str; N]) -> Labels {
    keys.into_iter().zip(values.map(String::from)).collect()
}
