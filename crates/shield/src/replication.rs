//! Replicates bans and rules across the mesh. A node subscribes to each node in its `accept_from`,
//! which publishes all of its own bans or all of its own rules whenever they change. Nothing is
//! forwarded, so a node speaks only for itself.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use farspan_flow::{Channel, EarlyData};
use farspan_mesh::proto::requests::ShieldRulesRequest;
use farspan_mesh::{IncomingFlow, Mesh, MeshChannel};
use farspan_model::{CloseCode, NodeName, Party, Protocol, printable};
use farspan_net::CONNECT_TIMEOUT;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::sleep;
use tracing::warn;

use crate::lifecycle::POLL_INTERVAL;
use crate::proto::flood::is_specific;
use crate::rule::{self, RuleKind};
use crate::rule_table::{MAX_BANS, MAX_RULES};
use crate::{Shield, ShieldRule, bans};

/// This is twice the size of an update with [`MAX_BANS`] bans.
const MAX_LINE: u64 = 8 << 20;
const MAX_SUBSCRIBERS: usize = 4096;
const MAX_REASON_LEN: usize = 300;
/// Another node's rule or ban expires after at most this long, unless it is published again.
const MAX_RULE_TTL: Duration = Duration::from_secs(24 * 3600);
const MAX_BAN_TTL: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

/// One line of the protocol. Its times are by the sender's clock, which reads `now`.
#[derive(Serialize, Deserialize)]
struct RuleUpdate<T> {
    #[serde(with = "rule::time")]
    now: SystemTime,
    /// `bans` or `rules`. An update of any other kind is skipped.
    kind: String,
    all: Vec<T>,
}

/// The latest update from each node that is not yet in the table. Applying them costs as much for
/// one node as for all, and during a flood all nodes publish at once.
#[derive(Default)]
struct PendingUpdates {
    bans: Mutex<HashMap<NodeName, Vec<ShieldRule>>>,
    rules: Mutex<HashMap<NodeName, Vec<ShieldRule>>>,
    ready: Notify,
}

pub(crate) fn start(shield: &Arc<Shield>, mesh: Arc<Mesh>) {
    let weak = Arc::downgrade(shield);
    let runtime = Handle::current();
    let permits = Arc::new(Semaphore::new(MAX_SUBSCRIBERS));
    mesh.serve(move |IncomingFlow { request: ShieldRulesRequest, channel, .. }| {
        match (weak.upgrade(), permits.clone().try_acquire_owned()) {
            (Some(shield), Ok(permit)) => {
                _ = runtime.spawn(async move { (publish(&shield, channel).await, permit) })
            }
            _ => channel.close(&CloseCode::FlowLimit.by(Party::Node)),
        }
    });
    tokio::spawn(manage_subscriptions(shield.clone(), mesh));
}

async fn publish(shield: &Shield, channel: MeshChannel) -> Result<()> {
    channel.confirm_connected();
    let (mut reader, mut writer) = tokio::io::split(channel.into_io());
    let write = async {
        let mut changes = shield.changes();
        let mut published = [None, None];
        loop {
            for (kind, published) in
                [RuleKind::Ban, RuleKind::Flood].into_iter().zip(&mut published)
            {
                let entries: Vec<_> =
                    shield.table.lock().by_node(&shield.node, kind).cloned().collect();
                let summary =
                    entries.iter().map(|entry| (entry.rule.id, entry.rule.expires, entry.state));
                if published.replace(summary.collect::<Vec<_>>()) != *published {
                    let update = RuleUpdate {
                        now: rule::now(),
                        kind: if kind == RuleKind::Ban { "bans" } else { "rules" }.into(),
                        all: entries.iter().map(|entry| entry.for_report()).collect(),
                    };
                    writer.write_all((serde_json::to_string(&update)? + "\n").as_bytes()).await?;
                }
            }
            // A script that bans in a loop must not cause an update for each ban.
            sleep(POLL_INTERVAL / 5).await;
            changes.changed().await?;
        }
    };
    tokio::select! { failure = write => failure, _ = reader.read_u8() => Ok(()) }
}

async fn manage_subscriptions(shield: Arc<Shield>, mesh: Arc<Mesh>) {
    let mut tasks = JoinSet::new();
    let mut subscriptions = HashMap::<NodeName, AbortHandle>::new();
    let pending = Arc::new(PendingUpdates::default());
    tasks.spawn(apply_loop(shield.clone(), pending.clone()));
    while !shield.is_retired() {
        let everyone =
            || mesh.nodes().into_iter().filter_map(|node| node.name.parse().ok()).collect();
        let wanted = HashSet::<NodeName>::from_iter(
            shield.config().accept_from.clone().unwrap_or_else(everyone),
        );
        for (name, task) in subscriptions.extract_if(|name, _| !wanted.contains(name)) {
            task.abort();
            shield.peer_errors.lock().remove(name.as_str());
        }
        for name in wanted.into_iter().filter(|name| *name != shield.node) {
            subscriptions.entry(name).or_insert_with_key(|name| {
                let task =
                    subscribe_loop(shield.clone(), mesh.clone(), name.clone(), pending.clone());
                tasks.spawn(task)
            });
        }
        while tasks.try_join_next().is_some() {}
        sleep(POLL_INTERVAL).await;
    }
}

async fn apply_loop(shield: Arc<Shield>, pending: Arc<PendingUpdates>) {
    loop {
        pending.ready.notified().await;
        let start = Instant::now();
        let bans = std::mem::take(&mut *pending.bans.lock());
        let rules = std::mem::take(&mut *pending.rules.lock());
        if !rules.is_empty() {
            let outdated = |old: &ShieldRule| !old.is_ban() && rules.contains_key(&old.node);
            shield.edit(|table| table.replace(outdated, rules.values().flatten().cloned()));
        }
        let replace = |all: &mut Vec<ShieldRule>| {
            all.retain(|ban| !bans.contains_key(&ban.node));
            all.extend(bans.values().flatten().cloned());
            Ok(())
        };
        if !bans.is_empty()
            && let Err(error) = shield.update_bans(replace).await
        {
            warn!("cannot take the bans of other nodes: {error:#}");
        }
        // Applying updates takes at most a quarter of this thread's time, however many arrive.
        sleep(start.elapsed() * 3).await;
    }
}

async fn subscribe_loop(
    shield: Arc<Shield>,
    mesh: Arc<Mesh>,
    name: NodeName,
    pending: Arc<PendingUpdates>,
) {
    loop {
        if let Err(error) = subscribe(&shield, &mesh, &name, &pending).await {
            shield.peer_errors.lock().insert(name.to_string(), printable(&format!("{error:#}")));
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns `Ok` when the other node's worker drains, so that its successor is subscribed to.
async fn subscribe(
    shield: &Shield,
    mesh: &Mesh,
    name: &NodeName,
    pending: &PendingUpdates,
) -> Result<()> {
    let channel = mesh.open(name, Protocol::Tcp, &ShieldRulesRequest, CONNECT_TIMEOUT).await?;
    let mut draining = std::pin::pin!(channel.peer_draining());
    let mut stream = BufReader::new(channel.into_io());
    loop {
        let mut line = String::new();
        let mut rest = (&mut stream).take(MAX_LINE);
        tokio::select! { biased; () = &mut draining => return Ok(()), read = rest.read_line(&mut line) => read? };
        let RuleUpdate::<Value> { now, kind, all } = serde_json::from_str(&line)
            .context("it has hung up, or says what this node cannot read")?;
        shield.peer_errors.lock().remove(name.as_str());
        let rules = all
            .into_iter()
            .filter_map(|rule| import_rule(serde_json::from_value(rule).ok()?, name, now));
        let (updates, rules) = match &*kind {
            "bans" => (&pending.bans, rules.filter(ShieldRule::is_ban).take(MAX_BANS).collect()),
            "rules" => {
                (&pending.rules, rules.filter(|rule| !rule.is_ban()).take(MAX_RULES).collect())
            }
            _ => continue,
        };
        updates.lock().insert(name.clone(), rules);
        pending.ready.notify_one();
    }
}

/// Converts `rule` to this node's clock. Returns `None` if it is wider than any rule that a node
/// makes.
fn import_rule(rule: ShieldRule, from: &NodeName, their_now: SystemTime) -> Option<ShieldRule> {
    let (is_valid, max_ttl) = match (&rule.service, rule.stage) {
        (None, None) => (rule.signature.as_prefix().is_some_and(bans::is_bannable), MAX_BAN_TTL),
        (Some(service), Some(stage)) => {
            (is_specific(stage, &rule.signature) && **service == printable(service), MAX_RULE_TTL)
        }
        _ => return None,
    };
    let now = rule::now();
    let why = printable(&rule.why).chars().take(MAX_REASON_LEN).collect();
    let created = now.checked_sub(their_now.duration_since(rule.created).unwrap_or_default())?;
    let expires = now + rule.expires.duration_since(their_now).ok()?.min(max_ttl);
    is_valid.then(|| ShieldRule { node: from.clone(), why, created, expires, ..rule })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_speaks_for_itself_by_its_own_clock_and_cannot_shut_everyone_out() {
        let their_now = humantime::parse_rfc3339("2001-01-01T00:00:00Z").unwrap();
        let import = |stage: Option<&str>, signature| {
            let rule = json!({
                "id": "1", "node": "other", "service": stage.map(|_| "web"), "stage": stage, "signature": signature, "why": "\u{1b}[2J",
                "enforced": true, "matched": 0, "created": "2001-01-01T00:00:00Z", "expires": "2001-01-01T00:01:00Z",
            });
            import_rule(serde_json::from_value(rule).unwrap(), &"ams".parse().unwrap(), their_now)
        };
        let ban = import(None, json!({ "client": "192.0.2.0/24" })).unwrap();
        assert!(ban.node.as_str() == "ams" && !ban.why.contains('\u{1b}'));
        assert_eq!(
            ban.expires.duration_since(SystemTime::now()).unwrap().as_secs_f64().round(),
            60.0
        );
        for (stage, signature) in [
            (None, json!({ "client": "0.0.0.0/0" })),
            (None, json!({})),
            (Some("connection"), json!({})),
            (Some("connection"), json!({ "client": "10.0.0.0/8" })),
            (Some("hello"), json!({ "sni": "a.test" })),
            (Some("datagram"), json!({ "client": "192.0.2.1/32", "size": 5 })),
        ] {
            assert!(import(stage, signature.clone()).is_none(), "{signature}");
        }
    }
}
