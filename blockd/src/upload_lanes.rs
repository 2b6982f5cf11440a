//! Which uploads run now. No owner takes all of a lane, however many captures it has waiting.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// Up to this size an upload is mostly round trips, so many run at once.
const SMALL_UPLOAD: u64 = 32 << 20;
/// Each upload compresses on up to three threads; more would take the CPU from guests.
const LARGE_UPLOADS: usize = 2;
const SMALL_UPLOADS: usize = 16;
/// An owner runs so many small uploads, or one large one.
const PER_OWNER: u32 = 4;

pub struct UploadLanes {
    large: Semaphore,
    small: Semaphore,
    owners: Mutex<HashMap<String, Weak<Semaphore>>>,
}

impl UploadLanes {
    pub fn new() -> Self {
        let [large, small] = [LARGE_UPLOADS, SMALL_UPLOADS].map(Semaphore::new);
        Self { large, small, owners: Mutex::default() }
    }

    pub async fn admit(&self, owner: &str, bytes: u64) -> (OwnedSemaphorePermit, SemaphorePermit<'_>) {
        let (lane, share) = if bytes <= SMALL_UPLOAD { (&self.small, 1) } else { (&self.large, PER_OWNER) };
        let own = self.share_of(owner).acquire_many_owned(share).await.expect("it is never closed");
        (own, lane.acquire().await.expect("it is never closed"))
    }

    fn share_of(&self, owner: &str) -> Arc<Semaphore> {
        let mut owners = self.owners.lock();
        owners.retain(|_, share| share.strong_count() > 0);
        owners.get(owner).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = Arc::new(Semaphore::new(PER_OWNER as usize));
            owners.insert(owner.into(), Arc::downgrade(&share));
            share
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn an_owner_with_many_captures_leaves_room_in_either_lane() {
        for (bytes, at_once) in [(1, 4), (1 << 30, 1)] {
            let lanes = UploadLanes::new();
            let mut flood: Vec<_> = (0..50).map(|_| Box::pin(lanes.admit("flood", bytes))).collect();
            let running: Vec<_> = flood.iter_mut().filter_map(FutureExt::now_or_never).collect();
            assert_eq!(running.len(), at_once);
            assert!(lanes.admit("other", bytes).now_or_never().is_some());
        }
    }
}
