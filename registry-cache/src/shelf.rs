//! Decoded things, shared while anyone uses them and kept for a while after, within a bound on their size.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};
use std::time::Instant;

use lru::LruCache;

pub struct Shelf<K, V> {
    in_use: HashMap<K, Weak<V>>,
    recent: LruCache<K, Kept<V>>,
    size: u64,
    bound: u64,
}

struct Kept<V> {
    value: Arc<V>,
    size: u64,
    used: Instant,
}

impl<K: Hash + Eq + Clone, V> Shelf<K, V> {
    pub fn new(bound: u64) -> Self {
        Self { in_use: HashMap::new(), recent: LruCache::unbounded(), size: 0, bound }
    }

    pub fn get(&mut self, key: &K) -> Option<Arc<V>> {
        if let Some(kept) = self.recent.get_mut(key) {
            kept.used = Instant::now();
        }
        self.in_use.get(key)?.upgrade()
    }

    /// The latest is kept whatever its size.
    pub fn put(&mut self, key: K, value: Arc<V>, size: u64) {
        if self.in_use.len() == self.in_use.capacity() {
            self.in_use.retain(|_, value| value.strong_count() > 0);
            self.in_use.reserve(self.in_use.len());
        }
        self.in_use.insert(key.clone(), Arc::downgrade(&value));
        self.size += size;
        self.size -=
            self.recent.put(key, Kept { value, size, used: Instant::now() }).map_or(0, |old| old.size);
        while self.size > self.bound && self.recent.len() > 1 {
            self.size -= self.recent.pop_lru().map_or(0, |(_, kept)| kept.size);
        }
    }

    /// Stops keeping those of the `fleeting` that nobody has asked for `since`.
    pub fn drop_idle(&mut self, since: Instant, fleeting: impl Fn(&V) -> bool) {
        let idle = self.recent.iter().rev().take_while(|(_, kept)| kept.used < since);
        let keys: Vec<_> =
            idle.filter(|(_, kept)| fleeting(&kept.value)).map(|(key, _)| key.clone()).collect();
        for key in keys {
            self.size -= self.recent.pop(&key).map_or(0, |kept| kept.size);
        }
    }

    pub fn drop_unused(&mut self) {
        self.recent.clear();
        self.size = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_use_or_recent_is_found_and_the_rest_is_let_go() {
        let (mut shelf, used) = (Shelf::new(30), Arc::new(0));
        shelf.put(0, used.clone(), 10);
        for key in 1..1000 {
            shelf.put(key, Arc::new(key), 10);
            shelf.get(&1);
        }
        assert_eq!((0..1000).filter(|key| shelf.get(key).is_some()).collect::<Vec<_>>(), [0, 1, 998, 999]);
        assert!(shelf.in_use.len() < 32);
        shelf.drop_unused();
        assert_eq!((shelf.get(&0), shelf.get(&1)), (Some(used), None));
    }

    #[test]
    fn only_what_is_both_fleeting_and_idle_goes_before_its_turn() {
        let mut shelf = Shelf::new(100);
        (0..6).for_each(|key| shelf.put(key, Arc::new(key), 10));
        std::thread::sleep(std::time::Duration::from_millis(1));
        let since = Instant::now();
        shelf.get(&1);
        shelf.drop_idle(since, |value| value % 2 == 1);
        assert_eq!((0..6).filter(|key| shelf.get(key).is_some()).collect::<Vec<_>>(), [0, 1, 2, 4]);
        assert_eq!(shelf.size, 40);
    }
}
