//! Records which node each claimed port and host name belongs to. A reservation outlasts the
//! claim's flow and this process, so that a node's clients never reach another node while it
//! restarts.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use farspan_model::units::unix_seconds;
use farspan_model::{ClaimResource, NodeName, Protocol};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::MAX_CLAIMS;

const FILE: &str = "claims.json";
/// How long an unused reservation lasts. A machine may be off for a long holiday.
const LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// How long a reservation outlasts its release. A reload that changes a claim releases the old one
/// and makes the new one together, and no other node must get between the two.
const RELEASE_DELAY: Duration = Duration::from_secs(2);
/// A reservation in use is extended, and so written to disk, at most this often.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Reservations {
    path: PathBuf,
    expiries: HashMap<Reservation, SystemTime>,
    is_dirty: bool,
    /// Whether the last save failed, which is logged only once.
    has_warned: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Reservation {
    pub node: NodeName,
    pub resource: ClaimResource,
    pub protocols: &'static [Protocol],
}

#[derive(Serialize, Deserialize)]
struct ReservationsFile {
    claims: Vec<StoredReservation>,
}

#[derive(Serialize, Deserialize)]
struct StoredReservation {
    node: String,
    /// The ports or the host name.
    on: String,
    tcp: bool,
    udp: bool,
    /// The expiry, in seconds since 1970.
    expires: u64,
}

impl Reservations {
    /// A file that cannot be read must not keep every node from publishing, so it counts as empty.
    pub fn load(state_dir: &Path) -> Self {
        let path = state_dir.join(FILE);
        let expiries = read(&path).unwrap_or_else(|error| {
            warn!("published ports and names go to the first node that claims them: {error:#}");
            HashMap::new()
        });
        Self { path, expiries, ..Self::default() }
    }

    /// Writes the file if anything has changed. After a failure, the next call tries again.
    pub async fn save(&mut self) {
        if !self.is_dirty {
            return;
        }
        let stored =
            ReservationsFile { claims: self.expiries.iter().map(StoredReservation::new).collect() };
        let path = self.path.clone();
        let written =
            tokio::task::spawn_blocking(move || farspan_state::write_json(&path, &stored));
        let error = written.await.unwrap_or_else(|error| Err(error.into())).err();
        if let Some(error) = error.as_ref().filter(|_| !self.has_warned) {
            warn!("a restart would forget whose the published ports and names are: {error:#}");
        }
        self.is_dirty = error.is_some();
        self.has_warned = error.is_some();
    }

    /// The time until the first reservation expires.
    pub fn next_expiry(&self, now: SystemTime) -> Option<Duration> {
        let first = self.expiries.values().min()?;
        Some(first.duration_since(now).unwrap_or_default())
    }

    pub(super) fn contains(&self, reservation: &Reservation) -> bool {
        self.expiries.contains_key(reservation)
    }

    /// The reservations of other nodes that overlap `wanted`, or are its parent or subdomain.
    pub(super) fn conflicts(&self, wanted: &Reservation) -> impl Iterator<Item = &Reservation> {
        self.expiries.keys().filter(move |other| {
            other.node != wanted.node
                && (other.overlaps(wanted)
                    || other.is_subdomain_of(wanted)
                    || wanted.is_subdomain_of(other))
        })
    }

    /// When `reservation` expires, unless it has been released.
    pub(super) fn expires_at(
        &self,
        reservation: &Reservation,
        now: SystemTime,
    ) -> Option<SystemTime> {
        self.expiries.get(reservation).copied().filter(|&expiry| expiry > now + RELEASE_DELAY)
    }

    /// Notes that `reservation` is in use at `now`.
    pub(super) fn renew(&mut self, reservation: &Reservation, now: SystemTime) {
        match self.expiries.get(reservation) {
            Some(&expiry) if expiry + RENEWAL_INTERVAL > now + LIFETIME => return,
            Some(_) => {}
            None => self.evict_oldest(&reservation.node),
        }
        self.expiries.insert(reservation.clone(), now + LIFETIME);
        self.is_dirty = true;
    }

    /// Releases every reservation of `node` that overlaps `resource`, for any protocol.
    pub(super) fn release(&mut self, node: &NodeName, resource: &ClaimResource, now: SystemTime) {
        for (reservation, expiry) in &mut self.expiries {
            if reservation.node == *node && reservation.resource.overlaps(resource) {
                *expiry = (now + RELEASE_DELAY).min(*expiry);
                self.is_dirty = true;
            }
        }
    }

    pub(super) fn remove(&mut self, reservation: &Reservation) {
        self.is_dirty |= self.expiries.remove(reservation).is_some();
    }

    pub(super) fn expire(&mut self, now: SystemTime) {
        self.is_dirty |= self.expiries.extract_if(|_, expiry| *expiry <= now).count() > 0;
    }

    /// Removes the least recently used reservation of `node`, if the node is at its limit.
    fn evict_oldest(&mut self, node: &NodeName) {
        let of_node = || self.expiries.iter().filter(|(reservation, _)| reservation.node == *node);
        if of_node().count() >= 2 * MAX_CLAIMS
            && let Some((oldest, _)) = of_node().min_by_key(|(_, expiry)| **expiry)
        {
            self.remove(&oldest.clone());
        }
    }
}

impl Reservation {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.resource.overlaps(&other.resource)
            && self.protocols.iter().any(|protocol| other.protocols.contains(protocol))
    }

    /// Whether this host name is a subdomain of the one in `other`, and so receives its cookies.
    pub fn is_subdomain_of(&self, other: &Self) -> bool {
        let hosts = self.resource.host().zip(other.resource.host());
        hosts
            .and_then(|(host, parent)| host.strip_suffix(&**parent))
            .is_some_and(|prefix| prefix.ends_with('.'))
    }
}

impl StoredReservation {
    fn new((reservation, expiry): (&Reservation, &SystemTime)) -> Self {
        Self {
            node: reservation.node.to_string(),
            on: reservation.resource.to_string(),
            tcp: reservation.protocols.contains(&Protocol::Tcp),
            udp: reservation.protocols.contains(&Protocol::Udp),
            expires: unix_seconds(*expiry),
        }
    }

    fn parse(&self) -> Option<(Reservation, SystemTime)> {
        let protocols = match (self.tcp, self.udp) {
            (true, true) => Protocol::TCP_AND_UDP,
            (true, false) => &[Protocol::Tcp],
            (false, true) => &[Protocol::Udp],
            (false, false) => return None,
        };
        let node = self.node.parse().ok()?;
        let resource = self.on.parse().ok()?;
        let expiry = UNIX_EPOCH.checked_add(Duration::from_secs(self.expires))?;
        Some((Reservation { node, resource, protocols }, expiry.min(SystemTime::now() + LIFETIME)))
    }
}

fn read(path: &Path) -> Result<HashMap<Reservation, SystemTime>> {
    let stored: Option<ReservationsFile> = farspan_state::read_json(path)?;
    let all = stored.iter().flat_map(|stored| &stored.claims).map(StoredReservation::parse);
    all.collect::<Option<_>>().with_context(|| farspan_state::corrupt_message(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tcp(node: &str, resource: &str) -> Reservation {
        let node = node.parse().unwrap();
        Reservation { node, resource: resource.parse().unwrap(), protocols: &[Protocol::Tcp] }
    }

    #[test]
    fn a_reservation_ends_when_it_is_released_or_long_unused() {
        let mut all = Reservations::default();
        let [used, unused, released] = ["1", "2", "3-5"].map(|ports| tcp("a", ports));
        [&used, &unused, &released].iter().for_each(|entry| all.renew(entry, UNIX_EPOCH));
        all.release(&"b".parse().unwrap(), &unused.resource, UNIX_EPOCH);
        all.release(&released.node, &"4".parse().unwrap(), UNIX_EPOCH);
        assert_eq!(all.next_expiry(UNIX_EPOCH), Some(RELEASE_DELAY));

        all.renew(&used, UNIX_EPOCH + LIFETIME / 2);
        all.expire(UNIX_EPOCH + LIFETIME / 2);
        assert_eq!(
            [&used, &unused, &released].map(|entry| all.contains(entry)),
            [true, true, false]
        );
        all.expire(UNIX_EPOCH + LIFETIME);
        assert_eq!([&used, &unused].map(|entry| all.contains(entry)), [true, false]);
    }

    #[test]
    fn a_node_that_reserves_without_end_loses_only_its_own_oldest() {
        let mut all = Reservations::default();
        all.renew(&tcp("b", "9999"), UNIX_EPOCH);
        for port in 1..=2 * MAX_CLAIMS as u64 + 1 {
            all.renew(&tcp("a", &port.to_string()), UNIX_EPOCH + Duration::from_secs(port));
        }
        let kept =
            [tcp("b", "9999"), tcp("a", "1"), tcp("a", "2")].map(|entry| all.contains(&entry));
        assert_eq!(kept, [true, false, true]);
    }
}
