//! Which server to talk to, and with what key.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use reqwest::Url;
use serde::{Deserialize, Serialize};

pub const URL_VARIABLE: &str = "AENV_URL";
pub const KEY_VARIABLE: &str = "AENV_API_KEY";
pub const DEFAULT_URL: &str = "http://127.0.0.1:8000";

/// Sent when no key is known. A server in development mode takes it, and any other explains itself.
pub const NO_KEY: &str = "none";

#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    pub url: String,
    pub api_key: String,
}

impl Credentials {
    /// From the environment, else from the saved file, else the defaults.
    pub fn load() -> Result<Self> {
        let (url, api_key) = (variable(URL_VARIABLE), variable(KEY_VARIABLE));
        let saved = if url.is_some() && api_key.is_some() { None } else { Self::saved()? };
        let url = url.or(saved.as_ref().map(|saved| saved.url.clone()));
        let url = normalise_url(url.as_deref().unwrap_or(DEFAULT_URL))?;
        // A saved key goes only to the server that it was saved for.
        let saved_key = saved.filter(|saved| normalise_url(&saved.url).is_ok_and(|saved| saved == url));
        Ok(Self { url, api_key: api_key.or(saved_key.map(|saved| saved.api_key)).unwrap_or(NO_KEY.into()) })
    }

    fn saved() -> Result<Option<Self>> {
        let Some(path) = path() else { return Ok(None) };
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            result => result.with_context(|| format!("cannot read {}", path.display()))?,
        };
        // The parser's message would quote the line, key and all.
        let saved = toml::from_str(&text).ok();
        saved.with_context(|| format!("{} is damaged; run `aenv auth` again", path.display())).map(Some)
    }

    /// Replaces the saved file with one that only its owner can read, and returns its path.
    pub fn save(&self) -> Result<PathBuf> {
        let path = path().context("neither XDG_CONFIG_HOME nor HOME is set")?;
        let write = || -> Result<()> {
            let dir = path.parent().context("it has no folder")?;
            fs::create_dir_all(dir)?;
            // Created with mode 0600.
            let mut file = tempfile::NamedTempFile::new_in(dir)?;
            file.write_all(toml::to_string(self)?.as_bytes())?;
            file.persist(&path)?;
            Ok(())
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}

/// Takes `host:port` for `http://host:port`, and drops a trailing slash.
pub fn normalise_url(text: &str) -> Result<String> {
    let text = text.trim();
    let full = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    let url = Url::parse(&full).with_context(|| format!("{text:?} is not a URL such as {DEFAULT_URL}"))?;
    ensure!(matches!(url.scheme(), "http" | "https"), "{text:?} is not an http or https URL");
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

fn path() -> Option<PathBuf> {
    let base = variable("XDG_CONFIG_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".config")));
    Some(base?.join("aenv/credentials.toml"))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
