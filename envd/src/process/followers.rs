//! The clients that follow one command. The slowest sets the pace, so none misses anything.

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use crate::rpc::Frame;

#[derive(Default)]
pub struct Followers {
    senders: Mutex<Vec<mpsc::Sender<Frame>>>,
    dismissed: Notify,
}

impl Followers {
    /// `backlog` frames may wait for it, of which `first` is one.
    pub fn add(&self, backlog: usize, first: Option<Frame>) -> mpsc::Receiver<Frame> {
        let (sender, receiver) = mpsc::channel(backlog);
        if let Some(first) = first {
            let _ = sender.try_send(first);
        }
        let mut senders = self.senders.lock();
        senders.retain(|sender| !sender.is_closed());
        senders.push(sender);
        receiver
    }

    pub fn is_empty(&self) -> bool {
        self.senders.lock().iter().all(mpsc::Sender::is_closed)
    }

    pub async fn publish(&self, frame: Frame) {
        let dismissed = self.dismissed.notified();
        let senders = self.senders.lock().clone();
        tokio::select! {
            _ = join_all(senders.iter().map(|sender| sender.send(frame.clone()))) => {}
            () = dismissed => {}
        }
    }

    /// Ends their streams after what they have been sent, and stops waiting for any that has stalled.
    pub fn dismiss(&self) {
        *self.senders.lock() = Vec::new();
        self.dismissed.notify_waiters();
    }
}
