//! The claim server, which runs on the node that has the ports. It queues the claims of other nodes
//! and sends each its answer. A claim lasts until its flow ends, so a refused claim is granted once
//! the cause has gone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use farspan_flow::{Channel, EarlyData};
use farspan_mesh::proto::requests::ClaimRequest;
use farspan_mesh::{IncomingFlow, Mesh};
use farspan_model::{ClaimResource, CloseCode, NodeName, Party};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::allocation::{ClaimAllocator, ClaimDenial};
use super::{ClaimReply, ClaimStatus, GrantedClaim, MAX_CLAIMS, Offers, RELEASE, Reservations};

/// How long an inherited claim waits for a route to its claimant. An open flow waits as long.
const CLAIMANT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a reachable claimant has to renew an inherited claim.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ClaimServer {
    mesh: Arc<Mesh>,
    /// The claims, keyed by their order of arrival.
    entries: Mutex<BTreeMap<u64, Entry>>,
    /// Notified when [`Self::allocate`] should run again.
    pub changed: Notify,
}

#[derive(Clone)]
struct Entry {
    node: NodeName,
    claim: ClaimRequest,
    state: watch::Sender<ClaimReply>,
    /// Whether the claimant has released the claim. The next allocation ends its reservation.
    is_released: bool,
    /// Whether the previous worker held the claim. The entry keeps the port open until the claimant
    /// reaches this worker.
    is_inherited: bool,
}

/// The replies of one allocation. The caller sends them once the granted ports are open.
pub struct ClaimDecisions(Vec<Decision>);

struct Decision {
    claimant: watch::Sender<ClaimReply>,
    reply: ClaimReply,
}

impl ClaimServer {
    pub fn new(mesh: &Arc<Mesh>) -> Arc<Self> {
        let server = Arc::new(Self {
            mesh: mesh.clone(),
            entries: Mutex::default(),
            changed: Notify::new(),
        });
        let handler = server.clone();
        mesh.serve(move |incoming| _ = tokio::spawn(handler.clone().serve_claim(incoming)));
        server
    }

    /// Takes over the claims of `node` that the previous worker held.
    pub fn inherit(self: &Arc<Self>, node: NodeName, claims: Vec<ClaimRequest>) {
        let mut entries = self.entries.lock();
        for claim in claims {
            if !entries.values().any(|entry| entry.node == node && entry.claim == claim) {
                let state = watch::Sender::new(ClaimReply::Waiting(None));
                let node = node.clone();
                let entry = Entry { node, claim, state, is_released: false, is_inherited: true };
                push(&mut entries, entry);
            }
        }
        self.changed.notify_one();
        let server = self.clone();
        tokio::spawn(async move {
            if server.mesh.route(&node, CLAIMANT_TIMEOUT).await.is_ok() {
                sleep(RECLAIM_TIMEOUT).await;
            }
            server.entries.lock().retain(|_, entry| !entry.is_inherited || entry.node != node);
            server.changed.notify_one();
        });
    }

    pub fn has_claims(&self) -> bool {
        !self.entries.lock().is_empty()
    }

    /// Grants or refuses every claim. Claims that are held come first, and then the oldest. `open`
    /// tries to bind a new grant, and its error refuses that claim.
    pub fn allocate(
        &self,
        offers: &Offers<'_>,
        reservations: &mut Reservations,
        now: SystemTime,
        mut open: impl FnMut(&GrantedClaim) -> Result<(), String>,
    ) -> (Vec<GrantedClaim>, ClaimDecisions) {
        let mut entries = Vec::new();
        self.entries.lock().retain(|_, entry| {
            entries.push(entry.clone());
            !entry.is_released
        });
        for entry in entries.extract_if(.., |entry| entry.is_released) {
            reservations.release(&entry.node, &entry.claim.resource, now);
        }
        reservations.expire(now);
        entries
            .sort_by_cached_key(|entry| !matches!(*entry.state.borrow(), ClaimReply::Held { .. }));

        let public_host = self.public_host();
        let held = |resource: &ClaimResource| match resource.host() {
            Some(host) => ClaimReply::Held {
                address: offers.url(host),
                error: offers.certificate_error(host),
            },
            None => ClaimReply::Held { address: format!("{public_host}:{resource}"), error: None },
        };
        let mut allocator = ClaimAllocator::new(offers, reservations, now);
        let mut decisions = Vec::new();
        for Entry { node, claim, state, .. } in entries {
            let reply = match allocator.grant(&node, &claim, &mut open) {
                Ok(()) => held(&claim.resource),
                Err(ClaimDenial::Refused(why)) => ClaimReply::Refused(why),
                Err(ClaimDenial::Deferred) => continue,
            };
            decisions.push(Decision { claimant: state, reply });
        }
        (allocator.into_granted(), ClaimDecisions(decisions))
    }

    pub fn status(&self) -> Vec<ClaimStatus> {
        let entries = self.entries.lock();
        let open = entries.values().filter(|entry| !entry.is_released);
        open.map(|entry| ClaimStatus::new(&entry.node, &entry.claim, entry.state.borrow().clone()))
            .collect()
    }

    /// The host name or address under which clients reach this node.
    fn public_host(&self) -> String {
        let addresses = self.mesh.settings().addresses;
        let address =
            addresses.iter().find(|address| address.websocket.is_none()).or(addresses.first());
        let authority = address.map(|address| address.authority.to_string()).unwrap_or_default();
        authority.rsplit_once(':').map_or(self.mesh.name().as_str(), |(host, _)| host).into()
    }

    /// Queues one claim, and sends it each new reply until its flow ends.
    async fn serve_claim(self: Arc<Self>, incoming: IncomingFlow<ClaimRequest>) {
        let IncomingFlow { entry: node, request: claim, channel, .. } = incoming;
        let (state, mut replies) = watch::channel(ClaimReply::Waiting(None));
        let key = {
            let mut entries = self.entries.lock();
            // The service may have changed during the upgrade, so a claim replaces every inherited
            // claim of the same node that it overlaps.
            entries.retain(|_, entry| {
                let is_replaced = entry.node == node
                    && entry.claim.resource.overlaps(&claim.resource)
                    && entry
                        .claim
                        .protocols
                        .iter()
                        .any(|protocol| claim.protocols.contains(protocol));
                !entry.is_inherited || !is_replaced
            });
            if entries.values().filter(|entry| entry.node == node).count() == MAX_CLAIMS {
                let why = format_args!("a node has at most {MAX_CLAIMS} claims on another");
                let reason = CloseCode::FlowLimit.by(Party::Node).with_detail(why);
                return channel.close(&reason);
            }
            let entry = Entry { node, claim, state, is_released: false, is_inherited: false };
            push(&mut entries, entry)
        };
        self.changed.notify_one();
        channel.confirm_connected();
        let (mut reader, mut writer) = tokio::io::split(channel.into_io());
        let send_replies = async {
            while replies.changed().await.is_ok() {
                let line = replies.borrow_and_update().to_line().unwrap_or_default();
                writer.write_all(line.as_bytes()).await?;
            }
            std::io::Result::Ok(())
        };
        let is_released = tokio::select! {
            biased;
            byte = reader.read_u8() => byte.is_ok_and(|byte| byte == RELEASE),
            _ = send_replies => false,
        };
        let mut entries = self.entries.lock();
        match entries.get_mut(&key) {
            Some(entry) if is_released => entry.is_released = true,
            _ => _ = entries.remove(&key),
        }
        self.changed.notify_one();
    }
}

/// Adds `entry` to the end of the queue, and returns its key.
fn push(entries: &mut BTreeMap<u64, Entry>, entry: Entry) -> u64 {
    let key = entries.last_key_value().map_or(0, |(last, _)| last + 1);
    entries.insert(key, entry);
    key
}

impl ClaimDecisions {
    pub fn send(self) {
        for Decision { claimant, reply } in self.0 {
            claimant.send_if_modified(|old| std::mem::replace(old, reply.clone()) != reply);
        }
    }
}
