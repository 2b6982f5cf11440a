//! `aenv pull`: has the server import an image, and shows how far it has got.

use std::io::{self, Write};

use aenv_recipe::{Base, Recipe, Stage};
use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;

use crate::api::Api;
use crate::template::{self, Finish, Order};

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
enum Event {
    Progress {
        done_bytes: u64,
        total_bytes: u64,
    },
    Done {
        name: String,
    },
    Error {
        message: String,
    },
    #[serde(other)]
    Unknown,
}

pub struct Imported {
    pub name: String,
    /// The server's last.
    line: Vec<u8>,
}

/// Prints the image's name, or with `json` the server's last line. With a `finish`, it builds on the image.
pub async fn run(api: &Api, reference: &str, name: Option<&str>, finish: &Finish, json: bool) -> Result<()> {
    if !finish.is_given() {
        let Imported { name, line } = import(api, reference, name).await?;
        return Ok(io::stdout().write_all(&if json { line } else { format!("{name}\n").into() })?);
    }
    ensure!(name.is_some() || !reference.contains('@'), "a digest names only the image; give a --name");
    let image = import(api, reference, None).await?.name;
    let stage = Stage { base: Base::Template(image.clone()), steps: Vec::new() };
    let recipe = Recipe { stages: vec![stage], start_command: None, ready_command: None };
    template::build(api, Order { name: name.unwrap_or(&image), recipe, finish, force: false }, json).await
}

pub async fn import(api: &Api, reference: &str, name: Option<&str>) -> Result<Imported> {
    let mut response = api.pull(reference, name).await?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(indicatif::ProgressFinish::AndClear);
    let mut pending = Vec::new();
    while let Some(chunk) = response.chunk().await.context("the server has gone; run this again")? {
        pending.extend_from_slice(&chunk);
        while let Some(end) = pending.iter().position(|&byte| byte == b'\n') {
            let line: Vec<u8> = pending.drain(..=end).collect();
            match serde_json::from_slice(&line).context("the server's answer is malformed")? {
                Event::Progress { done_bytes, total_bytes } => {
                    bar.set_length(total_bytes);
                    bar.set_position(done_bytes);
                }
                Event::Done { name } => return Ok(Imported { name, line }),
                Event::Error { message } => bail!(message),
                Event::Unknown => {}
            }
        }
    }
    bail!("the server stopped before the import ended; run this again")
}
