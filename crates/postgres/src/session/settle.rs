//! The end of a turn. The session asks its backend what the turn has left there, if that could be
//! anything, and keeps the backend if that cannot be moved.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::Poll;

use super::PooledSession;
use crate::failure::SessionError;
use crate::proto::wire::{Message, READY};
use crate::proto::{Effects, PoolMessageLevel, SessionEffect};

impl PooledSession {
    /// Notes on its backend what the turn may have left there, and gives that back unless it is needed.
    pub(super) async fn end_turn(&mut self, effects: &Effects) -> Result<(), SessionError> {
        let is_new = |name: &Vec<u8>| {
            !self.handle.needs.settings.contains(name) && !self.extension_settings.contains(name)
        };
        if effects.session >= SessionEffect::Possible || effects.custom_settings.iter().any(is_new)
        {
            self.effects.merge(effects);
            Box::pin(self.read_settings()).await?;
        }
        if !effects.stored_currvals.is_empty() {
            self.handle.pool.database.on_currval(&effects.stored_currvals);
        }
        if self.protocol.sequences.needs_probe() {
            let probe = self.protocol.sequences.probe(&self.handle.pool.database.currvals());
            Box::pin(self.read_sequences(probe)).await?;
        }
        let Some(lease) = &mut self.lease else { return Ok(()) };
        let Some(backend) = &mut lease.backend else { return Ok(()) };
        let sequences = &self.protocol.sequences;
        let needs = &mut self.handle.needs;
        backend.is_uncertain |= effects.is_uncertain;
        if effects.has_unknown_settings {
            backend.owner = Some(needs.session);
        }
        if !sequences.is_on_backend() {
            needs.affinity = None;
            backend.affinity = Weak::new();
        } else if !needs.has_affinity(backend) {
            backend.affinity = Arc::downgrade(needs.affinity.insert(Arc::default()));
        }
        self.protocol.is_pinned = self.has_fixed_state
            || sequences.is_on_backend()
                && sequences.needs_pin(&self.handle.pool.database.currvals());
        lease.set_pinned(self.protocol.is_pinned);
        if self.protocol.is_pinned {
            self.report_idle();
        } else if let Some(lease) = self.lease.take() {
            lease.release(needs.session);
        }
        Ok(())
    }

    /// Learns the settings that the last turn has left, and whether it has left anything else.
    async fn read_settings(&mut self) -> Result<(), SessionError> {
        let Self { lease, handle, client, protocol, .. } = self;
        let Some(backend) = lease.as_mut().and_then(|lease| lease.backend.as_deref_mut()) else {
            return Ok(());
        };
        let startup = &handle.needs.startup;
        let probe = startup.probe(&self.effects.custom_settings);
        let mut probed = None;
        let mut strays = Vec::new();
        backend.settings = None;
        // A cancel that has come late may hit the first try.
        for _ in 0..2 {
            let answer = backend.query(&probe).await?;
            strays.extend(&answer.async_messages);
            if answer.error.is_none() {
                probed =
                    Some(startup.read_probe(&handle.connector.server.login.user, answer.values()));
                break;
            }
        }
        if let Some(missing) = probed.as_ref().and_then(|probed| probed.missing.as_ref()) {
            strays.extend(backend.query(&missing.sql(&backend.login)).await?.async_messages);
        }
        // A client reads no further than the ReadyForQuery, which has yet to leave.
        let out = &mut client.output;
        let ready = out.split_off(out.strip_suffix(READY).map_or(out.len(), <[u8]>::len));
        Message::iter(&strays).for_each(|it| protocol.put_async(it, &backend.state, out));
        out.extend(ready);
        self.has_fixed_state = self.effects.session == SessionEffect::Hidden
            || probed.as_ref().is_none_or(|probed| probed.is_pinned);
        if let Some(probed) = probed {
            let exists = |name: &Vec<u8>| {
                probed.settings.contains(name) || probed.extension_settings.contains(name)
            };
            self.effects.custom_settings.retain(exists);
            backend.record_settings(&probed.settings);
            protocol.settings_digest = probed.settings.digest;
            handle.needs.settings = probed.settings.into();
            self.extension_settings = probed.extension_settings;
        }
        Ok(())
    }

    /// Learns what sequences have given to the client. If the database refuses, the client is pinned.
    async fn read_sequences(&mut self, probe: String) -> Result<(), SessionError> {
        let Self { lease, client, protocol, .. } = self;
        let Some(backend) = lease.as_mut().and_then(|lease| lease.backend.as_deref_mut()) else {
            return Ok(());
        };
        // The client need not wait for this. An entry node must get the replies with the note that ends them.
        if self.pool_messages == PoolMessageLevel::None {
            poll_fn(|cx| Poll::Ready(client.flush(cx))).await?;
        }
        let answer = backend.query(&probe).await?;
        for stray in Message::iter(&answer.async_messages) {
            protocol.put_async(stray, &backend.state, &mut client.output);
        }
        if answer.error.is_none() {
            protocol.sequences.read_probe(&answer.notices);
        }
        Ok(())
    }
}
