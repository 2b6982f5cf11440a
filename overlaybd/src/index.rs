//! The index of one sealed layer, and the merged index of a stack of them.

use crate::{DATA_START, ENTRY_SIZE, Extent, ExtentMap, Sliceable, Target, entry, overlapping};

#[derive(Clone, Debug, thiserror::Error, PartialEq, Eq)]
pub enum IndexError {
    #[error("the index has {0} bytes, which is not a whole number of entries")]
    Cut(usize),
    #[error("the entry for disk offset {0} overlaps the one before it, or is out of order")]
    Disorder(u64),
    #[error("the entry for disk offset {0} points outside the layer's data")]
    OutsideData(u64),
}

/// What one layer holds: ascending extents that do not overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Index {
    extents: Vec<Extent<Target>>,
}

impl Index {
    /// Reads and checks LSMT entries. `data_end` is the position at which the layer's data stops.
    pub fn decode(bytes: &[u8], data_end: u64) -> Result<Self, IndexError> {
        let (entries, []) = bytes.as_chunks::<ENTRY_SIZE>() else {
            return Err(IndexError::Cut(bytes.len()));
        };
        let mut extents: Vec<Extent<Target>> = Vec::new();
        for extent in entries.iter().filter_map(entry::decode).filter(|extent| extent.length > 0) {
            if extents.last().is_some_and(|last| last.end() > extent.start) {
                return Err(IndexError::Disorder(extent.start));
            }
            if let Target::Data(position) = extent.value
                && (position < DATA_START || position.saturating_add(extent.length) > data_end)
            {
                return Err(IndexError::OutsideData(extent.start));
            }
            extent.append_to(&mut extents);
        }
        Ok(Self { extents })
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.extents.len() * ENTRY_SIZE);
        self.extents.iter().for_each(|&extent| entry::encode(extent, &mut bytes));
        bytes
    }

    pub fn extents(&self) -> &[Extent<Target>] {
        &self.extents
    }
}

impl From<ExtentMap<Target>> for Index {
    fn from(map: ExtentMap<Target>) -> Self {
        Self { extents: map.into_sorted() }
    }
}

/// Where a stack keeps some bytes: which layer, counted from the lowest, and the position in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub layer: usize,
    pub position: u64,
}

impl Sliceable for Place {
    fn skip(self, bytes: u64) -> Self {
        Self { position: self.position + bytes, ..self }
    }
}

/// The data that is visible through a stack. Whatever it does not cover reads as zeros.
#[derive(Debug, Default)]
pub struct MergedIndex {
    extents: Vec<Extent<Place>>,
}

impl MergedIndex {
    /// Merges indexes that are given lowest first.
    pub fn new<'a>(layers: impl IntoIterator<Item = &'a Index>) -> Self {
        let mut visible = ExtentMap::default();
        for (layer, index) in layers.into_iter().enumerate() {
            for &Extent { start, length, value } in &index.extents {
                match value {
                    Target::Data(position) => {
                        visible.insert(Extent { start, length, value: Place { layer, position } });
                    }
                    Target::Zero => visible.remove(start, start + length),
                }
            }
        }
        Self { extents: visible.into_sorted() }
    }

    /// The data inside `start..end`, ascending and clipped to that range.
    pub fn lookup(&self, start: u64, end: u64) -> impl Iterator<Item = Extent<Place>> {
        overlapping(&self.extents, start, end)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::SECTOR_SIZE;

    fn encoded(extents: &[(u64, u64, Target)]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for &(start, length, value) in extents {
            entry::encode(Extent { start, length, value }, &mut bytes);
        }
        bytes
    }

    #[test]
    fn damaged_indexes_are_refused() {
        let overlap = encoded(&[(0, 1024, Target::Zero), (512, 512, Target::Zero)]);
        assert_eq!(Index::decode(&overlap, DATA_START), Err(IndexError::Disorder(512)));
        assert_eq!(Index::decode(&overlap[..20], DATA_START), Err(IndexError::Cut(20)));
        for position in [0, DATA_START + 512] {
            let outside = encoded(&[(0, 1024, Target::Data(position))]);
            assert_eq!(Index::decode(&outside, DATA_START + 1024), Err(IndexError::OutsideData(0)));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_highest_and_latest_entry_wins(
            layers in prop::collection::vec(prop::collection::vec((0..60u64, 1..20u64, any::<bool>()), 0..8), 1..5),
            (from, count) in (0..80u64, 0..80u64),
        ) {
            let mut model = [None; 160];
            let mut indexes = Vec::new();
            for (layer, writes) in layers.iter().enumerate() {
                let (mut map, mut position) = (ExtentMap::default(), DATA_START);
                for &(start, length, zero) in writes {
                    let value = if zero { Target::Zero } else { Target::Data(position) };
                    map.insert(Extent { start: start * SECTOR_SIZE, length: length * SECTOR_SIZE, value });
                    for sector in start..start + length {
                        model[sector as usize] = (!zero).then_some(Place { layer, position });
                        position += SECTOR_SIZE;
                    }
                }
                indexes.push(Index::decode(&Index::from(map).encode(), position).unwrap());
            }

            let mut found = vec![None; count as usize];
            for extent in MergedIndex::new(&indexes).lookup(from * SECTOR_SIZE, (from + count) * SECTOR_SIZE) {
                for at in (0..extent.length).step_by(SECTOR_SIZE as usize) {
                    found[((extent.start + at) / SECTOR_SIZE - from) as usize] = Some(extent.value.skip(at));
                }
            }
            prop_assert_eq!(&found[..], &model[from as usize..][..count as usize]);
        }
    }
}
