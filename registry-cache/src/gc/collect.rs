//! A collection from start to end.

use std::collections::{BTreeSet, HashSet};
use std::time::SystemTime;

use super::build_cache::Expired;
use super::census::Census;
use super::mark::Marker;
use super::repack::{Remainder, repack};
use super::state::{self, State, Verdict};
use super::sweep::{self, Hints};
use super::turn::Turn;
use super::{Amount, CollectError, Object, Options, Report, Stage, roll};
use crate::Store;
use crate::store::keys;

/// Removes what nothing needs. `None` if [`Options::unless_within`] says that it is too soon.
pub async fn collect(store: &Store, options: &Options) -> Result<Option<Report>, CollectError> {
    store.check().await?;
    let mut run = Run { store, options, report: Report::default() };
    if options.dry_run {
        run.rehearse().await?;
    } else {
        store.check_conditions().await?;
        let Some(turn) = Turn::take(store, options).await? else { return Ok(None) };
        let outcome = run.all_rounds(&turn).await;
        let ended = turn.end(outcome.is_ok()).await;
        outcome.and(ended)?;
    }
    let idle = options.grace.max(options.pace.least_patience);
    let before = SystemTime::now().checked_sub(idle).unwrap_or(SystemTime::UNIX_EPOCH);
    for bytes in store.staged_files(before, !options.dry_run).await? {
        run.report.abandoned_uploads += Amount { count: 1, bytes };
    }
    Ok(Some(run.report))
}

struct Run<'a> {
    store: &'a Store,
    options: &'a Options,
    report: Report,
}

impl Run<'_> {
    async fn rehearse(&mut self) -> Result<(), CollectError> {
        let call = roll::call_aside(self.store).await?;
        let expired = Expired::find(self.store, self.options.keep_build_cache).await?;
        self.report.build_cache = expired.amount;
        let mut census = self.mark(call, expired.keys).await?.census.into_inner();
        let sparse: Vec<_> = census.sparse_packs().map(|(id, it)| (id, it.size, it.dead_bytes())).collect();
        for (id, size, dead_bytes) in sparse {
            self.report.packs_rewritten += 1;
            self.report.bytes_rewritten += u64::from(size) - dead_bytes;
            census.set_live(Object::Pack(id), false);
        }
        self.report.count(&census);
        self.report.hints = Hints { store: self.store, census: &census, dry_run: true }.sweep().await?;
        Ok(())
    }

    async fn all_rounds(&mut self, turn: &Turn) -> Result<(), CollectError> {
        let expired = Expired::find(self.store, self.options.keep_build_cache).await?;
        expired.delete(self.store).await?;
        self.report.build_cache = expired.amount;
        loop {
            let call = turn.change(State::call_again).await?.call;
            let mut marker = self.mark(call, HashSet::new()).await?;
            let has_work = {
                let census = marker.census.get_mut();
                census.garbage().next().is_some() || census.sparse_packs().next().is_some()
            };
            let remainder = if has_work { self.remove(turn, &mut marker).await? } else { Remainder::None };

            let census = marker.census.into_inner();
            self.report.count(&census);
            if remainder == Remainder::None {
                self.report.hints =
                    Hints { store: self.store, census: &census, dry_run: false }.sweep().await?;
                return Ok(());
            }
        }
    }

    /// The first marking. It only proposes, so it need not be exact.
    async fn mark(&mut self, call: u64, ignored: HashSet<String>) -> Result<Marker, CollectError> {
        let roots = self.roll(call).await?;
        self.options.report(Stage::Marking);
        let mut marker = Marker::new(self.store, Census::take(self.store).await?);
        marker.ignored = ignored;
        marker.mark_named().await?;
        marker.mark_held(roots).await?;
        marker.discount_indexes().await?;
        Ok(marker)
    }

    async fn remove(&mut self, turn: &Turn, marker: &mut Marker) -> Result<Remainder, CollectError> {
        let (store, census) = (self.store, marker.census.get_mut());
        let sparse: Vec<_> = census.sparse_packs().map(|(id, _)| id).collect();
        let proposed =
            census.garbage().map(|(object, _)| object).chain(sparse.iter().map(|&id| Object::Pack(id)));
        let proposal = state::write_list(store, proposed).await?;
        let condemn = |state: &mut State| {
            state.call_again();
            state.verdict = Some(Verdict { list: proposal, is_final: false, rescued: BTreeSet::new() });
        };
        // The roots come first: what a member let go of before it answered, it has named by now or does not need.
        let roots = self.roll(turn.change(condemn).await?.call).await?;
        self.options.report(Stage::MarkingAgain);
        marker.mark_named().await?;
        marker.mark_held(roots).await?;
        marker.mark_latecomers().await?;

        self.options.report(Stage::Repacking);
        let remainder = repack(store, turn, &marker.census, &sparse, &mut self.report).await?;
        let list = finalise(store, turn, marker).await?;
        self.options.report(Stage::Deleting);
        sweep::delete_garbage(store, turn, marker.census.get_mut()).await?;
        turn.change(|state| (state.verdict, state.deleting) = (None, Vec::new())).await?;
        for list in [proposal, list] {
            store.delete(&keys::gc_list(list)).await?;
        }
        Ok(remainder)
    }

    async fn roll(&mut self, call: u64) -> Result<HashSet<Object>, CollectError> {
        let roots = roll::roots(self.store, call, self.options, &mut self.report).await?;
        let layers =
            roots.iter().filter_map(|root| if let Object::Layer(id) = root { Some(id) } else { None });
        self.report.busy_keys = layers.map(|&id| keys::blob(id)).collect();
        Ok(roots)
    }
}

/// Ends the time for rescues, and spares what has been rescued. The final list may have more than will go.
async fn finalise(store: &Store, turn: &Turn, marker: &mut Marker) -> Result<state::ListId, CollectError> {
    let list = state::write_list(store, marker.census.get_mut().garbage().map(|(object, _)| object)).await?;
    let finalise =
        |state: &mut State| state.verdict.iter_mut().for_each(|it| (it.list, it.is_final) = (list, true));
    let verdict = turn.change(finalise).await?.verdict.ok_or(CollectError::Displaced)?;
    marker.mark_held(verdict.rescued).await.map(|()| list)
}
