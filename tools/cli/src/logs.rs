//! `aenv logs`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use reqwest::StatusCode;

use crate::api::{Api, status_of};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(api: &Api, id: &str, follow: bool, json: bool) -> Result<()> {
    let mut start = None;
    loop {
        let entries = match api.log(id, start).await {
            Err(error) if start.is_some() && status_of(&error) == Some(StatusCode::NOT_FOUND) => {
                eprintln!("aenv: {error}");
                return Ok(());
            }
            entries => entries?,
        };
        for entry in entries {
            let text = |key: &str| entry[key].as_str().unwrap_or_default();
            start = Some(text("timestamp").parse::<Timestamp>()?.as_millisecond() + 1);
            let source = entry["fields"]["pid"].as_str().unwrap_or("sandbox");
            let line = if json {
                entry.to_string()
            } else {
                format!("{}\t{source}\t{}", text("timestamp"), text("message"))
            };
            writeln!(io::stdout(), "{line}")?;
        }
        if !follow {
            return Ok(());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
