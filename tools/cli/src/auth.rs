//! `aenv auth`.

use anyhow::{Context, Result};

use crate::api::Api;
use crate::credentials::{Credentials, DEFAULT_URL, NO_KEY, normalise_url};
use crate::terminal::{self, Echo};

pub async fn run(url: Option<String>, api_key: Option<String>) -> Result<()> {
    let url = match url {
        Some(url) => url,
        None => terminal::ask(&format!("Server URL [{DEFAULT_URL}]: "), Echo::On).await?,
    };
    let url = normalise_url(or_default(&url, DEFAULT_URL))?;
    let api_key = match api_key {
        Some(api_key) => api_key,
        None => terminal::ask("API key: ", Echo::Off).await?,
    };
    let credentials = Credentials { url, api_key: or_default(&api_key, NO_KEY).into() };
    Api::new(credentials.clone())?.check_key().await.context("nothing was saved")?;
    eprintln!("Saved the key for {} in {}", credentials.url, credentials.save()?.display());
    Ok(())
}

fn or_default<'a>(answer: &'a str, default: &'a str) -> &'a str {
    if answer.trim().is_empty() { default } else { answer.trim() }
}
