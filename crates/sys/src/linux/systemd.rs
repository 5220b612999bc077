//! systemd's socket activation (sd_listen_fds(3)) and state notifications (sd_notify(3)).

use std::io;
use std::os::fd::FromRawFd;
use std::sync::atomic::{AtomicBool, Ordering};

use sd_notify::NotifyState;
use socket2::Socket;

#[derive(Debug, Clone, Copy)]
pub enum Notification<'a> {
    Ready,
    Reloading,
    Stopping,
    /// A line for `systemctl status`.
    Status(&'a str),
}

/// Tells systemd of a change of state. This does nothing if systemd is not listening.
pub fn notify(notification: Notification<'_>) {
    let states = match notification {
        Notification::Ready => vec![NotifyState::Ready],
        // `Type=notify-reload` uses the time to match the notification with its request.
        Notification::Reloading => {
            [NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()).collect()
        }
        Notification::Stopping => vec![NotifyState::Stopping],
        Notification::Status(text) => vec![NotifyState::Status(text)],
    };
    let _ = sd_notify::notify(&states);
}

/// Whether this machine was booted with systemd.
pub fn is_booted() -> bool {
    sd_notify::booted().unwrap_or(false)
}

/// Takes the sockets that systemd has passed to this process. Only the first call returns any.
pub fn activated_sockets() -> io::Result<Vec<Socket>> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    if TAKEN.swap(true, Ordering::Relaxed) {
        return Ok(Vec::new());
    }
    // SAFETY: `LISTEN_PID` names this process, so these were left open for it to own, and they are
    // taken once. The library has marked each to close on `exec`, which shows that it is open.
    Ok(sd_notify::listen_fds()?.map(|fd| unsafe { Socket::from_raw_fd(fd) }).collect())
}
