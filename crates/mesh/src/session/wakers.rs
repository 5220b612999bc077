//! The connections that wait for a session to have something for them.

use std::collections::VecDeque;
use std::task::Waker;

#[derive(Default)]
pub(super) struct SenderWakers {
    /// The first connection of the lead path, which also runs the session's timers.
    pub lead: Option<Waker>,
    /// Connections that have found no bulk data. One is woken at a time, and it wakes the next if it
    /// leaves any.
    bulk: VecDeque<Waker>,
    /// Connections whose paths take nothing for now.
    parked: VecDeque<Waker>,
}

impl SenderWakers {
    pub fn wait_for_bulk(&mut self, waker: &Waker) {
        add(&mut self.bulk, waker);
    }

    pub fn park(&mut self, waker: &Waker) {
        add(&mut self.parked, waker);
    }

    /// Keeps a connection that is running from waking itself.
    pub fn remove(&mut self, waker: &Waker) {
        self.lead.take_if(|lead| lead.will_wake(waker));
        self.bulk.retain(|other| !other.will_wake(waker));
    }

    pub fn wake_lead(&mut self) {
        self.lead.take().into_iter().for_each(Waker::wake);
    }

    pub fn wake_for_bulk(&mut self) {
        self.bulk.pop_front().into_iter().for_each(Waker::wake);
    }

    pub fn wake_parked(&mut self) {
        self.parked.drain(..).for_each(Waker::wake);
    }

    pub fn wake_all(&mut self) {
        self.wake_lead();
        self.wake_parked();
        self.bulk.drain(..).for_each(Waker::wake);
    }
}

fn add(wakers: &mut VecDeque<Waker>, waker: &Waker) {
    if !wakers.iter().any(|other| other.will_wake(waker)) {
        wakers.push_back(waker.clone());
    }
}
