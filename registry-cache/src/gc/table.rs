//! A map that is filled once and takes no more memory than its entries, since there are millions.

pub struct Table<K, V>(Vec<(K, V)>);

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: Ord + Copy, V> Table<K, V> {
    /// `merge` folds a second entry for a key into the first.
    pub fn new(mut entries: Vec<(K, V)>, merge: impl Fn(&mut V, &V)) -> Self {
        entries.sort_unstable_by_key(|(key, _)| *key);
        entries
            .dedup_by(|later, first| (later.0 == first.0).then(|| merge(&mut first.1, &later.1)).is_some());
        entries.shrink_to_fit();
        Self(entries)
    }

    pub fn get(&self, key: K) -> Option<&V> {
        self.position(key).map(|at| &self.0[at].1)
    }

    pub fn get_mut(&mut self, key: K) -> Option<&mut V> {
        self.position(key).map(|at| &mut self.0[at].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &V)> {
        self.0.iter().map(|(key, value)| (*key, value))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    fn position(&self, key: K) -> Option<usize> {
        self.0.binary_search_by_key(&key, |(key, _)| *key).ok()
    }
}
