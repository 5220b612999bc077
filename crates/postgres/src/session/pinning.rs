//! Where a client is pinned to its backend, which it then keeps between transactions. After a turn
//! that may have left session state, the session probes the backend. Settings and sequence values
//! are saved, and follow the client to its next backend. Any other state pins the client.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::Poll;

use super::{PooledSession, leased_backend};
use crate::error::SessionError;
use crate::proto::wire::{Message, READY};
use crate::proto::{Effects, PoolMessageLevel, SessionEffect};

impl PooledSession {
    /// Whether the client must be pinned to its backend.
    fn needs_pin(&self) -> bool {
        let sequences = &self.protocol.sequences;
        self.has_unmovable_state
            || sequences.is_on_backend()
                && sequences.needs_pin(&self.handle.pool.database.currvals())
    }

    /// Ends a turn with these `effects`: the client is pinned, or its backend is released.
    pub(super) async fn pin_or_release(&mut self, effects: &Effects) -> Result<(), SessionError> {
        let is_new = |name: &Vec<u8>| {
            !self.handle.needs.settings.contains(name) && !self.extension_settings.contains(name)
        };
        if effects.session >= SessionEffect::Possible || effects.custom_settings.iter().any(is_new)
        {
            self.effects.merge(effects);
            Box::pin(self.probe_settings()).await?;
        }
        if !effects.stored_currvals.is_empty() {
            self.handle.pool.database.on_currval(&effects.stored_currvals);
        }
        if self.protocol.sequences.needs_probe() {
            let probe = self.protocol.sequences.probe(&self.handle.pool.database.currvals());
            Box::pin(self.probe_sequences(probe)).await?;
        }
        self.update_history(effects);
        self.protocol.is_pinned = self.needs_pin();
        let Some(lease) = &mut self.lease else { return Ok(()) };
        lease.set_pinned(self.protocol.is_pinned);
        if self.protocol.is_pinned {
            self.report_idle();
        } else if let Some(lease) = self.lease.take() {
            lease.release(self.handle.needs.session);
        }
        Ok(())
    }

    /// Records what the turn has left on the backend that limits which clients it suits.
    fn update_history(&mut self, effects: &Effects) {
        let Some(backend) = leased_backend(&mut self.lease) else { return };
        let history = &mut backend.history;
        let needs = &mut self.handle.needs;
        history.is_uncertain |= effects.is_uncertain;
        if effects.has_unknown_settings {
            history.owner = Some(needs.session);
        }
        if !self.protocol.sequences.is_on_backend() {
            needs.affinity = None;
            history.affinity = Weak::new();
        } else if !needs.has_affinity(history) {
            history.affinity = Arc::downgrade(needs.affinity.insert(Arc::default()));
        }
    }

    /// Reads the settings that the turn has left, and whether it has left state that cannot be
    /// moved: LISTEN, temporary objects, held cursors, advisory locks or SQL's PREPARE.
    async fn probe_settings(&mut self) -> Result<(), SessionError> {
        let Self { lease, handle, client, protocol, .. } = self;
        let Some(backend) = leased_backend(lease) else { return Ok(()) };
        let startup = &handle.needs.startup;
        let probe = startup.probe(&self.effects.custom_settings);
        let mut probed = None;
        let mut async_messages = Vec::new();
        backend.history.settings = None;
        // A cancel request that arrives late may hit the first try.
        for _ in 0..2 {
            let reply = backend.query(&probe).await?;
            async_messages.extend(&reply.async_messages);
            if reply.error.is_none() {
                probed =
                    Some(startup.read_probe(&handle.connector.server.login.user, reply.values()));
                break;
            }
        }
        if let Some(lost) = probed.as_ref().and_then(|probed| probed.lost_application_name.as_ref())
        {
            async_messages
                .extend(backend.query(&lost.sql(&backend.history.login)).await?.async_messages);
        }
        // A client stops reading at ReadyForQuery, so these go before the unsent one.
        let out = &mut client.output;
        let ready = out.split_off(out.strip_suffix(READY).map_or(out.len(), <[u8]>::len));
        Message::iter(&async_messages)
            .for_each(|message| protocol.put_async(message, &backend.state, out));
        out.extend(ready);
        self.has_unmovable_state = self.effects.session == SessionEffect::Hidden
            || probed.as_ref().is_none_or(|probed| probed.needs_pin);
        if let Some(probed) = probed {
            let exists = |name: &Vec<u8>| {
                probed.settings.contains(name) || probed.extension_settings.contains(name)
            };
            self.effects.custom_settings.retain(exists);
            backend.history.add_custom_settings(&probed.settings);
            protocol.settings_digest = probed.settings.digest;
            handle.needs.settings = probed.settings.into();
            self.extension_settings = probed.extension_settings;
        }
        Ok(())
    }

    /// Reads the client's sequence values. If that fails, they stay unread and pin the client.
    async fn probe_sequences(&mut self, probe: String) -> Result<(), SessionError> {
        let Self { lease, client, protocol, .. } = self;
        let Some(backend) = leased_backend(lease) else { return Ok(()) };
        // A local client need not wait for the probe. An entry must get the replies together with
        // the pool message that follows them.
        if self.pool_messages == PoolMessageLevel::None {
            poll_fn(|cx| Poll::Ready(client.flush(cx))).await?;
        }
        let reply = backend.query(&probe).await?;
        for message in Message::iter(&reply.async_messages) {
            protocol.put_async(message, &backend.state, &mut client.output);
        }
        if reply.error.is_none() {
            protocol.sequences.read_probe(&reply.notices);
        }
        Ok(())
    }
}
