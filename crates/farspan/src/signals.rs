//! What each signal asks of a node.

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Option<Signal>,
    upgrade: Signal,
    was_terminated: bool,
}

pub enum Asked {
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

    pub async fn next(&mut self) -> Asked {
        tokio::select! {
            _ = self.terminate.recv() => if std::mem::replace(&mut self.was_terminated, true) { Asked::Stop } else { Asked::Drain },
            _ = self.interrupt.recv() => Asked::Stop,
            Some(()) = async { self.hang_up.as_mut()?.recv().await } => Asked::Reload,
            _ = self.upgrade.recv() => Asked::Upgrade,
        }
    }
}
