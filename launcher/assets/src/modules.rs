//! Picks kernel modules out of a modules tree, in an order in which they can be loaded.
//!
//! The tree comes straight from the package, without depmod's indexes, so dependencies are read from each
//! module's own `.modinfo` section.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::During;
use crate::shelf::read;
use crate::{Error, Result};

pub(crate) struct Module {
    pub name: String,
    /// The uncompressed `.ko` file.
    pub image: Vec<u8>,
}

/// The `wanted` modules, each after all that it depends on. Those built into the kernel are left out.
pub(crate) fn in_load_order(tree: &Path, wanted: &[&str]) -> Result<Vec<Module>> {
    let mut pending = index(tree, "modules.order")?;
    let built_in = index(tree, "modules.builtin")?;
    let mut ordered = Vec::new();
    for name in wanted.iter().filter(|name| !built_in.contains_key(**name)) {
        visit(name, &mut pending, &mut ordered)?;
    }
    Ok(ordered)
}

/// The modules whose paths contain one of `parts` and all that they need, as they are packaged, by file name.
/// The file `index` has a line for each name and alias, with the files to load for it, in order.
pub(crate) fn spare(tree: &Path, parts: &[&str]) -> Result<BTreeMap<String, Vec<u8>>> {
    let paths: BTreeMap<_, _> = index(tree, "modules.order")?.into_iter().collect();
    let is_wanted = |stem: &Path| parts.iter().any(|part| stem.to_string_lossy().contains(part));
    let mut pending = paths.clone().into_iter().collect();
    let mut modules = Vec::new();
    for (name, _) in paths.iter().filter(|(_, stem)| is_wanted(stem)) {
        visit(name, &mut pending, &mut modules)?;
    }
    let (mut files, mut lines, mut needs) = (BTreeMap::new(), String::new(), HashMap::<_, Vec<_>>::new());
    for Module { name, image } in &modules {
        let path = packaged(&paths[name]);
        let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let mut order: Vec<String> = Vec::new();
        for needed in dependencies(image).iter().flat_map(|name| &needs[name]).chain([&file]) {
            if !order.contains(needed) {
                order.push(needed.clone());
            }
        }
        for alias in std::iter::once(name.clone()).chain(fields(image, "alias=").map(|it| canonical(&it))) {
            lines += &format!("{alias} {}\n", order.join(" "));
        }
        files.insert(file, read(&path)?);
        needs.insert(name.clone(), order);
    }
    files.insert("index".into(), lines.into_bytes());
    Ok(files)
}

fn visit(name: &str, pending: &mut HashMap<String, PathBuf>, ordered: &mut Vec<Module>) -> Result<()> {
    if ordered.iter().any(|module| module.name == name) {
        return Ok(());
    }
    let path = pending.remove(name).ok_or_else(|| Error::Package(format!("there is no module {name}")))?;
    let image = load(&path)?;
    for dependency in dependencies(&image) {
        visit(&dependency, pending, ordered)?;
    }
    ordered.push(Module { name: name.to_owned(), image });
    Ok(())
}

/// Reads a list of module paths into a map from each module's name to its path without a suffix.
fn index(tree: &Path, list: &str) -> Result<HashMap<String, PathBuf>> {
    let path = tree.join(list);
    let text = fs::read_to_string(&path).during("read", &path)?;
    let entry = |line: &str| {
        let stem = line.split_once(".ko")?.0;
        Some((canonical(stem.rsplit('/').next()?), tree.join(stem)))
    };
    Ok(text.lines().filter_map(entry).collect())
}

fn packaged(stem: &Path) -> PathBuf {
    Some(stem.with_extension("ko"))
        .filter(|plain| plain.exists())
        .unwrap_or_else(|| stem.with_extension("ko.xz"))
}

fn load(stem: &Path) -> Result<Vec<u8>> {
    let path = packaged(stem);
    if path.extension().is_some_and(|extension| extension == "ko") {
        return read(&path);
    }
    liblzma::decode_all(read(&path)?.as_slice())
        .map_err(|error| Error::Package(format!("{}: {error}", path.display())))
}

fn dependencies(image: &[u8]) -> Vec<String> {
    let list = fields(image, "depends=").next().unwrap_or_default();
    list.split(',').filter(|name| !name.is_empty()).map(canonical).collect()
}

fn fields<'a>(image: &'a [u8], key: &'a str) -> impl Iterator<Item = String> + 'a {
    let values = image.split(|&byte| byte == 0).filter_map(move |string| string.strip_prefix(key.as_bytes()));
    values.map(|value| String::from_utf8_lossy(value).into_owned())
}

/// The kernel treats `-` and `_` in module names alike.
fn canonical(name: &str) -> String {
    name.replace('-', "_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dependencies_come_first_and_once() {
        let tree = tempfile::tempdir().unwrap();
        let put = |name: &str, text: &str| fs::write(tree.path().join(name), text).unwrap();
        put("modules.order", "net.ko\nfail-over.ko\nring.ko\n");
        put("modules.builtin", "kernel/blk.ko\n");
        put("net.ko", "\0depends=fail-over,ring\0");
        put("fail-over.ko", "\0depends=ring\0");
        put("ring.ko", "\0depends=\0");

        let modules = in_load_order(tree.path(), &["blk", "net", "ring"]).unwrap();
        let names: Vec<_> = modules.iter().map(|module| module.name.as_str()).collect();
        assert_eq!(names, ["ring", "fail_over", "net"]);
        assert!(matches!(in_load_order(tree.path(), &["absent"]), Err(Error::Package(_))));
    }
}
