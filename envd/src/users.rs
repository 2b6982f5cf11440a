//! The image's users and groups.
//!
//! envd is static and so has no NSS. The files are read for each request, since any command may add a user.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Code, Error, Result};

/// Room for tens of thousands of accounts. The guest may have put anything in a file's place.
const MAX_FILE_BYTES: u64 = 4 << 20;

static PASSWD: AccountFile = AccountFile::new("/etc/passwd");
static GROUP: AccountFile = AccountFile::new("/etc/group");

struct AccountFile {
    path: &'static str,
    last_seen: Mutex<Option<Arc<str>>>,
}

impl AccountFile {
    const fn new(path: &'static str) -> Self {
        Self { path, last_seen: Mutex::new(None) }
    }

    fn text(&self) -> Arc<str> {
        match self.read() {
            Ok(text) => self.last_seen.lock().insert(text).clone(),
            Err(_) => self.last_seen.lock().clone().unwrap_or_default(),
        }
    }

    fn read(&self) -> io::Result<Arc<str>> {
        // Opening a named pipe would otherwise wait for a writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(self.path)?;
        let mut bytes = Vec::with_capacity(4096);
        file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// All groups, the primary one first.
    pub groups: Vec<u32>,
    pub home: PathBuf,
}

/// The text of `/etc/passwd` and `/etc/group` at one moment.
pub struct Accounts {
    passwd: Arc<str>,
    group: Arc<str>,
}

/// A line of either file. Both start with a name, a password and a number.
struct Line<'a> {
    name: &'a str,
    id: u32,
    rest: Vec<&'a str>,
}

fn lines(text: &str) -> impl Iterator<Item = Line<'_>> {
    text.lines().filter_map(|line| {
        let mut fields = line.split(':');
        Some(Line { name: fields.next()?, id: fields.nth(1)?.parse().ok()?, rest: fields.collect() })
    })
}

impl Accounts {
    /// A file that is gone is taken as it was last seen, so that the default user outlives `rm -rf /`.
    pub fn load() -> Self {
        Self { passwd: PASSWD.text(), group: GROUP.text() }
    }

    /// Looks up `user` or `user:group`, as a Dockerfile's `USER` has them. Numbers and `root` need no entry.
    pub fn user(&self, spec: &str) -> Result<User> {
        let (name, group) = spec.split_once(':').unwrap_or((spec, ""));
        let number = number_of(name);
        let entry = lines(&self.passwd)
            .find(|line| line.name == name)
            .or_else(|| lines(&self.passwd).find(|line| Some(line.id) == number));
        let uid = entry.as_ref().map(|line| line.id).or(number).ok_or_else(|| unknown("user", name))?;
        let field = |index: usize| entry.as_ref()?.rest.get(index).copied().filter(|text| !text.is_empty());
        let name = entry.as_ref().map_or(if uid == 0 { "root" } else { name }, |line| line.name);

        let groups: Vec<u32> = if group.is_empty() {
            let is_member =
                |line: &Line| line.rest.first().is_some_and(|all| all.split(',').any(|n| n == name));
            let primary = field(0).and_then(|gid| gid.parse().ok()).unwrap_or(0);
            let others =
                lines(&self.group).filter(is_member).map(|line| line.id).filter(|&gid| gid != primary);
            std::iter::once(primary).chain(others).collect()
        } else {
            let named = lines(&self.group).find(|line| line.name == group).map(|line| line.id);
            vec![named.or(number_of(group)).ok_or_else(|| unknown("group", group))?]
        };
        let home = field(2).unwrap_or(if uid == 0 { "/root" } else { "/" });
        Ok(User { name: name.into(), uid, gid: groups[0], groups, home: home.into() })
    }

    pub fn user_name(&self, uid: u32) -> String {
        name_of(&self.passwd, uid)
    }

    pub fn group_name(&self, gid: u32) -> String {
        name_of(&self.group, gid)
    }
}

fn number_of(name: &str) -> Option<u32> {
    // To the kernel the highest number means "leave it as it is", which here is root.
    if name == "root" { Some(0) } else { name.parse().ok().filter(|&id| id != u32::MAX) }
}

fn name_of(text: &str, id: u32) -> String {
    lines(text).find(|line| line.id == id).map_or_else(|| id.to_string(), |line| line.name.into())
}

fn unknown(kind: &str, name: &str) -> Error {
    Error::new(Code::Unauthenticated, format!("the sandbox has no {kind} '{name}'"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_are_found_by_name_or_number() {
        let accounts = Accounts {
            passwd: "junk\nuser:x:1000:1001::/home/user:/bin/bash\n".into(),
            group: "sudo:x:27:other,user\nstaff:x:50:username\n".into(),
        };
        for (spec, name, uid, groups, home) in [
            ("user", "user", 1000, vec![1001, 27], "/home/user"),
            ("1000", "user", 1000, vec![1001, 27], "/home/user"),
            ("user:staff", "user", 1000, vec![50], "/home/user"),
            ("7:8", "7", 7, vec![8], "/"),
            ("7", "7", 7, vec![0], "/"),
            ("root", "root", 0, vec![0], "/root"),
        ] {
            let expected = User { name: name.into(), uid, gid: groups[0], groups, home: home.into() };
            assert_eq!(accounts.user(spec).unwrap(), expected, "{spec}");
        }
        for spec in ["nobody", "user:nogroup", "4294967295"] {
            assert_eq!(accounts.user(spec).unwrap_err().code, Code::Unauthenticated, "{spec}");
        }
    }
}
