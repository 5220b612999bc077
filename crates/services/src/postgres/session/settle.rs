//! The end of a turn. The session asks its backend what the turn has left there, if that could be
//! anything, and keeps the backend if that cannot be moved.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::Poll;

use farspan_logic::postgres::{Effects, Notes, Residue};
use farspan_wire::postgres::{Message, READY};

use super::Session;
use crate::postgres::failure::Failure;

impl Session {
    /// Notes on its backend what the turn may have left there, and gives that back unless it is needed.
    pub(super) async fn settle(&mut self, effects: &Effects) -> Result<(), Failure> {
        let is_new = |name: &Vec<u8>| {
            !self.seat.needs.settings.contains(name) && !self.listed_settings.contains(name)
        };
        if effects.residue >= Residue::Possible || effects.custom_settings.iter().any(is_new) {
            self.legacy.add(effects);
            Box::pin(self.read_settings()).await?;
        }
        if !effects.stored_recalls.is_empty() {
            self.seat.pool.database.on_recall(&effects.stored_recalls);
        }
        if self.conversation.sequences.needs_probe() {
            let probe = self.conversation.sequences.probe(&self.seat.pool.database.recalled());
            Box::pin(self.read_sequences(probe)).await?;
        }
        let Some(lease) = &mut self.lease else { return Ok(()) };
        let Some(backend) = &mut lease.backend else { return Ok(()) };
        let sequences = &self.conversation.sequences;
        let needs = &mut self.seat.needs;
        backend.is_doubtful |= effects.is_doubtful;
        if effects.has_unknown_settings {
            backend.owner = Some(needs.session);
        }
        if !sequences.is_on_backend() {
            needs.claim = None;
            backend.claim = Weak::new();
        } else if !needs.has_claimed(backend) {
            backend.claim = Arc::downgrade(needs.claim.insert(Arc::default()));
        }
        self.conversation.is_pinned = self.has_fixed_state
            || sequences.is_on_backend()
                && sequences.must_stay(&self.seat.pool.database.recalled());
        lease.set_pinned(self.conversation.is_pinned);
        if self.conversation.is_pinned {
            self.rest();
        } else if let Some(lease) = self.lease.take() {
            lease.release(needs.session);
        }
        Ok(())
    }

    /// Learns the settings that the last turn has left, and whether it has left anything else.
    async fn read_settings(&mut self) -> Result<(), Failure> {
        let Self { lease, seat, client, conversation, .. } = self;
        let Some(backend) = lease.as_mut().and_then(|lease| lease.backend.as_deref_mut()) else {
            return Ok(());
        };
        let startup = &seat.needs.startup;
        let probe = startup.probe(&self.legacy.custom_settings);
        let mut probed = None;
        let mut strays = Vec::new();
        backend.settings = None;
        // A cancel that has come late may hit the first try.
        for _ in 0..2 {
            let answer = backend.ask(&probe).await?;
            strays.extend(&answer.strays);
            if answer.error.is_none() {
                probed =
                    Some(startup.read_probe(&seat.approach.server.login.user, answer.values()));
                break;
            }
        }
        if let Some(missing) = probed.as_ref().and_then(|probed| probed.missing.as_ref()) {
            strays.extend(backend.ask(&missing.sql(&backend.login)).await?.strays);
        }
        // A client reads no further than the ReadyForQuery, which has yet to leave.
        let out = &mut client.output;
        let ready = out.split_off(out.strip_suffix(READY).map_or(out.len(), <[u8]>::len));
        Message::each(&strays).for_each(|it| conversation.put_unasked(it, &backend.mirror, out));
        out.extend(ready);
        self.has_fixed_state = self.legacy.residue == Residue::Hidden
            || probed.as_ref().is_none_or(|probed| probed.is_pinned);
        if let Some(probed) = probed {
            let exists =
                |name: &Vec<u8>| probed.settings.contains(name) || probed.listed.contains(name);
            self.legacy.custom_settings.retain(exists);
            backend.learn_names(&probed.settings);
            conversation.context = probed.settings.digest;
            seat.needs.settings = probed.settings.into();
            self.listed_settings = probed.listed;
        }
        Ok(())
    }

    /// Learns what sequences have given to the client. If the database refuses, the client is pinned.
    async fn read_sequences(&mut self, probe: String) -> Result<(), Failure> {
        let Self { lease, client, conversation, .. } = self;
        let Some(backend) = lease.as_mut().and_then(|lease| lease.backend.as_deref_mut()) else {
            return Ok(());
        };
        // The client need not wait for this. An entry node must get the replies with the note that ends them.
        if self.notes == Notes::None {
            poll_fn(|cx| Poll::Ready(client.flush(cx))).await?;
        }
        let answer = backend.ask(&probe).await?;
        for stray in Message::each(&answer.strays) {
            conversation.put_unasked(stray, &backend.mirror, &mut client.output);
        }
        if answer.error.is_none() {
            conversation.sequences.read_probe(&answer.notices);
        }
        Ok(())
    }
}
