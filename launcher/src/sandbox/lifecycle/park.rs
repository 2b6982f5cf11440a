//! Parking: an idle sandbox gives up its VM, and still reads as running.
//!
//! Time does not pass in a parked guest. So one with any process of the user's, even a sleeping one, is not idle.

use std::time::Duration;

use aenv_vmm::Activity;
use tokio::time::Instant;

use super::{Content, Lifecycle};
use crate::error::Result;
use crate::sandbox::record::State;

const LOOKS_PER_PERIOD: u32 = 4;
/// A guest that takes longer to say what it is doing is busy.
const ANSWER_PATIENCE: Duration = Duration::from_secs(2);
/// Under pressure, a pause between two calls that is longer than this counts as idle.
const LEAST_QUIET: Duration = Duration::from_secs(2);

/// The guest has given this same answer since then.
pub struct Idleness {
    activity: Activity,
    since: Instant,
}

impl Lifecycle {
    pub(super) async fn check_idle(&mut self) -> Result<()> {
        let Some(seconds) = self.record.spec.terms.park_seconds else { return Ok(()) };
        let period = Duration::from_secs(seconds.into());
        let interval = period / LOOKS_PER_PERIOD;
        self.chore_at = Some(Instant::now() + interval);
        let activity = if self.traffic.is_quiet_for(interval) { self.activity_if_idle().await } else { None };
        self.idleness = activity.map(|activity| match self.idleness.take() {
            Some(earlier) if earlier.activity == activity => earlier,
            _ => Idleness { activity, since: Instant::now() },
        });
        match &self.idleness {
            Some(idleness) if idleness.since.elapsed() >= period => self.park(period).await,
            _ => Ok(()),
        }
    }

    pub(super) async fn park_if_idle(&mut self) -> Result<()> {
        let is_quiet =
            matches!(self.record.state, State::Running(_)) && self.traffic.is_quiet_for(LEAST_QUIET);
        if is_quiet && self.activity_if_idle().await.is_some() {
            self.park(LEAST_QUIET).await
        } else {
            Ok(())
        }
    }

    async fn activity_if_idle(&self) -> Option<Activity> {
        let activity = self.machine().guest().activity(ANSWER_PATIENCE).await.ok()?;
        (activity.commands == 0 && activity.streams == 0 && activity.processes == 0).then_some(activity)
    }

    async fn park(&mut self, quiet: Duration) -> Result<()> {
        if !self.traffic.park_if_quiet_for(quiet) {
            return Ok(());
        }
        let park = async {
            // Asked again now that no call can come.
            if self.activity_if_idle().await.is_some() {
                self.machine().freeze(Content::Full).await?;
                self.put_away(Content::Full, State::Parked).await?;
                tracing::info!(sandbox = self.record.id, "parked");
            }
            Ok(())
        };
        let outcome = park.await;
        if self.machine.is_some() {
            self.thaw().await;
            self.traffic.set_parked(false);
        }
        outcome
    }
}
