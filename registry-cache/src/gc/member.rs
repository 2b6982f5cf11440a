//! A process's side of the agreement: registering, answering calls, and rescuing what it comes to need.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Pace;
use super::card::{Card, Role, Standing};
use super::holds::{Fate, Holds};
use super::object::Object;
use super::state::{self, State};
use crate::store::{Version, keys};
use crate::{Error, MemberId, Name, Result, Store};

/// Who a process is to the collectors.
#[derive(Clone, Debug)]
pub struct Membership {
    pub id: MemberId,
    pub role: Role,
    /// For people.
    pub place: String,
    pub pace: Pace,
    /// A node that was fenced may join again only with this: it has dropped all that it held then.
    pub is_starting_anew: bool,
}

impl Membership {
    pub fn import() -> Self {
        Self {
            id: MemberId::random(),
            role: Role::Import,
            place: super::this_process(),
            pace: Pace::default(),
            is_starting_anew: false,
        }
    }

    /// A node must keep its ID across restarts.
    pub fn node(id: MemberId, home: &std::path::Path) -> Self {
        let place = format!("{}, {}", super::this_host(), home.display());
        Self { id, role: Role::Node, place, pace: Pace::default(), is_starting_anew: false }
    }

    /// Tells the collectors that a node which is not running needs only `roots`, and need not be waited for.
    pub async fn rest(self, store: &Store, roots: Vec<Object>) -> Result<()> {
        loop {
            let (earlier, version) = Card::read(store, self.id).await?.unzip();
            // It must still learn that when it next starts.
            if earlier.is_some_and(|card| card.standing == Standing::Fenced) {
                return Ok(());
            }
            if roots.is_empty() {
                return store.delete(&keys::member(self.id)).await;
            }
            let mut card = Card::new(self.id, self.role, self.place.clone());
            (card.standing, card.roots) = (Standing::Resting, roots.clone());
            if card.write(store, version.as_ref()).await? {
                return Ok(());
            }
        }
    }
}

pub(crate) struct Member {
    who: Membership,
    store: Store,
    holds: Holds,
    /// Lets go of what is open only in case it is wanted again, so that it is not reported as a root.
    shed: Box<dyn Fn() + Send + Sync>,
    /// Held for each exchange with the store, so that states are heard, and cards written, in order.
    exchange: tokio::sync::Mutex<Exchange>,
    standing: watch::Sender<Option<Standing>>,
    /// How many are writing each name, and how often one has been added.
    publishing: Mutex<HashMap<Name, usize>>,
    announcements: AtomicU64,
}

struct Exchange {
    heard: u64,
    answered: u64,
    announced: u64,
    written: Instant,
}

/// A name that the collectors have been told may be written.
pub struct Announced<'a> {
    member: &'a Member,
    name: Name,
}

impl Drop for Announced<'_> {
    fn drop(&mut self) {
        self.member.publishing.lock().retain(|name, writers| {
            *writers -= usize::from(*name == self.name);
            *writers > 0
        });
    }
}

impl Member {
    pub fn new(who: Membership, store: Store, holds: Holds, shed: Box<dyn Fn() + Send + Sync>) -> Self {
        let exchange = Exchange { heard: 0, answered: 0, announced: 0, written: Instant::now() }.into();
        let (standing, publishing, announcements) = Default::default();
        Self { who, store, holds, shed, exchange, standing, publishing, announcements }
    }

    /// Registers, unless that has been done.
    pub async fn join(&self) -> Result<()> {
        if self.standing.borrow().is_none() {
            let mut exchange = self.exchange.lock().await;
            if self.standing.borrow().is_none() {
                self.hear(&mut exchange).await?;
                let call = exchange.heard;
                self.register(&exchange).await?;
                // A collector that did not see the card has published its list before it looked.
                self.hear(&mut exchange).await?;
                self.holds.start_generation();
                exchange.answered = call;
                self.standing.send_replace(Some(Standing::Active));
            }
        }
        self.check_standing()
    }

    /// Answers the latest call. Returns how long to wait before the next look, or `None` if it is no member.
    pub async fn attend(&self) -> Result<Option<Duration>> {
        match self.join().await {
            Err(Error::Fenced(_)) => return Ok(None),
            joined => joined?,
        }
        let Pace { node_poll, busy_poll, heartbeat, .. } = self.who.pace;
        let mut exchange = self.exchange.lock().await;
        let (state, _) = self.hear(&mut exchange).await?;
        let is_import = self.who.role == Role::Import;
        if exchange.answered != exchange.heard || (is_import && exchange.written.elapsed() >= heartbeat) {
            (self.shed)();
            self.write_card(&mut exchange).await?;
        }
        Ok(Some(if is_import || state.collector.is_some() { busy_poll } else { node_poll }))
    }

    pub fn pace(&self) -> Pace {
        self.who.pace
    }

    /// Makes sure that objects which are held, and were not before, will not be deleted from now on.
    /// Returns false if it is too late for one of them. They may also have been deleted already.
    pub async fn rescue(&self, objects: &[Object]) -> Result<bool> {
        self.join().await?;
        let with = |fate| objects.iter().copied().filter(move |&object| self.holds.fate(object) == fate);
        if with(Fate::Clear).count() == objects.len() {
            return Ok(true);
        }
        let mut exchange = self.exchange.lock().await;
        loop {
            let (mut state, version) = self.hear(&mut exchange).await?;
            let condemned: Vec<_> = with(Fate::Condemned).collect();
            match &mut state.verdict {
                _ if with(Fate::Retired).next().is_some() => return Ok(false),
                Some(verdict) if !condemned.iter().all(|object| verdict.rescued.contains(object)) => {
                    if verdict.is_final {
                        return Ok(false);
                    }
                    verdict.rescued.extend(condemned);
                }
                _ => return Ok(true),
            }
            if state.write(&self.store, version.as_ref()).await? {
                return Ok(true);
            }
        }
    }

    /// Tells the collectors that a name is about to be written. Those that come together share one write.
    pub async fn announce(&self, name: &Name) -> Result<Announced<'_>> {
        self.join().await?;
        *self.publishing.lock().entry(name.clone()).or_default() += 1;
        let announced = Announced { member: self, name: name.clone() };
        let number = self.announcements.fetch_add(1, SeqCst) + 1;
        let mut exchange = self.exchange.lock().await;
        if exchange.announced < number {
            self.write_card(&mut exchange).await?;
        }
        Ok(announced)
    }

    /// Succeeds only if it has not been fenced.
    pub async fn confirm(&self) -> Result<()> {
        self.join().await?;
        self.read_card().await.map(drop)
    }

    pub async fn fenced(&self) {
        _ = self.standing.subscribe().wait_for(|standing| *standing == Some(Standing::Fenced)).await;
    }

    /// From now on it is as if fenced.
    pub async fn leave(&self) -> Result<()> {
        let _exchange = self.exchange.lock().await;
        match self.standing.send_replace(Some(Standing::Fenced)) {
            Some(_) => self.store.delete(&keys::member(self.who.id)).await,
            None => Ok(()),
        }
    }

    async fn register(&self, exchange: &Exchange) -> Result<()> {
        if self.who.role == Role::Import || self.who.is_starting_anew {
            return self.card(exchange).put(&self.store).await;
        }
        loop {
            let (earlier, version) = Card::read(&self.store, self.who.id).await?.unzip();
            if earlier.is_some_and(|card| card.standing == Standing::Fenced) {
                self.standing.send_replace(Some(Standing::Fenced));
                return Err(Error::Fenced(self.who.id));
            }
            if self.card(exchange).write(&self.store, version.as_ref()).await? {
                return Ok(());
            }
        }
    }

    async fn hear(&self, exchange: &mut Exchange) -> Result<(State, Option<Version>)> {
        let mut lost = None;
        loop {
            let (state, version) = State::read(&self.store).await?;
            // A store that is away may look empty, and must not be taken for one with no verdict.
            if version.is_none() && exchange.heard > 0 {
                self.read_card().await?;
            }
            let condemned = match state.verdict.as_ref().map(|verdict| verdict.list) {
                list if list == self.holds.list() => None,
                None => Some(Vec::new()),
                Some(list) if lost == Some(list) => return Err(Error::Missing { key: keys::gc_list(list) }),
                Some(list) => match state::read_list(&self.store, list).await? {
                    None => {
                        lost = Some(list);
                        continue;
                    }
                    found => found,
                },
            };
            self.holds.hear(&state, condemned);
            exchange.heard = state.call;
            return Ok((state, version));
        }
    }

    fn card(&self, exchange: &Exchange) -> Card {
        let mut card = Card::new(self.who.id, self.who.role, self.who.place.clone());
        (card.call, card.roots) = (exchange.heard, self.holds.roots());
        card.publishing = self.publishing.lock().keys().cloned().collect();
        card
    }

    async fn write_card(&self, exchange: &mut Exchange) -> Result<()> {
        loop {
            let version = self.read_card().await?;
            let announced = self.announcements.load(SeqCst);
            if self.card(exchange).write(&self.store, Some(&version)).await? {
                (exchange.answered, exchange.announced) = (exchange.heard, announced);
                exchange.written = Instant::now();
                return Ok(());
            }
        }
    }

    async fn read_card(&self) -> Result<Version> {
        self.check_standing()?;
        match Card::read(&self.store, self.who.id).await? {
            Some((card, version)) if card.standing == Standing::Active => Ok(version),
            // A fenced node's card stays, so this too is a store that looks empty.
            None if self.who.role == Role::Node => Err(Error::Missing { key: keys::member(self.who.id) }),
            _ => {
                self.standing.send_replace(Some(Standing::Fenced));
                Err(Error::Fenced(self.who.id))
            }
        }
    }

    fn check_standing(&self) -> Result<()> {
        match *self.standing.borrow() {
            Some(Standing::Fenced) => Err(Error::Fenced(self.who.id)),
            _ => Ok(()),
        }
    }
}
