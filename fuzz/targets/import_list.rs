//! A list of images to import, in any encoding.

#![no_main]

use aenv_importer::{list_words, parse_list};

const LIST: &str =
    "# a comment\r\nregistry.example/a:1 task-a # more\n\"oci:/my images:c\"\t'task-c'\rrootfs:a.tar\n";

fn seeds() -> [Vec<u8>; 4] {
    let utf16 =
        |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{LIST}").encode_utf16().flat_map(bytes).collect();
    [LIST.into(), format!("\u{feff}{LIST}").into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
}

libfuzzer_sys::fuzz_target!(init: aenv_fuzz::sow(seeds()), |list: &[u8]| {
    let (lines, words) = (parse_list(list, str::parse), list_words(list));
    assert!(lines.is_sorted_by(|a, b| a.number < b.number));
    assert!(lines.iter().all(|line| words[line.number - 1].as_ref().is_none_or(|words| !words.is_empty())));
});
