//! The steps that change a sandbox's terms.

use aenv_network::Policy;
use jiff::Timestamp;

use super::Lifecycle;
use crate::error::Result;
use crate::sandbox::record;

pub enum Amendment {
    /// It lives this many seconds from now.
    Timeout(u32),
    /// It lives at least this many.
    Extension(u32),
    Retention(Option<u32>),
    Egress(Policy),
}

impl Lifecycle {
    pub(super) async fn amend(&mut self, amendment: Amendment) -> Result<()> {
        if let Amendment::Retention(_) = amendment {
            // Other nodes go by its deed, which is offered again with the new record.
            self.hold_for_a_change().await?;
        } else {
            self.require_running()?;
        }
        let mut record = self.record.clone();
        let terms = &mut record.spec.terms;
        match amendment {
            Amendment::Timeout(seconds) => {
                (terms.timeout_seconds, record.deadline) =
                    (seconds, record::after(Timestamp::now(), seconds));
            }
            Amendment::Extension(seconds) => {
                record.deadline = record.deadline.max(record::after(Timestamp::now(), seconds));
            }
            Amendment::Retention(seconds) => terms.retention_seconds = seconds,
            Amendment::Egress(policy) => {
                terms.network.egress = policy.clone();
                self.enforce(policy).await?;
                let committed = self.commit(record);
                if committed.is_err() {
                    self.enforce(self.record.spec.terms.network.egress.clone()).await?;
                }
                return committed;
            }
        }
        self.commit(record)
    }

    async fn enforce(&self, policy: Policy) -> Result<()> {
        match &self.machine {
            Some(machine) => machine.enforce(policy).await,
            None => Ok(()),
        }
    }
}
