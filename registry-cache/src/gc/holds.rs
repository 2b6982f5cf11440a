//! What this process is using, and what it has heard is condemned.
//!
//! One lock covers both. So each hold is either taken before a list arrives, and is then in the roots that
//! answer it, or after, and is then checked against it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::object::{Object, Tag};
use super::state::{ListId, State};
use crate::PackId;
use crate::pack::Location;

/// Changes whenever a collection may have removed something. What was read from the store under one
/// generation says nothing of the next. The default is one that never was.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Generation(u32);

/// A location, and the generation in which the store said so.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    pub location: Location,
    pub generation: Generation,
}

#[derive(Clone, Default)]
pub struct Holds(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    counts: HashMap<Object, usize>,
    changes: u32,
    list: Option<ListId>,
    condemned: Vec<Tag>,
    retired: HashSet<Tag>,
}

impl Table {
    fn generation(&self) -> Generation {
        Generation(self.changes + 1)
    }

    fn fate(&self, object: Object) -> Fate {
        match object.tag() {
            tag if self.retired.contains(&tag) => Fate::Retired,
            tag if self.condemned.binary_search(&tag).is_ok() => Fate::Condemned,
            _ => Fate::Clear,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Clear,
    Condemned,
    Retired,
}

/// Keeps something from being collected, with all that it refers to, until it is dropped.
pub struct Hold {
    holds: Holds,
    object: Object,
}

impl Hold {
    pub(crate) fn generation(&self) -> Generation {
        self.holds.generation()
    }

    /// Whether no collection is known to have designs on this pack.
    pub(crate) fn is_clear(&self, pack: PackId) -> bool {
        self.holds.fate(Object::Pack(pack)) == Fate::Clear
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.object.fmt(f)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = self.holds.0.lock().counts.entry(self.object) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

impl Holds {
    /// For what is new, or is safe already because something that is held refers to it.
    pub fn hold(&self, object: Object) -> Hold {
        self.hold_in(&mut self.0.lock(), object)
    }

    /// Holds a pack in which a duplicate was found, unless it may be gone or going.
    fn hold_sighted(&self, sighting: Sighting) -> Option<Hold> {
        let (mut table, pack) = (self.0.lock(), Object::Pack(sighting.location.pack));
        (sighting.generation == table.generation() && table.fate(pack) == Fate::Clear)
            .then(|| self.hold_in(&mut table, pack))
    }

    pub fn generation(&self) -> Generation {
        self.0.lock().generation()
    }

    pub(super) fn fate(&self, object: Object) -> Fate {
        self.0.lock().fate(object)
    }

    pub(super) fn list(&self) -> Option<ListId> {
        self.0.lock().list
    }

    pub(super) fn roots(&self) -> Vec<Object> {
        self.0.lock().counts.keys().copied().collect()
    }

    /// Takes in a state. `condemned` is its list, unless that is the one that is known already.
    pub(super) fn hear(&self, state: &State, condemned: Option<Vec<Tag>>) {
        let mut table = self.0.lock();
        table.retired = state.retired.iter().flatten().copied().collect();
        if let Some(condemned) = condemned {
            table.list = state.verdict.as_ref().map(|verdict| verdict.list);
            table.condemned = condemned;
            table.changes += 1;
        }
    }

    /// Makes all that was read so far count as old.
    pub(super) fn start_generation(&self) {
        self.0.lock().changes += 1;
    }

    fn hold_in(&self, table: &mut Table, object: Object) -> Hold {
        *table.counts.entry(object).or_default() += 1;
        Hold { holds: self.clone(), object }
    }
}

/// The packs that one layer will refer to, held until it has been written.
#[derive(Clone)]
pub struct PackHolds {
    holds: Holds,
    packs: Arc<Mutex<HashMap<PackId, Hold>>>,
}

impl PackHolds {
    pub fn new(holds: Holds) -> Self {
        Self { holds, packs: Arc::default() }
    }

    /// An ID for a pack that is about to be written.
    pub fn new_pack(&self) -> PackId {
        let id = PackId::random();
        self.packs.lock().insert(id, self.holds.hold(Object::Pack(id)));
        id
    }

    /// The location, if it may be referred to.
    pub fn admit(&self, sighting: Sighting) -> Option<Location> {
        if let Entry::Vacant(place) = self.packs.lock().entry(sighting.location.pack) {
            place.insert(self.holds.hold_sighted(sighting)?);
        }
        Some(sighting.location)
    }
}
