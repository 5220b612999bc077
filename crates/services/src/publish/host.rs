//! The side of a claim that has the ports. A holder keeps them open until its flow ends, and a
//! refused claim waits its turn.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use farspan_flow::FarEnd;
use farspan_mesh::{Incoming, Mesh};
use farspan_model::{Ending, NodeName, Party, Plot, Reason};
use farspan_wire::requests::Claim;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::allocation::{Allocation, Denial};
use super::{ClaimStatus, Holding, MAX_CLAIMS, Offers, RELEASE, Reservations, Standing};

/// How long an inherited claim waits for a way to its claimant. An open flow waits as long.
const ABSENCE: Duration = Duration::from_secs(30);
/// A claimant that has a way here has claimed again within this time, if it is going to.
const RECLAIM: Duration = Duration::from_secs(5);

pub struct Host {
    mesh: Arc<Mesh>,
    /// By their order of arrival.
    entries: Mutex<BTreeMap<u64, Entry>>,
    /// [`Self::settle`] is due.
    pub changed: Notify,
}

#[derive(Clone)]
struct Entry {
    node: NodeName,
    claim: Claim,
    standing: watch::Sender<Standing>,
    /// Its flow has ended with a release, which the next round has to note.
    is_released: bool,
    /// It was held on the worker before, and stands in until its claimant has found this one.
    is_inherited: bool,
}

/// What [`Host::settle`] has decided. Claimants hear of it once the ports are open.
pub struct Verdicts(Vec<(watch::Sender<Standing>, Standing)>);

impl Host {
    pub fn new(mesh: &Arc<Mesh>) -> Arc<Self> {
        let host = Arc::new(Self {
            mesh: mesh.clone(),
            entries: Mutex::default(),
            changed: Notify::new(),
        });
        let own = host.clone();
        mesh.serve(move |incoming| _ = tokio::spawn(own.clone().attend(incoming)));
        host
    }

    /// Takes over the claims of `node` that the worker before this one held.
    pub fn inherit(self: &Arc<Self>, node: NodeName, claims: Vec<Claim>) {
        let mut entries = self.entries.lock();
        for claim in claims {
            if !entries.values().any(|entry| entry.node == node && entry.claim == claim) {
                let standing = watch::Sender::new(Standing::Waiting(None));
                let node = node.clone();
                let entry = Entry { node, claim, standing, is_released: false, is_inherited: true };
                push(&mut entries, entry);
            }
        }
        self.changed.notify_one();
        let host = self.clone();
        tokio::spawn(async move {
            if host.mesh.route(&node, ABSENCE).await.is_ok() {
                sleep(RECLAIM).await;
            }
            host.entries.lock().retain(|_, entry| !entry.is_inherited || entry.node != node);
            host.changed.notify_one();
        });
    }

    pub fn has_claims(&self) -> bool {
        !self.entries.lock().is_empty()
    }

    /// Decides who holds what at `now`. `open` says why a holding cannot be had, if so.
    pub fn settle(
        &self,
        offers: &Offers<'_>,
        reservations: &mut Reservations,
        now: SystemTime,
        mut open: impl FnMut(&Holding) -> Result<(), String>,
    ) -> (Vec<Holding>, Verdicts) {
        let mut all = self.entries.lock();
        let (released, mut entries): (Vec<_>, Vec<_>) =
            all.values().cloned().partition(|entry| entry.is_released);
        all.retain(|_, entry| !entry.is_released);
        drop(all);
        released.iter().for_each(|entry| reservations.release(&entry.node, &entry.claim.plot, now));
        reservations.expire(now);
        entries.sort_by_cached_key(|it| !matches!(*it.standing.borrow(), Standing::Held { .. }));

        let public_host = self.public_host();
        let held = |plot: &Plot| match plot.host() {
            Some(host) => {
                Standing::Held { address: offers.url(host), error: offers.certificate_error(host) }
            }
            None => Standing::Held { address: format!("{public_host}:{plot}"), error: None },
        };
        let mut allocation = Allocation::new(offers, reservations, now);
        let mut verdicts = Vec::new();
        for Entry { node, claim, standing, .. } in entries {
            match allocation.grant(&node, &claim, &mut open) {
                Ok(()) => verdicts.push((standing, held(&claim.plot))),
                Err(Denial::Refused(why)) => verdicts.push((standing, Standing::Refused(why))),
                Err(Denial::Deferred) => {}
            }
        }
        (allocation.into_holdings(), Verdicts(verdicts))
    }

    pub fn status(&self) -> Vec<ClaimStatus> {
        let entries = self.entries.lock();
        let open = entries.values().filter(|entry| !entry.is_released);
        open.map(|it| ClaimStatus::new(&it.node, &it.claim, it.standing.borrow().clone())).collect()
    }

    /// What clients of a claimed port call this node.
    fn public_host(&self) -> String {
        let addresses = self.mesh.settings().addresses;
        let address = addresses.iter().find(|it| it.web.is_none()).or(addresses.first());
        let authority = address.map(|it| it.authority.to_string()).unwrap_or_default();
        authority.rsplit_once(':').map_or(self.mesh.name().as_str(), |(host, _)| host).into()
    }

    async fn attend(
        self: Arc<Self>,
        Incoming { entry: node, request: claim, channel, .. }: Incoming<Claim>,
    ) {
        let (standing, mut news) = watch::channel(Standing::Waiting(None));
        let number = {
            let mut entries = self.entries.lock();
            // The service may have changed meanwhile, so its claim replaces any that is in its way.
            entries.retain(|_, entry| {
                let is_replaced = entry.node == node
                    && entry.claim.plot.overlaps(&claim.plot)
                    && entry.claim.protocols.iter().any(|it| claim.protocols.contains(it));
                !entry.is_inherited || !is_replaced
            });
            if entries.values().filter(|entry| entry.node == node).count() == MAX_CLAIMS {
                return channel
                    .close(&Ending::new(Reason::FlowLimit, Party::Node).because(format_args!(
                        "a node has at most {MAX_CLAIMS} claims on another"
                    )));
            }
            let entry = Entry { node, claim, standing, is_released: false, is_inherited: false };
            push(&mut entries, entry)
        };
        self.changed.notify_one();
        channel.confirm();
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

impl Verdicts {
    pub fn announce(self) {
        for (standing, verdict) in self.0 {
            standing.send_if_modified(|old| std::mem::replace(old, verdict.clone()) != verdict);
        }
    }
}
