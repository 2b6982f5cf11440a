//! Who is in the cluster. These are the keys under `PREFIX/v1/roster/` in etcd:
//!
//! | Key | Value | Lasts |
//! |---|---|---|
//! | `nodes/ID` | A [`Registration`] in JSON | Until a day after the node is given up |
//! | `alive/ID` | | While the node renews its lease |
//! | `draining/ID` | | Until an operator ends it |
//! | `lost/ID` | | From when the node is given up, for a day or until it returns |
//! | `schedulers/ID` | | While that scheduler renews its lease |

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aenv_registry_cache::MemberId;
use aenv_routing::ids::Tag;
use serde::{Deserialize, Serialize};

use crate::{Contact, rank};

pub(crate) const NODES: &str = "nodes";
pub(crate) const ALIVE: &str = "alive";
pub(crate) const DRAINING: &str = "draining";
pub(crate) const LOST: &str = "lost";
pub(crate) const SCHEDULERS: &str = "schedulers";

/// The keys and their values.
pub type Entries = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registration {
    pub id: MemberId,
    pub name: String,
    pub address: String,
    /// Where it serves chunks, if it does.
    pub peer_address: Option<String>,
    /// Memory can be restored only where this is the same as where it was saved.
    pub vmm: serde_json::Value,
    /// Of aenv.
    pub version: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ready,
    /// It takes no sandboxes, and passes on those that it has.
    Draining,
    /// Its lease has run out.
    Away,
    /// It has been given up.
    Lost,
}

#[derive(Debug)]
pub struct Member {
    pub registration: Registration,
    pub state: State,
}

impl Member {
    pub fn id(&self) -> MemberId {
        self.registration.id
    }

    pub fn is_alive(&self) -> bool {
        matches!(self.state, State::Ready | State::Draining)
    }

    pub fn contact(&self) -> Contact {
        Contact { id: self.id(), address: self.registration.address.clone() }
    }
}

#[derive(Default)]
pub struct Roster {
    entries: Entries,
    members: BTreeMap<MemberId, Arc<Member>>,
    by_tag: HashMap<Tag, Vec<Arc<Member>>>,
}

impl Roster {
    /// What it does not understand, it leaves out.
    pub fn new(entries: Entries) -> Self {
        let (mut members, mut by_tag) = (BTreeMap::new(), HashMap::<_, Vec<_>>::new());
        let values = entries.iter().filter(|(key, _)| key.starts_with(NODES)).map(|(_, value)| value);
        for registration in values.filter_map(|value| serde_json::from_slice::<Registration>(value).ok()) {
            let is = |kind| entries.contains_key(&format!("{kind}/{}", registration.id));
            let state = match (is(ALIVE), is(DRAINING), is(LOST)) {
                (true, false, _) => State::Ready,
                (true, true, _) => State::Draining,
                (false, _, false) => State::Away,
                (false, _, true) => State::Lost,
            };
            let member = Arc::new(Member { registration, state });
            by_tag.entry(Tag::of_node(member.id())).or_default().push(member.clone());
            members.insert(member.id(), member);
        }
        Self { entries, members, by_tag }
    }

    pub fn entries(&self) -> &Entries {
        &self.entries
    }

    pub fn members(&self) -> impl Iterator<Item = &Arc<Member>> + Clone {
        self.members.values()
    }

    pub fn member(&self, id: MemberId) -> Option<&Arc<Member>> {
        self.members.get(&id)
    }

    pub fn tagged(&self, tag: Tag) -> &[Arc<Member>] {
        self.by_tag.get(&tag).map_or(&[], Vec::as_slice)
    }

    /// The living nodes, the ready ones first, in an order that everyone would choose for this key.
    pub fn ranked(&self, key: &[u8]) -> Vec<Contact> {
        let mut living: Vec<_> = self.members().filter(|member| member.is_alive()).collect();
        living.sort_by_cached_key(|member| (member.state != State::Ready, rank(key, &member.id().0)));
        living.into_iter().map(|member| member.contact()).collect()
    }

    /// How many nodes are in each state.
    pub fn census(&self) -> [(&'static str, u64); 4] {
        [("ready", State::Ready), ("draining", State::Draining), ("away", State::Away), ("lost", State::Lost)]
            .map(|(name, state)| (name, self.members().filter(|it| it.state == state).count() as u64))
    }

    /// The IDs of those that live, in order.
    pub fn schedulers(&self) -> impl Iterator<Item = &str> {
        let rest = self.entries.range(SCHEDULERS.to_owned()..);
        rest.map_while(|(key, _)| key.strip_prefix(SCHEDULERS)?.strip_prefix('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_are_pinned() {
        let id = "0101010101010101";
        let value = format!(
            r#"{{"id":"{id}","name":"n","address":"a:1","peer_address":null,"vmm":{{}},"version":"1"}}"#
        );
        for (marks, state) in [
            (&["alive", "lost"][..], State::Ready),
            (&["alive", "draining"], State::Draining),
            (&["draining"], State::Away),
            (&["lost"], State::Lost),
        ] {
            let mut entries: Entries =
                marks.iter().map(|mark| (format!("{mark}/{id}"), Vec::new())).collect();
            entries.insert(format!("nodes/{id}"), value.clone().into());
            entries.extend([("nodes/newer".into(), "?".into()), ("schedulers/s".into(), Vec::new())]);
            let roster = Roster::new(entries);
            let [member] = roster.tagged(Tag::of_node(id.parse().unwrap())) else { panic!() };
            assert_eq!(
                (member.state, serde_json::to_string(&member.registration).unwrap()),
                (state, value.clone())
            );
            assert_eq!((roster.members().count(), roster.schedulers().collect()), (1, vec!["s"]));
        }
    }
}
