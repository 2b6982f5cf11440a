//! Names, references, sources, mirrors and network policies: all that is parsed from one line of text.

#![no_main]

use aenv_importer::Source;
use aenv_network::{Opening, Policy};
use aenv_oci::{Mirror, Reference};
use aenv_registry_cache::{BuildId, Name};

const SEEDS: [&str; 10] = [
    "docker.io/library/debian:12",
    "Registry.Example:5000/a_b/c-d:V1@sha256:0000000000000000000000000000000000000000000000000000000000000000",
    "localhost/library/a",
    "[::1]:5000/a",
    "oci:./layout:v2",
    "docker-archive:a.tar.gz:team/app:1",
    "overlaybd:a,b",
    "docker.io=https://mirror.example/path",
    "*.example.org,10.0.0.0/8:80",
    "00000000-0000-4000-8000-000000000000",
];

libfuzzer_sys::fuzz_target!(init: aenv_fuzz::sow(SEEDS), |input: &[u8]| {
    let text = &*String::from_utf8_lossy(input);
    if let Ok(name) = text.parse::<Name>() {
        // It is stored as it is printed, and is a path in the store.
        let printed = name.to_string();
        assert_eq!(printed.parse::<Name>().map(|again| again.to_string()), Ok(printed.clone()));
        assert!(printed.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@".contains(&byte)));
        assert!(name.repository().split('/').all(|part| !part.is_empty() && !part.starts_with('.')));
    }
    if let Ok(reference) = text.parse::<Reference>() {
        assert_eq!(reference.to_string().parse::<Reference>().unwrap(), reference);
    }
    if let Ok(source) = text.parse::<Source>() {
        let _ = source.default_name();
    }
    let _ = (text.parse::<Mirror>(), text.parse::<Opening>(), text.parse::<BuildId>());
    let entries: Vec<String> = text.split(',').map(Into::into).collect();
    let _ = Policy::new(Some(false), entries.clone(), Vec::new(), &[]);
    let _ = Policy::new(None, Vec::new(), entries.clone(), &entries);
});
