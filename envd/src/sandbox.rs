//! Who the guest currently is, and the defaults that follow from that.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use aenv_envd_control::Init;

use crate::error::Result;
use crate::users::{Accounts, User};

/// The host's last word on this sandbox.
#[derive(Default)]
pub struct Sandbox(pub Init);

impl Sandbox {
    pub fn token(&self) -> &str {
        &self.0.access_token
    }

    /// The user that a request names, or else the default one. Reads the disk.
    pub fn user(&self, accounts: &Accounts, named: Option<&str>) -> Result<User> {
        let mut choices = [named, self.0.default_user.as_deref()].into_iter().flatten();
        accounts.user(choices.find(|name| !name.is_empty()).unwrap_or("0"))
    }

    pub fn workdir(&self) -> Option<&str> {
        self.0.default_workdir.as_deref().filter(|workdir| !workdir.is_empty())
    }

    /// Makes a client's path absolute: an empty one is the working directory, and a relative one starts at
    /// the user's home. `..` is resolved by name, as E2B does.
    pub fn resolve(&self, user: &User, path: &str) -> PathBuf {
        let path = if path.is_empty() { self.workdir().unwrap_or("") } else { path };
        let path = Path::new(path);
        let mut resolved = PathBuf::from("/");
        for component in user.home.join(path.strip_prefix("~").unwrap_or(path)).components() {
            match component {
                Component::Normal(name) => resolved.push(name),
                Component::ParentDir => _ = resolved.pop(),
                _ => {}
            }
        }
        resolved
    }

    /// The variables that every command gets.
    pub fn environment(&self, user: &User) -> BTreeMap<String, String> {
        let own = |(name, value): (&str, &str)| (name.to_owned(), value.to_owned());
        let home = user.home.to_string_lossy();
        let mut all =
            BTreeMap::from([("HOME", &*home), ("USER", &user.name), ("LOGNAME", &user.name)].map(own));
        all.extend(self.0.image_env.clone());
        all.extend(self.0.env.clone());
        all.extend(
            [
                ("E2B_SANDBOX", "true"),
                ("E2B_SANDBOX_ID", &self.0.sandbox_id),
                ("E2B_TEMPLATE_ID", &self.0.template_id),
            ]
            .map(own),
        );
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_start_at_home_or_the_workdir() {
        let user = User { name: "u".into(), uid: 1, gid: 1, groups: vec![], home: "/home/u".into() };
        let sandbox = Sandbox(Init { default_workdir: Some("/testbed".into()), ..Init::default() });
        for (given, expected) in [
            ("", "/testbed"),
            ("~", "/home/u"),
            ("~/a", "/home/u/a"),
            ("~a", "/home/u/~a"),
            ("./a/../b/", "/home/u/b"),
            ("/../etc", "/etc"),
        ] {
            assert_eq!(sandbox.resolve(&user, given).to_str(), Some(expected), "{given:?}");
        }
        assert_eq!(Sandbox::default().resolve(&user, ""), Path::new("/home/u"));
    }
}
