//! `@auto`. Each exit is asked to connect to the target now and then, and the time from asking to
//! its word that it has connected is that of the whole path. The quickest gets the flows.
//! A pool belongs beside its database, so for one only the exit's own part of that time counts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_logic::routing::{Cost, cost, is_clear_gain};
use farspan_model::{Ending, Party, Protocol, Reason};
use farspan_transport::Dialing;
use farspan_wire::requests::Measure;
use futures_util::future::join_all;
use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::Targets;
use super::pool::Place;
use crate::kind::{Kind, Tcp, Udp};
use crate::route::{Errand, connected};

/// The pause between two rounds doubles between these, since paths settle soon after a start.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(3);

/// An exit's last two times. The better counts, so that one lost packet changes nothing.
struct Timed {
    key: u64,
    place: Arc<Place>,
    costs: [Cost; 2],
}

impl Targets {
    pub(super) async fn time_exits_for_ever(self: Arc<Self>) {
        let (mut earlier, mut pause) = (HashMap::new(), FIRST_PAUSE);
        loop {
            let places = self.pool.places().into_iter().filter(|(_, place)| place.is_auto);
            let timed = join_all(places.map(async |(key, place): (u64, Arc<Place>)| {
                let time = match self.service.protocols {
                    _ if self.service.postgres().is_some() => {
                        timeout(PATIENCE, self.time_last_leg(&place)).await
                    }
                    [Protocol::Udp] => timeout(PATIENCE, self.time::<Udp>(&place)).await,
                    _ => timeout(PATIENCE, self.time::<Tcp>(&place)).await,
                };
                let latest = time.ok().flatten().map(|time| cost(time, 0.0));
                let costs = latest.map_or([Cost::MAX; 2], |latest| {
                    [latest, *earlier.get(&key).unwrap_or(&latest)]
                });
                Timed { key, place, costs }
            }));
            let mut timed = timed.await;
            earlier = timed.iter().map(|it| (it.key, it.costs[0])).collect();
            timed.sort_by_cached_key(|it| {
                (it.place.target.authority().map(ToString::to_string), it.cost())
            });
            timed
                .chunk_by_mut(|a, b| a.place.target.authority() == b.place.target.authority())
                .for_each(|exits| self.rank(exits));
            sleep(pause).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }

    /// `exits` are those of one target, the quickest first. The one in use stays unless it is clearly slower.
    fn rank(&self, exits: &mut [Timed]) {
        let is_first = |exit: &Timed| self.pool.with(exit.key, |seat| seat.rank) == Some(0);
        let is_decided = exits.iter().filter(|exit| is_first(exit)).count() == 1;
        match exits
            .iter()
            .position(is_first)
            .filter(|&at| is_decided && !is_clear_gain(exits[at].cost(), exits[0].cost()))
        {
            Some(at) => exits[..=at].rotate_right(1),
            None if exits[0].cost() == Cost::MAX => return,
            None => {
                info!("service {}: {} has the best path", self.service.name, exits[0].place.label)
            }
        }
        exits
            .iter()
            .enumerate()
            .for_each(|(rank, exit)| _ = self.pool.with(exit.key, |seat| seat.rank = rank));
    }

    async fn time_last_leg(&self, place: &Place) -> Option<Duration> {
        let router = &self.way_out.router;
        let (Some(exit), Some(target)) = (router.exit_of(&place.target), place.target.authority())
        else {
            return self.time::<Tcp>(place).await;
        };
        let mut reply = router
            .mesh
            .open(exit, Protocol::Tcp, &Measure(target.clone()), PATIENCE)
            .await
            .ok()?
            .into_io();
        reply.read_u64().await.ok().map(Duration::from_micros)
    }

    async fn time<K: Kind>(&self, place: &Place) -> Option<Duration> {
        let dialing = Dialing { known: &place.addresses, ..Dialing::default() };
        let before = Instant::now();
        let (end, address) = self
            .way_out
            .reach::<K>(Errand::own(&self.service.name), &place.target, dialing)
            .await
            .ok()?;
        // The wait for a way to the exit does not count.
        let start = if address.is_some() { before } else { Instant::now() };
        connected(&end).await.ok()?;
        farspan_flow::FarEnd::close(&end, &Ending::new(Reason::Finished, Party::Client));
        Some(start.elapsed())
    }
}

impl Timed {
    fn cost(&self) -> Cost {
        self.costs[0].min(self.costs[1])
    }
}
