//! The cache beside the pool. Only here is it decided what may be kept, in either tier.

use std::time::Instant;

use bytes::Buf;
use farspan_logic::postgres::{Kept, Notes, key, names_a_moment};
use farspan_wire::postgres::{Batch, Digest, Note};
use tokio::sync::watch;

use super::Session;
use crate::postgres::database::Flight;
use crate::postgres::failure::Failure;

/// A request that was not found.
pub(super) struct Miss {
    /// Another session is fetching the same.
    pub leader: Option<watch::Receiver<()>>,
    pub flight: Option<Flight>,
    key: Digest,
    name: Vec<u8>,
    /// Once it is known to be safe. It lacks its response.
    kept: Option<Kept>,
}

impl Session {
    /// Returns whether it has answered the next request from memory.
    pub(super) fn recall(&mut self, miss: &mut Option<Box<Miss>>) -> Result<bool, Failure> {
        let Self { client, conversation, seat, notes, floor, .. } = self;
        *floor = (*floor)
            .max(conversation.written_ago.take().and_then(|ago| Instant::now().checked_sub(ago)));
        let Some((ttl, batch)) =
            seat.terms.ttl.and_then(|ttl| Some((ttl, Batch::find(&client.input)?)))
        else {
            return Ok(false);
        };
        let identity = batch.query.is_none().then(|| conversation.identity(batch.name).0).flatten();
        let Some(key) = key(&seat.pool.key, &conversation.context, &batch, identity) else {
            return Ok(false);
        };
        let (database, length) = (&seat.pool.database, batch.length);
        if let Some(kept) = database.get(&key, floor.map_or(ttl, |floor| ttl.min(floor.elapsed())))
        {
            conversation.assume(&batch, kept.shape, &mut client.output)?;
            client.output.extend_from_slice(&kept.response);
            client.input.advance(length);
            put_note(key, &kept, *notes, &mut client.output);
            return Ok(true);
        } else if !batch.parameters.iter().flatten().flatten().any(|value| names_a_moment(value)) {
            let catalog = database.catalog().0;
            let is_safe = catalog.serial != 0
                && conversation.preview(&client.input, &catalog).reads.is_some();
            let (flight, leader) = match is_safe.then(|| database.fetch(key)) {
                Some(Err(leader)) => (None, Some(leader)),
                flight => (flight.and_then(Result::ok), None),
            };
            *miss = Some(Miss { leader, flight, key, name: batch.name.into(), kept: None }.into());
        }
        Ok(false)
    }

    /// Starts a turn on the backend that it has, and returns the serial of the catalog.
    pub(super) fn begin(&mut self, miss: &mut Option<Box<Miss>>) -> u64 {
        let (catalog, stamp) = self.seat.pool.database.catalog();
        if let Some(backend) = self.lease.as_mut().and_then(|lease| lease.backend.as_deref_mut()) {
            *self.aim.backend.lock() = Some(backend.handle.clone());
            self.conversation.begin_turn(
                &self.client.input,
                &catalog,
                &mut backend.mirror,
                &mut backend.link.output,
            );
        }
        if let (Some(miss), Some(ttl), 1..) = (miss, self.seat.terms.ttl, catalog.serial)
            && let Some(reads) = self.conversation.preview(&self.client.input, &catalog).reads
        {
            miss.kept = Some(Kept {
                response: Default::default(),
                reads,
                shape: None,
                stamp,
                born: Instant::now(),
                ttl,
            });
            self.conversation.capture();
        }
        catalog.serial
    }

    pub(super) fn keep(&mut self, Miss { key, name, kept, flight: _flight, .. }: Miss) {
        if let (Some(kept), Some(response)) = (kept, self.conversation.take_capture()) {
            let kept = Kept {
                response: response.into_boxed_slice().into(),
                shape: self.conversation.identity(&name).1,
                ..kept
            };
            put_note(key, &kept, self.notes, &mut self.client.output);
            self.seat.pool.database.keep(key, kept);
        }
    }
}

fn put_note(key: Digest, &Kept { reads, shape, born, .. }: &Kept, notes: Notes, out: &mut Vec<u8>) {
    (notes == Notes::All).then(|| Note::Kept { key, reads, age: born.elapsed(), shape }.put(out));
}
