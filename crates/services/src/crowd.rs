//! The connections of each client that no service's `limits` count yet.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use farspan_flow::{Account, Hold};
use farspan_model::{Ending, Party, Reason, client_key};
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub(crate) struct Crowd(Arc<Mutex<HashMap<IpAddr, usize>>>);

/// Counts as one until it is dropped.
pub(crate) struct Place(Crowd, IpAddr);

/// A connection counts against its client, and holds up a draining node, until this is dropped.
pub(crate) struct Seat(#[expect(dead_code, reason = "it only has to exist")] (Place, Hold));

impl Crowd {
    pub fn seat(&self, ip: IpAddr, most: usize, account: &Arc<Account>) -> Result<Seat, Ending> {
        // Behind a PROXY header, this is the first that is known of the client.
        account.has_room_for(ip)?;
        Ok(Seat((self.enter(ip, most)?, account.hold())))
    }

    pub fn enter(&self, ip: IpAddr, most: usize) -> Result<Place, Ending> {
        match self.0.lock().entry(client_key(ip)).or_default() {
            count if *count == most => return Err(Ending::new(Reason::ClientLimit, Party::Node)),
            count => *count += 1,
        }
        Ok(Place(self.clone(), client_key(ip)))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        if let Some(count @ 2..) = counts.remove(&self.1) {
            counts.insert(self.1, count - 1);
        }
    }
}
