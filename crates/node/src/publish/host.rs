//! The side of a claim that has the ports. A holder keeps them open until its flow ends, and a
//! refused claim waits its turn.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use farspan_flow::{Channel, EarlyData};
use farspan_mesh::proto::requests::ClaimRequest;
use farspan_mesh::{IncomingFlow, Mesh};
use farspan_model::{ClaimResource, CloseCode, CloseReason, NodeName, Party};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::allocation::{ClaimAllocator, ClaimDenial};
use super::{ClaimReply, ClaimStatus, GrantedClaim, MAX_CLAIMS, Offers, RELEASE, Reservations};

/// How long an inherited claim waits for a way to its claimant. An open flow waits as long.
const CLAIMANT_TIMEOUT: Duration = Duration::from_secs(30);
/// A claimant that has a way here has claimed again within this time, if it is going to.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ClaimServer {
    mesh: Arc<Mesh>,
    /// By their order of arrival.
    entries: Mutex<BTreeMap<u64, Entry>>,
    /// [`Self::settle`] is due.
    pub changed: Notify,
}

#[derive(Clone)]
struct Entry {
    node: NodeName,
    claim: ClaimRequest,
    state: watch::Sender<ClaimReply>,
    /// Its flow has ended with a release, which the next round has to note.
    is_released: bool,
    /// It was held on the worker before, and stands in until its claimant has found this one.
    is_inherited: bool,
}

/// What [`ClaimServer::settle`] has decided. Claimants hear of it once the ports are open.
pub struct ClaimDecisions(Vec<(watch::Sender<ClaimReply>, ClaimReply)>);

impl ClaimServer {
    pub fn new(mesh: &Arc<Mesh>) -> Arc<Self> {
        let host = Arc::new(Self {
            mesh: mesh.clone(),
            entries: Mutex::default(),
            changed: Notify::new(),
        });
        let own = host.clone();
        mesh.serve(move |incoming| _ = tokio::spawn(own.clone().serve_claim(incoming)));
        host
    }

    /// Takes over the claims of `node` that the worker before this one held.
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
        let host = self.clone();
        tokio::spawn(async move {
            if host.mesh.route(&node, CLAIMANT_TIMEOUT).await.is_ok() {
                sleep(RECLAIM_TIMEOUT).await;
            }
            host.entries.lock().retain(|_, entry| !entry.is_inherited || entry.node != node);
            host.changed.notify_one();
        });
    }

    pub fn has_claims(&self) -> bool {
        !self.entries.lock().is_empty()
    }

    /// Decides who holds what at `now`. `open` says why a holding cannot be had, if so.
    pub fn allocate(
        &self,
        offers: &Offers<'_>,
        reservations: &mut Reservations,
        now: SystemTime,
        mut open: impl FnMut(&GrantedClaim) -> Result<(), String>,
    ) -> (Vec<GrantedClaim>, ClaimDecisions) {
        let mut all = self.entries.lock();
        let (released, mut entries): (Vec<_>, Vec<_>) =
            all.values().cloned().partition(|entry| entry.is_released);
        all.retain(|_, entry| !entry.is_released);
        drop(all);
        released
            .iter()
            .for_each(|entry| reservations.release(&entry.node, &entry.claim.resource, now));
        reservations.expire(now);
        entries.sort_by_cached_key(|it| !matches!(*it.state.borrow(), ClaimReply::Held { .. }));

        let public_host = self.public_host();
        let held = |resource: &ClaimResource| match resource.host() {
            Some(host) => ClaimReply::Held {
                address: offers.url(host),
                error: offers.certificate_error(host),
            },
            None => ClaimReply::Held { address: format!("{public_host}:{resource}"), error: None },
        };
        let mut allocation = ClaimAllocator::new(offers, reservations, now);
        let mut verdicts = Vec::new();
        for Entry { node, claim, state, .. } in entries {
            match allocation.grant(&node, &claim, &mut open) {
                Ok(()) => verdicts.push((state, held(&claim.resource))),
                Err(ClaimDenial::Refused(why)) => verdicts.push((state, ClaimReply::Refused(why))),
                Err(ClaimDenial::Deferred) => {}
            }
        }
        (allocation.into_granted(), ClaimDecisions(verdicts))
    }

    pub fn status(&self) -> Vec<ClaimStatus> {
        let entries = self.entries.lock();
        let open = entries.values().filter(|entry| !entry.is_released);
        open.map(|it| ClaimStatus::new(&it.node, &it.claim, it.state.borrow().clone())).collect()
    }

    /// What clients of a claimed port call this node.
    fn public_host(&self) -> String {
        let addresses = self.mesh.settings().addresses;
        let address = addresses.iter().find(|it| it.websocket.is_none()).or(addresses.first());
        let authority = address.map(|it| it.authority.to_string()).unwrap_or_default();
        authority.rsplit_once(':').map_or(self.mesh.name().as_str(), |(host, _)| host).into()
    }

    async fn serve_claim(
        self: Arc<Self>,
        IncomingFlow { entry: node, request: claim, channel, .. }: IncomingFlow<ClaimRequest>,
    ) {
        let (state, mut news) = watch::channel(ClaimReply::Waiting(None));
        let number = {
            let mut entries = self.entries.lock();
            // The service may have changed meanwhile, so its claim replaces any that is in its way.
            entries.retain(|_, entry| {
                let is_replaced = entry.node == node
                    && entry.claim.resource.overlaps(&claim.resource)
                    && entry.claim.protocols.iter().any(|it| claim.protocols.contains(it));
                !entry.is_inherited || !is_replaced
            });
            if entries.values().filter(|entry| entry.node == node).count() == MAX_CLAIMS {
                return channel.close(
                    &CloseReason::new(CloseCode::FlowLimit, Party::Node).with_detail(format_args!(
                        "a node has at most {MAX_CLAIMS} claims on another"
                    )),
                );
            }
            let entry = Entry { node, claim, state, is_released: false, is_inherited: false };
            push(&mut entries, entry)
        };
        self.changed.notify_one();
        channel.confirm_connected();
        let (mut reader, mut writer) = tokio::io::split(channel.into_io());
        let tell = async {
            while news.changed().await.is_ok() {
                let line = news.borrow_and_update().to_line().unwrap_or_default();
                writer.write_all(line.as_bytes()).await?;
            }
            std::io::Result::Ok(())
        };
        let is_released = tokio::select! {
            biased;
            byte = reader.read_u8() => byte.is_ok_and(|byte| byte == RELEASE),
            _ = tell => false,
        };
        let mut entries = self.entries.lock();
        match entries.get_mut(&number) {
            Some(entry) if is_released => entry.is_released = true,
            _ => _ = entries.remove(&number),
        }
        self.changed.notify_one();
    }
}

/// Adds `entry` as the latest, and returns its number.
fn push(entries: &mut BTreeMap<u64, Entry>, entry: Entry) -> u64 {
    let number = entries.last_key_value().map_or(0, |(last, _)| last + 1);
    entries.insert(number, entry);
    number
}

impl ClaimDecisions {
    pub fn send(self) {
        for (standing, verdict) in self.0 {
            standing.send_if_modified(|old| std::mem::replace(old, verdict.clone()) != verdict);
        }
    }
}
