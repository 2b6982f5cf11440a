//! Telling a service manager that a daemon serves, so that `systemctl start` returns only then.

/// Does nothing unless a service manager started this process and waits for it.
pub fn announce_ready() {
    // If the message is lost, the manager says so itself when its time is up.
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
}
