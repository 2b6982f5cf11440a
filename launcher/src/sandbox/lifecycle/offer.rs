//! The steps that let a paused sandbox move: offering it to other nodes, and finding out what became of it.

use std::time::Duration;

use aenv_blockd_client::{Refusal, RefusalKind};
use jiff::Timestamp;
use tokio::time::Instant;

use super::Lifecycle;
use crate::error::Result;
use crate::sandbox::deeds::Change;
use crate::sandbox::outcome::EndReason;
use crate::sandbox::record::{Publication, Record, State};

/// How long a list may go on showing a sandbox that another node has taken. Asking for the one is always right.
const LOOK_INTERVAL: Duration = Duration::from_secs(600);

/// Spread out, so that a server which starts with many paused sandboxes does not ask for all their deeds at once.
pub fn first_look(record: &Record) -> Instant {
    let share =
        if record.publication == Publication::Offered && !record.is_moving { rand::random() } else { 0.0 };
    Instant::now() + LOOK_INTERVAL.mul_f64(share)
}

impl Lifecycle {
    /// Brings a pause as far as it can go without waiting for its upload.
    pub(super) async fn settle(&mut self) -> Result<()> {
        self.finish_pause().await?;
        if !self.record.publication.is_on_offer() {
            return Ok(());
        }
        if let Some(change) = self.all.node.deeds.offer(&self.record).await? {
            self.follow(change).await?;
        }
        if self.record.publication == Publication::Offering {
            self.commit(Record { publication: Publication::Offered, ..self.record.clone() })?;
            // Its deed keeps it now.
            self.all.release(self.record.snapshot).await;
        }
        self.chore_at = Some(Instant::now() + LOOK_INTERVAL);
        Ok(())
    }

    pub(super) async fn uploaded(&mut self, outcome: Result<(), aenv_blockd_client::Error>) -> Result<()> {
        match outcome {
            // Only a power cut loses a capture. Otherwise this is a store that is away and looks empty.
            Err(aenv_blockd_client::Error::Refused(Refusal { kind: RefusalKind::NotFound, .. }))
                if self.record.captured_in != self.all.node.deeds.boot() =>
            {
                return Err(self.end(EndReason::Lost));
            }
            outcome => outcome?,
        }
        if let State::Parked = self.record.state {
            return Ok(());
        }
        self.commit(Record { publication: Publication::Held, ..self.record.clone() })?;
        self.all.node.deeds.establish(&self.record).await?;
        self.commit(Record { publication: Publication::Offering, ..self.record.clone() })?;
        // If a power cut undid this record, the node would take the sandbox for its own while another ran it.
        if let Err(error) = self.all.sync(&self.record.id).await {
            self.show(Record { publication: Publication::Held, ..self.record.clone() });
            return Err(error);
        }
        self.settle().await
    }

    /// Makes sure that no other node has the sandbox, or can get it.
    pub(super) async fn claim(&mut self) -> Result<()> {
        self.hold_for_a_change().await.map(|()| self.hold_to_end())
    }

    /// The same, until the step is over.
    pub(super) async fn hold_for_a_change(&mut self) -> Result<()> {
        loop {
            let change = self.all.node.deeds.claim(&self.record).await;
            if self.follow_claim(change).await? {
                return Ok(());
            }
        }
    }

    pub(super) async fn expire(&mut self) -> Result<()> {
        let change = self.all.node.deeds.claim(&self.record).await;
        // A later pause has a later end.
        if self.follow_claim(change).await?
            && self.record.expires_at().is_some_and(|at| at <= Timestamp::now())
        {
            self.hold_to_end();
            self.ended = Some(EndReason::RetentionOver);
        }
        Ok(())
    }

    /// Returns whether the claim was won. If the sandbox then stays paused, it is offered again.
    pub(super) async fn follow_claim(&mut self, outcome: Result<Option<Change>>) -> Result<bool> {
        if self.record.publication.is_on_offer() {
            self.show(Record { publication: Publication::Offering, ..self.record.clone() });
            self.chore_at = Some(Instant::now());
        }
        let Some(change) = outcome? else { return Ok(true) };
        self.follow(change).await.map(|()| false)
    }

    async fn follow(&mut self, change: Change) -> Result<()> {
        match change {
            Change::PausedAgain(record) => {
                let previous = self.record.clone();
                self.commit(*record)?;
                // Before any claim, or a power cut could leave this node holding the deed with the earlier pause.
                if let Err(error) = self.all.sync(&self.record.id).await {
                    self.show(previous);
                    return Err(error);
                }
                self.all.release(previous.snapshot).await;
                Ok(())
            }
            Change::Left(whereabouts) => Err(self.end(EndReason::Moved(whereabouts))),
            Change::Lost => {
                self.hold_to_end();
                Err(self.end(EndReason::Lost))
            }
        }
    }

    /// The deed is this node's, so it goes with the sandbox.
    fn hold_to_end(&mut self) {
        if self.record.publication.is_on_offer() {
            self.record.publication = Publication::Held;
        }
    }
}
