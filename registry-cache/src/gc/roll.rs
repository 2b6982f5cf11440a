//! Calling the roll: waiting until every member has answered a call, and fencing those that may be.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use tokio::time::Instant;

use super::card::{Card, Role, Standing};
use super::state::State;
use super::{CONCURRENT_REQUESTS, CollectError, Object, Options, Report, Stage};
use crate::store::keys;
use crate::{Catalogue, Deed, MemberId, Result, Store};

/// The roots of all members, once each has heard `call`, which must be in the state already.
pub async fn roots(
    store: &Store,
    call: u64,
    options: &Options,
    report: &mut Report,
) -> Result<HashSet<Object>, CollectError> {
    let (asked, mut told) = (Instant::now(), false);
    let (mut roots, mut cards) = (HashSet::new(), Card::all(store).await?);
    loop {
        let mut waiting = Vec::new();
        for card in cards {
            let silence = Timestamp::now().duration_since(card.written_at).try_into().unwrap_or_default();
            let is_overdue = match card.role {
                Role::Import => asked.elapsed().max(silence) >= options.grace,
                Role::Node => asked.elapsed() >= options.pace.node_patience,
            };
            let had_its_chance = asked.elapsed() >= options.pace.least_patience;
            match (card.standing, card.role) {
                // Whoever fenced it may have been killed half way.
                (Standing::Fenced, _) if !options.dry_run => disarm(store, &card).await?,
                (Standing::Fenced, _) => {}
                (Standing::Resting, _) => roots.extend(card.roots),
                _ if card.call >= call => roots.extend(card.roots),
                _ if !had_its_chance => waiting.push(card),
                (_, Role::Import) if is_overdue => {
                    if !options.dry_run {
                        fence(store, card.id).await?;
                    }
                    report.fenced.push(card.to_string());
                }
                // A dry run does not wait out the grace.
                (_, role) if options.dry_run && (is_overdue || role == Role::Import) => {
                    report.silent.push(card.to_string());
                    roots.extend(card.roots);
                }
                (_, Role::Node) if is_overdue => {
                    return Err(CollectError::SilentNode { node: card.to_string(), id: card.id });
                }
                _ => waiting.push(card),
            }
        }
        if waiting.is_empty() {
            return Ok(roots);
        }
        if asked.elapsed() >= options.pace.least_patience && !std::mem::replace(&mut told, true) {
            options.report(Stage::AwaitingMembers(waiting.iter().map(Card::to_string).collect()));
        }
        tokio::time::sleep(options.pace.busy_poll / 4).await;
        let reads = stream::iter(waiting).map(|card| Card::read(store, card.id));
        let found: Vec<_> = reads.buffer_unordered(CONCURRENT_REQUESTS).try_collect().await?;
        cards = found.into_iter().flatten().map(|(card, _)| card).collect();
    }
}

/// Makes a call without having the turn, and returns its number. With nobody to answer, it writes nothing.
pub async fn call_aside(store: &Store) -> Result<u64> {
    if Card::all(store).await?.iter().all(|card| card.standing != Standing::Active) {
        return Ok(0);
    }
    loop {
        let (mut state, version) = State::read(store).await?;
        state.call_again();
        if state.write(store, version.as_ref()).await? {
            return Ok(state.call);
        }
    }
}

/// Gives a member up: what only it needs can be collected, it can publish nothing more, and the
/// sandboxes that it was running are lost.
/// Returns who it was, or `None` if there is no such member.
pub async fn fence(store: &Store, id: MemberId) -> Result<Option<Card>> {
    let card = fence_card(store, id).await?;
    if card.as_ref().is_some_and(|card| card.role == Role::Node) {
        Catalogue::new(store.clone()).void_deeds_of(id, &|_, _| {}).await?;
    }
    Ok(card)
}

/// The same for a node, even one that has left no card. `see` is shown every deed, with whether it is void.
pub async fn fence_node(store: &Store, id: MemberId, see: &(dyn Fn(Deed, bool) + Sync)) -> Result<()> {
    fence_card(store, id).await?;
    Catalogue::new(store.clone()).void_deeds_of(id, see).await
}

async fn fence_card(store: &Store, id: MemberId) -> Result<Option<Card>> {
    while let Some((mut card, version)) = Card::read(store, id).await? {
        (card.standing, card.roots) = (Standing::Fenced, Vec::new());
        if card.write(store, Some(&version)).await? {
            disarm(store, &card).await?;
            return Ok(Some(card));
        }
    }
    Ok(None)
}

/// Makes sure that no write of a name by a fenced member can still succeed.
async fn disarm(store: &Store, card: &Card) -> Result<()> {
    let catalogue = Catalogue::new(store.clone());
    for name in &card.publishing {
        catalogue.outdate_name(name).await?;
    }
    match card.role {
        Role::Import => store.delete(&keys::member(card.id)).await,
        // It may come back, and must then be able to tell this from a store that is away.
        Role::Node => Ok(()),
    }
}
