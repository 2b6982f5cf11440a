//! The steps of a move. A running sandbox pauses on one node and resumes on another, and its client is not told.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::{Content, Lifecycle, Pause};
use crate::error::Result;
use crate::sandbox::machine::Entry;
use crate::sandbox::record::State;

impl Lifecycle {
    pub(super) async fn leave(&mut self, is_forced: bool) -> Result<bool> {
        if self.record.state.is_paused() {
            return Ok(true);
        }
        // From here on calls wait, so none is cut off but those that are open now.
        let is_quiet = self.traffic.park_if_quiet_for(Duration::ZERO);
        if !is_quiet && !is_forced {
            return Ok(false);
        }
        self.traffic.set_parked(true);
        let before = self.record.clone();
        self.record.is_moving = true;
        self.record.was_paused_by_node |= !is_quiet;
        let pause = async {
            self.begin_pause(Pause { content: Content::Full, require_healthy: false }).await?;
            self.finish_pause().await
        };
        let outcome = pause.await;
        if outcome.is_err() && self.ended.is_none() {
            self.traffic.set_parked(matches!(before.state, State::Parked));
            if !self.record.state.is_paused() {
                self.record = before;
            } else if self.commit(before).is_ok() {
                self.thaw().await;
            }
        }
        outcome.map(|()| true)
    }

    /// Resumes it if it is on the move.
    pub(super) async fn arrive(&mut self) -> Result<()> {
        self.finish_pause().await?;
        while self.record.is_moving {
            let origin = self.origin(self.latest_snapshot(), self.record.content).await?;
            if let Some(machine) = self.restore(&origin, &self.record.spec.clone(), Entry::Always).await? {
                let mut record = self.record.clone();
                if let State::Paused { since } = record.state {
                    // Its client could neither use it nor extend it meanwhile.
                    let lost = Timestamp::now().duration_since(since).max(SignedDuration::ZERO);
                    record.deadline = record.deadline.checked_add(lost).unwrap_or(Timestamp::MAX);
                }
                self.run_on(machine, record).await?;
                tracing::info!(sandbox = self.record.id, "arrived");
            }
        }
        Ok(())
    }
}
