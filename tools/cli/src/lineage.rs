//! `aenv snapshot tree`.
//!
//! A sandbox may take thousands of snapshots in a row. So an only child is drawn straight below its parent and only a
//! fork indents, the JSON is flat, and nothing here recurses.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::list::{self, size};

const COLUMNS: [&str; 7] = ["SNAPSHOT", "NAME", "SANDBOX", "EXCLUSIVE", "WITH DESCENDANTS", "STATE", "AGE"];

struct Place<'a> {
    id: &'a str,
    /// `None` for an origin: an image, a template, or a snapshot that is deleted or was not asked for.
    snapshot: Option<&'a Value>,
    /// Its index among the places, which is lower than this one's.
    parent: Option<usize>,
    depth: usize,
    /// What is drawn before its ID.
    branches: String,
    subtree_bytes: u64,
}

/// With `top`, only that snapshot and its descendants.
pub fn print(snapshots: &[Value], top: Option<&str>, json: bool) -> Result<()> {
    let (places, now) = (arrange(snapshots, top), Timestamp::now());
    let text = if json {
        format!("{:#}\n", places.iter().map(Place::json).collect::<Value>())
    } else if places.is_empty() {
        String::new()
    } else {
        list::aligned(COLUMNS, places.iter().map(|place| list::cells(place.row(now)))) + "\n"
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// Each comes after its parent, and children are oldest first.
fn arrange<'a>(snapshots: &'a [Value], top: Option<&'a str>) -> Vec<Place<'a>> {
    let id_of = |snapshot: &'a Value| snapshot["snapshotID"].as_str().unwrap_or_default();
    let mut by_age: Vec<_> = snapshots.iter().collect();
    by_age.sort_by_cached_key(|it| it["createdAt"].as_str().and_then(|at| at.parse::<Timestamp>().ok()));
    let by_id: HashMap<_, _> = by_age.iter().map(|it| (id_of(it), *it)).collect();
    let (mut children, mut roots) = (HashMap::<_, Vec<_>>::new(), Vec::new());
    for snapshot in by_age {
        let parent = snapshot["parentID"].as_str();
        parent.inspect(|parent| children.entry(*parent).or_default().push(id_of(snapshot)));
        roots.extend(parent.map_or(Some(id_of(snapshot)), |it| (!by_id.contains_key(it)).then_some(it)));
    }

    let roots = top.map_or(roots, |top| vec![top]);
    // An ID, its parent's index, what is drawn before it, and what is drawn before those below it.
    let mut stack: Vec<_> =
        roots.into_iter().rev().map(|id| (id, None, String::new(), String::new())).collect();
    let (mut places, mut seen) = (Vec::<Place>::new(), HashSet::new());
    while let Some((id, parent, branches, below)) = stack.pop() {
        if !seen.insert(id) {
            continue;
        }
        let own = children.get(id).map_or(&[][..], Vec::as_slice);
        for (index, child) in own.iter().enumerate().rev() {
            let (branch, further) = match (own.len(), parent) {
                (1, Some(_)) => ("", ""),
                (count, _) if index + 1 == count => ("└─ ", "   "),
                _ => ("├─ ", "│  "),
            };
            stack.push((*child, Some(places.len()), format!("{below}{branch}"), format!("{below}{further}")));
        }
        let (snapshot, depth) = (by_id.get(id).copied(), parent.map_or(0, |it: usize| places[it].depth + 1));
        let subtree_bytes = snapshot.and_then(|it| it["exclusiveBytes"].as_u64()).unwrap_or(0);
        places.push(Place { id, snapshot, parent, depth, branches, subtree_bytes });
    }
    for index in (0..places.len()).rev() {
        if let Place { parent: Some(parent), subtree_bytes, .. } = places[index] {
            places[parent].subtree_bytes += subtree_bytes;
        }
    }
    places
}

impl Place<'_> {
    fn json(&self) -> Value {
        let mut item = self.snapshot.cloned().unwrap_or_else(|| json!({ "snapshotID": self.id }));
        item["origin"] = self.snapshot.is_none().into();
        (item["depth"], item["subtreeBytes"]) = (self.depth.into(), self.subtree_bytes.into());
        item
    }

    fn row(&self, now: Timestamp) -> [Option<String>; COLUMNS.len()] {
        let [_, name, sandbox, _, _, exclusive, state, age, _] =
            crate::snapshot::row(self.snapshot.unwrap_or(&Value::Null), now);
        let name = if self.snapshot.is_some() { name } else { Some("(origin)".into()) };
        [
            Some(format!("{}{}", self.branches, self.id)),
            name,
            sandbox,
            exclusive,
            Some(size(self.subtree_bytes)),
            state,
            age,
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn snapshots(links: impl IntoIterator<Item = (String, String)>) -> Vec<Value> {
        let one = |(second, (id, parent))| {
            let at = Timestamp::from_second(second).unwrap();
            json!({ "snapshotID": id, "parentID": parent, "createdAt": at, "exclusiveBytes": 1 })
        };
        (0..).zip(links).map(one).collect()
    }

    fn drawn(places: &[Place]) -> Vec<String> {
        places.iter().map(|it| format!("{}{} {}", it.branches, it.id, it.subtree_bytes)).collect()
    }

    #[test]
    fn only_forks_indent() {
        let links = ["a<image", "b<a", "c<b", "d<b", "e<c", "f<gone", "g<image"];
        let mut all =
            snapshots(links.map(|it| it.split_once('<').map(|(a, b)| (a.into(), b.into())).unwrap()));
        all.reverse();
        assert_eq!(
            drawn(&arrange(&all, None)),
            [
                "image 6",
                "├─ a 5",
                "│  b 4",
                "│  ├─ c 2",
                "│  │  e 1",
                "│  └─ d 1",
                "└─ g 1",
                "gone 1",
                "└─ f 1"
            ]
        );
        assert_eq!(drawn(&arrange(&all, Some("c"))), ["c 2", "└─ e 1"]);
    }

    #[test]
    fn a_long_chain_stays_narrow() {
        let all = snapshots((0..20_000).map(|step| ((step + 1).to_string(), step.to_string())));
        let places = arrange(&all, None);
        assert_eq!((places[0].subtree_bytes, places[20_000].depth), (20_000, 20_000));
        assert_eq!(places[20_000].branches, "   ");
    }
}
