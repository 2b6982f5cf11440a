//! A build's context: choosing files from it, past its `.dockerignore`, and packing them as items.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tar::{EntryType, Header};

use crate::pattern::{Pattern, PatternError, has_wildcard};

#[derive(Debug, thiserror::Error)]
pub enum ContextError {
    #[error("cannot read {path}")]
    Read { path: PathBuf, source: io::Error },
    #[error("{0} is not in the build's context")]
    Missing(String),
    #[error("{0} is left out by .dockerignore or --exclude")]
    Ignored(String),
    #[error("{0} is a link that leaves the build's context")]
    Outside(String),
    #[error(transparent)]
    Pattern(#[from] PatternError),
}

type Result<T> = std::result::Result<T, ContextError>;

fn reading(path: &Path) -> impl FnOnce(io::Error) -> ContextError {
    move |source| ContextError::Read { path: path.into(), source }
}

/// The lines of a `.dockerignore`. The last that matches a path, or a folder above it, decides.
#[derive(Default)]
pub struct Ignore(Vec<Rule>);

struct Rule {
    pattern: Pattern,
    /// Of an exception: what it has before any wildcard.
    exception: Option<String>,
}

impl Ignore {
    pub fn new<'a>(lines: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let lines = lines.into_iter().map(|line| line.trim_start_matches('\u{feff}'));
        let rule = |line: &str| {
            let text = clean(line.strip_prefix('!').unwrap_or(line).trim());
            let start = text.split(['*', '?', '[', '\\']).next().filter(|_| line.starts_with('!'));
            Ok(Rule { exception: start.map(Into::into), pattern: Pattern::path(&text)? })
        };
        let lines =
            lines.filter(|line| !line.starts_with('#')).map(str::trim).filter(|line| !line.is_empty());
        lines.map(rule).collect::<Result<_>>().map(Self)
    }

    fn covers(&self, path: &str) -> bool {
        let with_folders = || path.match_indices('/').map(|(at, _)| &path[..at]).chain([path]);
        let last = self.0.iter().rfind(|rule| with_folders().any(|it| rule.pattern.matches(it)));
        !path.is_empty() && last.is_some_and(|rule| rule.exception.is_none())
    }

    fn may_spare_under(&self, folder: &str) -> bool {
        let mut starts = self.0.iter().filter_map(|rule| rule.exception.as_deref());
        starts.any(|start| start.starts_with(folder) || folder.starts_with(start))
    }
}

pub struct Context {
    root: PathBuf,
    ignore: Ignore,
}

/// How the sources of one instruction are taken.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    pub pattern: String,
    pub excludes: Vec<String>,
    /// Each keeps the folders above it, from the pattern's `/./` if it has one.
    pub parents: bool,
    pub unpack: bool,
}

impl Context {
    pub fn new(root: &Path, ignore: Ignore) -> Result<Self> {
        Ok(Self { root: root.canonicalize().map_err(reading(root))?, ignore })
    }

    /// A wildcard may match nothing, as in Docker.
    pub fn add(&self, archive: &mut Archive, choice: &Choice) -> Result<()> {
        let (pattern, excludes) =
            (clean(&choice.pattern), Ignore::new(choice.excludes.iter().map(|it| &**it))?);
        let is_literal = !has_wildcard(&pattern) || self.root.join(&pattern).exists();
        let mut matches = Vec::new();
        if is_literal {
            matches.push(pattern.clone());
        } else {
            let start: Vec<_> = pattern.split('/').take_while(|part| !has_wildcard(part)).collect();
            let depth =
                if pattern.contains("**") { usize::MAX } else { pattern.split('/').count() - start.len() };
            self.find(&start.join("/"), &Pattern::path(&pattern)?, depth, &mut matches)?;
        }
        let pivot = choice.pattern.split_once("/./").map(|(before, _)| clean(before)).unwrap_or_default();
        for found in matches {
            let real = match self.root.join(&found).canonicalize() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    return Err(ContextError::Missing(found));
                }
                real => real.map_err(reading(&self.root.join(&found)))?,
            };
            let inside = real.strip_prefix(&self.root).map_err(|_| ContextError::Outside(found.clone()))?;
            let own_name = found.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("context");
            let name = match choice.parents {
                true => {
                    Path::new("parents").join(found.strip_prefix(&pivot).unwrap_or(&found).trim_matches('/'))
                }
                false => own_name.into(),
            };
            let walk = Walk { context: self, excludes: &excludes };
            let name = archive.next_item(choice.unpack).join(name);
            let is_excluded = !real.is_dir() && excludes.covers(own_name);
            let is_kept = !is_excluded && walk.add(archive, inside, Path::new(""), &name)?;
            if is_literal && !is_kept {
                return Err(ContextError::Ignored(found));
            }
        }
        Ok(())
    }

    fn find(&self, folder: &str, pattern: &Pattern, depth: usize, matches: &mut Vec<String>) -> Result<()> {
        let place = self.root.join(folder);
        if depth == 0 || !place.is_dir() || self.ignore.covers(folder) && !self.ignore.may_spare_under(folder)
        {
            return Ok(());
        }
        for name in children(&place)? {
            let path = Path::new(folder).join(&name).to_string_lossy().into_owned();
            let is_hidden = self.ignore.covers(&path) && !self.ignore.may_spare_under(&path);
            match pattern.matches(&path) {
                _ if is_hidden => {}
                true => matches.push(path),
                false if place.join(name).is_symlink() => {}
                false => self.find(&path, pattern, depth - 1, matches)?,
            }
        }
        Ok(())
    }
}

struct Walk<'a> {
    context: &'a Context,
    excludes: &'a Ignore,
}

impl Walk<'_> {
    /// `path` is from the context's root, and `below` from the source's. Returns whether it added anything.
    fn add(&self, archive: &mut Archive, path: &Path, below: &Path, name: &Path) -> Result<bool> {
        let place = self.context.root.join(path);
        let metadata = place.symlink_metadata().map_err(reading(&place))?;
        let rules =
            [(&self.context.ignore, path.to_string_lossy()), (self.excludes, below.to_string_lossy())];
        let mut is_kept = !rules.iter().any(|(rules, path)| rules.covers(path));
        let is_open = rules.iter().all(|(rules, path)| !rules.covers(path) || rules.may_spare_under(path));
        let content = match metadata.file_type() {
            kind if kind.is_dir() && is_open => Content::Folder,
            kind if kind.is_file() && is_kept => Content::File(place.clone()),
            kind if kind.is_symlink() && is_kept => {
                Content::Link(place.read_link().map_err(reading(&place))?)
            }
            _ => return Ok(false),
        };
        archive.entries.push(Entry::new(name.components().collect(), content, &metadata));
        if metadata.is_dir() {
            for child in children(&place)? {
                is_kept |= self.add(archive, &path.join(&child), &below.join(&child), &name.join(&child))?;
            }
            if !is_kept {
                archive.entries.pop();
            }
        }
        Ok(is_kept)
    }
}

fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let names = fs::read_dir(folder).and_then(|all| all.map(|it| Ok(it?.file_name().into())).collect());
    let mut names: Vec<_> = names.map_err(reading(folder))?;
    names.sort();
    Ok(names)
}

/// Without `.`, `..` or outer slashes. As in Docker, `..` stops at the context's root.
fn clean(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// The list of what an archive will hold. Files are read only when it is written.
#[derive(Default)]
pub struct Archive {
    entries: Vec<Entry>,
    items: usize,
}

struct Entry {
    name: PathBuf,
    content: Content,
    mode: u32,
    modified: u64,
}

enum Content {
    Folder,
    File(PathBuf),
    Link(PathBuf),
    Text(String),
}

impl Entry {
    fn new(name: PathBuf, content: Content, metadata: &Metadata) -> Self {
        Self { name, content, mode: metadata.mode() & 0o7777, modified: metadata.mtime().max(0) as u64 }
    }
}

impl Archive {
    pub fn add_text(&mut self, name: &str, text: String, mode: u32) {
        let name = self.next_item(false).join(name);
        let modified = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.entries.push(Entry { name, content: Content::Text(text), mode, modified });
    }

    /// A file from outside the context.
    pub fn add_file(&mut self, name: &str, path: &Path, unpack: bool) -> Result<()> {
        let (name, metadata) = (self.next_item(unpack).join(name), path.metadata().map_err(reading(path))?);
        self.entries.push(Entry::new(name, Content::File(path.into()), &metadata));
        Ok(())
    }

    /// Writes the tar, in which root owns all. Returns a hash of everything in it but the times.
    pub fn write(&self, output: impl Write) -> Result<String> {
        let (mut tar, mut hasher) =
            (tar::Builder::new(output), blake3::Hasher::new_derive_key("aenv items 1"));
        for entry in &self.entries {
            let path = if let Content::File(path) = &entry.content { path } else { &entry.name };
            append(&mut tar, &mut hasher, entry).map_err(reading(path))?;
        }
        tar.finish().map_err(reading(Path::new("the context")))?;
        Ok(hasher.finalize().to_string())
    }

    fn next_item(&mut self, unpack: bool) -> PathBuf {
        self.items += 1;
        format!("{:06}{}", self.items, if unpack { ".unpack" } else { "" }).into()
    }
}

fn append(tar: &mut tar::Builder<impl Write>, hasher: &mut blake3::Hasher, entry: &Entry) -> io::Result<()> {
    let (kind, size, data): (_, _, Box<dyn Read>) = match &entry.content {
        Content::Folder => (EntryType::Directory, 0, Box::new(io::empty())),
        Content::Link(_) => (EntryType::Symlink, 0, Box::new(io::empty())),
        Content::Text(text) => (EntryType::Regular, text.len() as u64, Box::new(text.as_bytes())),
        Content::File(path) => {
            let file = File::open(path)?;
            (EntryType::Regular, file.metadata()?.len(), Box::new(file))
        }
    };
    let target = if let Content::Link(target) = &entry.content { target } else { Path::new("") };
    for path in [&entry.name, target] {
        hasher.update(path.as_os_str().as_encoded_bytes()).update(b"\0");
    }
    hasher.update(&[kind.as_byte()]).update(&entry.mode.to_le_bytes()).update(&size.to_le_bytes());

    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(entry.mode);
    header.set_mtime(entry.modified);
    header.set_uid(0);
    header.set_gid(0);
    if kind == EntryType::Symlink {
        return tar.append_link(&mut header, &entry.name, target);
    }
    let mut data = Hashed { source: data.take(size), hasher };
    tar.append_data(&mut header, &entry.name, &mut data)?;
    if data.source.limit() == 0 { Ok(()) } else { Err(io::Error::other("it shrank while it was read")) }
}

struct Hashed<'a, R> {
    source: R,
    hasher: &'a mut blake3::Hasher,
}

impl<R: Read> Read for Hashed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.read(buffer).inspect(|&length| _ = self.hasher.update(&buffer[..length]))
    }
}
