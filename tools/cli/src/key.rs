//! `aenv key`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use reqwest::Method;
use serde_json::{Value, json};

use crate::api::Api;
use crate::list;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a key, and print it. It cannot be shown again
    Add { name: String },
    /// List the keys that have been added
    #[command(visible_alias = "ls")]
    List,
    /// Refuse a key from now on
    Revoke { id: String },
}

pub async fn run(api: &Api, command: Command, json: bool) -> Result<()> {
    match command {
        Command::Add { name } => {
            let request = api.control(Method::POST, "/api-keys").json(&json!({ "name": name }));
            let added: Value = api.parse(api.send(request).await?).await?;
            let line =
                if json { added.to_string() } else { added["key"].as_str().unwrap_or_default().into() };
            Ok(writeln!(io::stdout(), "{line}")?)
        }
        Command::List => {
            list::print_table(&api.all_pages("/api-keys", &[]).await?, json, ["ID", "NAME", "AGE"], row)
        }
        Command::Revoke { id } => {
            let is_id = !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_hexdigit());
            ensure!(is_id, "that is not a key's ID; `aenv key list` shows them");
            api.send(api.control(Method::DELETE, &format!("/api-keys/{id}"))).await.map(drop)
        }
    }
}

fn row(key: &Value, now: Timestamp) -> [Option<String>; 3] {
    let text = |name: &str| key[name].as_str().map(String::from);
    let added = text("createdAt").and_then(|at| at.parse::<Timestamp>().ok());
    [text("id"), text("name"), added.map(|at| list::brief(now.duration_since(at)))]
}
