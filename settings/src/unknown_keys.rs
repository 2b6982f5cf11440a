//! Refusing a key that no program knows, with the one that was probably meant.

use toml::de::DeTable;

/// Says what is wrong with each unknown key, in the order of their lines. Text that is not TOML has none.
pub fn complaints(text: &str) -> Vec<String> {
    let (Ok(table), known) = (DeTable::parse(text), crate::reference::keys()) else { return Vec::new() };
    let mut unknown: Vec<_> =
        table.get_ref().iter().filter(|(key, _)| !known.iter().any(|it| it == key.get_ref())).collect();
    unknown.sort_by_key(|(key, _)| key.span().start);
    let complaints = unknown.into_iter().map(|(key, value)| {
        let (line, key) = (text[..key.span().start].matches('\n').count() + 1, key.get_ref());
        let shown = key.escape_debug();
        match value.get_ref().is_table() {
            true => format!("line {line} has the section `{shown}`, but all keys belong at the top level"),
            false => format!(
                "line {line} has the unknown key `{shown}`; the nearest is `{}`",
                nearest(key, &known)
            ),
        }
    });
    complaints.collect()
}

fn nearest<'a>(key: &str, known: &'a [String]) -> &'a str {
    // People write flags and variables for keys, and get the words in the wrong order.
    let key = key.to_lowercase().replace('-', "_");
    let key = key.trim_start_matches('_').trim_start_matches("aenv_");
    let likeness =
        |it: &str| strsim::normalized_damerau_levenshtein(key, it) + strsim::sorensen_dice(key, it);
    known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).expect("there are settings")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_key_is_the_one_that_was_meant() {
        for (written, meant) in [
            ("cash_size", "cache_size"),
            ("cache-size", "cache_size"),
            ("cacheSize", "cache_size"),
            ("AENV_HOME", "home"),
            ("--api-key", "api_key"),
            ("api_address", "api_addr"),
            ("limit_memory", "memory_limit"),
            ("stroe", "store"),
            ("scheduler", "schedulers"),
        ] {
            let expected = format!("line 2 has the unknown key `{written}`; the nearest is `{meant}`");
            assert_eq!(complaints(&format!("vmm = 'qemu'\n{written} = 1")), [expected]);
        }
    }

    #[test]
    fn every_mistake_is_named_at_once() {
        let found = complaints("vm = 1\r\n\r\ndomian = 1\r\n[server]\r\nhome = '/a'");
        assert_eq!(found.len(), 3);
        assert!(found[1].starts_with("line 3") && found[2].contains("section `server`"), "{found:?}");
    }
}
