//! What each signal asks of a node.

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Option<Signal>,
    upgrade: Signal,
    was_terminated: bool,
}

pub enum SignalAction {
    Drain,
    Stop,
    Reload,
    Upgrade,
}

impl Signals {
    /// Unless it `reloads`, a hang-up ends the process, as when its terminal closes.
    pub fn watch(reloads: bool) -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: reloads.then(|| signal(SignalKind::hangup())).transpose()?,
            upgrade: signal(SignalKind::user_defined2())?,
            was_terminated: false,
        })
    }

    pub async fn next(&mut self) -> SignalAction {
        tokio::select! {
            _ = self.terminate.recv() => if std::mem::replace(&mut self.was_terminated, true) { SignalAction::Stop } else { SignalAction::Drain },
            _ = self.interrupt.recv() => SignalAction::Stop,
            Some(()) = async { self.hang_up.as_mut()?.recv().await } => SignalAction::Reload,
            _ = self.upgrade.recv() => SignalAction::Upgrade,
        }
    }
}
