//! The hash that orders the names of an indexed directory: ext4's "half MD4", over unsigned bytes.

/// This hash's number in the superblock and in a directory's index.
pub(super) const HALF_MD4: u8 = 1;
/// Fixed, so that a directory comes out the same every time. These are MD4's own initial values.
pub(super) const SEED: [u32; 4] = [0x6745_2301, 0xefcd_ab89, 0x98ba_dcfe, 0x1032_5476];

/// Stands for the end of a directory in `readdir`, so no name may have it.
const END_OF_DIRECTORY: u32 = 0xffff_fffe;

struct Round {
    mix: fn(u32, u32, u32) -> u32,
    constant: u32,
    words: [usize; 8],
    shifts: [u32; 4],
}

const ROUNDS: [Round; 3] = [
    Round {
        mix: |x, y, z| (x & y) | (!x & z),
        constant: 0,
        words: [0, 1, 2, 3, 4, 5, 6, 7],
        shifts: [3, 7, 11, 19],
    },
    Round {
        mix: |x, y, z| (x & y) | (x & z) | (y & z),
        constant: 0x5a82_7999,
        words: [1, 3, 5, 7, 0, 2, 4, 6],
        shifts: [3, 5, 9, 13],
    },
    Round {
        mix: |x, y, z| x ^ y ^ z,
        constant: 0x6ed9_eba1,
        words: [3, 7, 2, 6, 1, 5, 0, 4],
        shifts: [3, 9, 11, 15],
    },
];

/// Always even: the index uses the lowest bit as a flag.
pub(super) fn name_hash(name: &[u8]) -> u32 {
    let mut state = SEED;
    for start in (0..name.len()).step_by(32) {
        state = transform(state, &words(&name[start..]));
    }
    (state[1] & !1).min(END_OF_DIRECTORY - 2)
}

/// The next 32 bytes as big-endian words, each shifted into a padding made of the length that is left.
fn words(rest: &[u8]) -> [u32; 8] {
    let mut words = [u32::from_ne_bytes([rest.len() as u8; 4]); 8];
    for (word, bytes) in words.iter_mut().zip(rest.chunks(4)) {
        *word = bytes.iter().fold(*word, |word, &byte| word << 8 | u32::from(byte));
    }
    words
}

fn transform(state: [u32; 4], input: &[u32; 8]) -> [u32; 4] {
    let [mut a, mut b, mut c, mut d] = state;
    for round in &ROUNDS {
        for (step, &word) in round.words.iter().enumerate() {
            let sum =
                a.wrapping_add((round.mix)(b, c, d)).wrapping_add(input[word]).wrapping_add(round.constant);
            (a, b, c, d) = (d, sum.rotate_left(round.shifts[step % 4]), b, c);
        }
    }
    std::array::from_fn(|index| state[index].wrapping_add([a, b, c, d][index]))
}
