//! Seeded random stacks of layers, against umoci.
//!
//! Names come from a few short lists, so entries keep landing on each other. Only `d*` and `l*` are used as
//! parents and only directories or symlinks get those names, since umoci refuses a file as a parent.

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tar::EntryType;

use crate::layers::{Item, dir, file, hard_link, node, noise, symlink, tar};
use crate::tree::assert_same_as_umoci;

const DIRECTORIES: [&str; 3] = ["d0", "d1", "d2"];
const LEAVES: [&str; 4] = ["f0", "f1", "f2", "f3"];
const PARENTS: [&str; 4] = ["d0", "d1", "d2", "l0"];

struct Generator(Xoshiro256PlusPlus);

impl Generator {
    fn pick(&mut self, names: &[&'static str]) -> &'static str {
        names.choose(&mut self.0).unwrap()
    }

    fn parent(&mut self, names: &[&'static str]) -> String {
        (0..self.0.random_range(0..3)).map(|_| format!("{}/", self.pick(names))).collect()
    }

    fn path(&mut self, names: &[&'static str]) -> String {
        self.parent(&PARENTS) + self.pick(names)
    }

    fn file(&mut self, path: &str) -> Item {
        let length = *[0, 1, 4095, 4096, 4097, 70_000].choose(&mut self.0).unwrap();
        let content = noise(self.0.random(), length);
        self.decorate(file(path, content))
    }

    fn decorate(&mut self, item: Item) -> Item {
        let time =
            format!("{}.{:09}", self.0.random_range(0..1_500_000_000), self.0.random_range(0..1_000_000_000));
        let item = item
            .mode(self.0.random::<u32>() & 0o7777)
            .owner(self.0.random_range(0..100_000), 5)
            .pax("mtime", time);
        let names = ["trusted.a", "trusted.b"];
        (0..self.0.random_range(0..3)).fold(item, |item, _| {
            item.xattr(self.pick(&names), noise(self.0.random(), self.0.random_range(1..150)))
        })
    }

    fn step(&mut self) -> Vec<Item> {
        let leaf = self.path(&LEAVES);
        match self.0.random_range(0..16) {
            0..4 => vec![self.file(&leaf)],
            4..7 => {
                let path = self.path(&PARENTS);
                vec![self.decorate(dir(path))]
            }
            // These lead only to `d*`, which are never symlinks, so there are no loops.
            7..9 => {
                let target = format!(
                    "{}{}{}",
                    self.pick(&["", "/", "../"]),
                    self.parent(&DIRECTORIES),
                    self.pick(&DIRECTORIES)
                );
                vec![symlink(self.path(&["l0"]), target)]
            }
            9 => vec![self.file(&leaf), hard_link(self.path(&["h0", "h1"]), leaf)],
            10 => vec![self.decorate(node(EntryType::Fifo, leaf))],
            // A directory where files come and go, big enough to be indexed
            11 => {
                let parent = self.parent(&PARENTS);
                let names = self.0.random_range(0..100)..self.0.random_range(100..200);
                names.map(|index| file(format!("{parent}{index:030}"), "")).collect()
            }
            12 => vec![self.decorate(dir(&leaf)), self.file(&format!("{leaf}/inside"))],
            13..15 => {
                vec![file(self.path(&[".wh.d0", ".wh.d1", ".wh.l0", ".wh.f0", ".wh.f1", ".wh.h0"]), "")]
            }
            _ => vec![file(self.path(&[".wh..wh..opq"]), "")],
        }
    }

    fn layer(&mut self) -> Vec<u8> {
        tar((0..self.0.random_range(0..25)).flat_map(|_| self.step()))
    }
}

/// `AENV_TEST_SEEDS=N` tries more.
#[test]
#[ignore = "needs root"]
fn random_stacks_match_umoci() {
    let seeds = std::env::var("AENV_TEST_SEEDS").map_or(40, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut generator = Generator(Xoshiro256PlusPlus::seed_from_u64(seed));
        let layers: Vec<_> = (0..2 + seed % 4).map(|_| generator.layer()).collect();
        assert_same_as_umoci(&layers);
    }
}
