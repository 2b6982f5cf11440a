//! `aenv build`: reads a Dockerfile here, sends the files that it copies, and has the server build it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};

use aenv_recipe::context::{Archive, Context, Ignore};
use aenv_recipe::dockerfile::{self, Cause, Image, Item, Options, Surroundings, Variables};
use anyhow::{Context as _, Result, anyhow, ensure};
use clap::Args;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures::TryStreamExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use tokio_util::io::ReaderStream;

use crate::api::{self, Api};
use crate::pull;
use crate::template::{self, Finish, Order};

const USUAL_FILES: [&str; 3] = ["Dockerfile", "Containerfile", "e2b.Dockerfile"];

#[derive(Args)]
pub struct Arguments {
    /// The folder that COPY and ADD read; or a Dockerfile, in that folder
    #[arg(default_value = ".")]
    context: PathBuf,
    /// The template's name, with or without a tag [default: the folder's name]
    #[arg(short = 't', long, visible_alias = "tag")]
    name: Option<String>,
    /// The Dockerfile; - is standard input [default: CONTEXT/Dockerfile]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// A value for an ARG; with no value, the one in the environment
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// The stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// Import the base images again, from their registries
    #[arg(long)]
    pull: bool,
    /// Add neither the account `user` nor sudo, curl, git and CA certificates
    #[arg(long)]
    bare: bool,
    /// Print the steps as JSON, and build nothing. Base images are still imported
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    finish: Finish,
}

pub async fn run(api: &Api, arguments: Arguments, json: bool) -> Result<()> {
    let (root, file) = locate(&arguments)?;
    let mut text = Vec::new();
    if file == Path::new("-") {
        io::stdin().read_to_end(&mut text)?;
    } else {
        text = fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
    }
    let value = |text: &String| match text.split_once('=') {
        Some((name, value)) => Some((name.to_owned(), value.to_owned())),
        None => Some((text.clone(), std::env::var(text).ok()?)),
    };
    let options = Options {
        arguments: arguments.build_arg.iter().filter_map(value).collect(),
        target: arguments.target.clone(),
        provision: !arguments.bare,
    };
    let folder = root.canonicalize().with_context(|| format!("cannot read {}", root.display()))?;
    let name = arguments.name.clone().or_else(|| Some(folder.file_name()?.to_str()?.to_lowercase()));
    let name = name.context("give the template a name with --name")?;

    let context = Context::new(&root, ignored(&root, &file)?)?;
    let mut sender = Sender { api, arguments: &arguments, name: &name, context, pulled: HashSet::new() };
    let recipe = dockerfile::translate(&text, &options, &mut sender).await;
    let recipe = recipe.map_err(|error| anyhow!("{}, {error}", file.display()))?;
    if arguments.dry_run {
        return Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&recipe)?)?);
    }
    template::build(
        api,
        Order { name: &name, recipe, finish: &arguments.finish, force: arguments.no_cache },
        json,
    )
    .await
}

/// The context's folder, and the Dockerfile.
fn locate(Arguments { context, file, .. }: &Arguments) -> Result<(PathBuf, PathBuf)> {
    match file {
        Some(file) => Ok((context.clone(), file.clone())),
        None if context.is_file() => Ok((Path::new(".").join(context.with_file_name("")), context.clone())),
        None => {
            let found = USUAL_FILES.iter().map(|name| context.join(name)).find(|path| path.exists());
            let missing = || format!("{} has no Dockerfile; name one with --file", context.display());
            Ok((context.clone(), found.with_context(missing)?))
        }
    }
}

/// `FILE.dockerignore` beside the Dockerfile takes the place of the context's.
fn ignored(root: &Path, file: &Path) -> Result<Ignore> {
    let candidates = [file.with_added_extension("dockerignore"), root.join(".dockerignore")];
    let Some(path) = candidates.iter().find(|path| path.exists()) else { return Ok(Ignore::default()) };
    let read = || {
        let bytes = fs::read(path)?;
        // Or it would leave nothing out, and secrets would be copied.
        ensure!(!bytes.contains(&0), "it is not UTF-8 text; save it as that");
        Ok(Ignore::new(String::from_utf8_lossy(&bytes).split(['\n', '\r']))?)
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}

struct Sender<'a> {
    api: &'a Api,
    arguments: &'a Arguments,
    name: &'a str,
    context: Context,
    pulled: HashSet<String>,
}

impl Surroundings for Sender<'_> {
    async fn image(&mut self, reference: &str) -> Result<Image, Cause> {
        let stored = if self.arguments.pull && self.pulled.insert(reference.into()) {
            None
        } else {
            self.stored(reference).await?
        };
        if let Some(image) = stored {
            return Ok(image);
        }
        eprintln!("Importing {reference}");
        let name = pull::import(self.api, reference, None).await?.name;
        Ok(self.stored(&name).await?.context("it was deleted meanwhile")?)
    }

    async fn provide(&mut self, items: Vec<Item>) -> Result<String, Cause> {
        let (mut archive, mut downloads) = (Archive::default(), Vec::new());
        for item in items {
            match item {
                Item::Files(choice) => self.context.add(&mut archive, &choice).map_err(anyhow::Error::new)?,
                Item::Text { name, text, mode } => archive.add_text(&name, text, mode),
                Item::Download { url, checksum, unpack } => {
                    let fetched = download(&url, checksum.as_deref()).await;
                    let (name, file) = fetched.with_context(|| format!("cannot download {url}"))?;
                    archive.add_file(&name, file.path(), unpack)?;
                    downloads.push(file);
                }
            }
        }
        let hash = archive.write(io::sink()).map_err(anyhow::Error::new)?;
        if !self.arguments.dry_run {
            self.upload(&archive, &hash).await?;
        }
        Ok(hash)
    }
}

impl Sender<'_> {
    async fn stored(&self, reference: &str) -> Result<Option<Image>> {
        #[derive(Deserialize)]
        struct Configuration {
            #[serde(rename = "snapshotID")]
            id: String,
            env: Variables,
            workdir: Option<String>,
        }

        match self.api.send(template::about(self.api, Method::GET, reference, "/configuration")?).await {
            Err(error) if api::status_of(&error) == Some(StatusCode::NOT_FOUND) => Ok(None),
            answer => {
                let Configuration { id, env, workdir } = self.api.parse(answer?).await?;
                Ok(Some(Image { id, env, has_workdir: workdir.is_some_and(|it| !it.is_empty()) }))
            }
        }
    }

    async fn upload(&self, archive: &Archive, hash: &str) -> Result<()> {
        #[derive(Deserialize)]
        struct Link {
            present: bool,
            url: String,
        }

        let link = self
            .api
            .send(template::about(self.api, Method::GET, self.name, &format!("/files/{hash}"))?)
            .await?;
        let Link { present, url } = self.api.parse(link).await?;
        if present {
            return Ok(());
        }
        let mut packed = GzEncoder::new(BufWriter::new(tempfile::tempfile()?), Compression::fast());
        ensure!(archive.write(&mut packed)? == hash, "its files changed while they were read; build again");
        let mut file: File = packed.finish()?.into_inner()?;
        let size = file.stream_position()?;
        file.rewind()?;

        let style = ProgressStyle::with_template("Uploading {wide_bar} {bytes} of {total_bytes}")?;
        let bar = ProgressBar::new(size).with_style(style).with_finish(ProgressFinish::AndClear);
        let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), 256 << 10);
        let body = reqwest::Body::wrap_stream(chunks.inspect_ok(move |chunk| bar.inc(chunk.len() as u64)));
        // To the server as it is reached from here, which a proxy in between may hide from it.
        let url = Url::parse(&url)?;
        let request =
            self.api.request(Method::PUT, &format!("{}?{}", url.path(), url.query().unwrap_or_default()));
        self.api.send(request.header("Content-Length", size).body(body)).await.map(drop)
    }
}

/// Returns the file's name too. As with Docker, only its owner may read it.
async fn download(url: &str, checksum: Option<&str>) -> Result<(String, NamedTempFile)> {
    let url = Url::parse(url)?;
    let last = url.path_segments().and_then(|mut parts| parts.next_back()).filter(|name| !name.is_empty());
    let name = last.unwrap_or("download").to_owned();
    let mut response = reqwest::get(url).await?.error_for_status()?;
    let (mut file, mut hasher) = (NamedTempFile::new()?, Sha256::new());
    while let Some(chunk) = response.chunk().await? {
        hasher.update(&chunk);
        file.write_all(&chunk)?;
    }
    let found = format!("sha256:{}", hex::encode(hasher.finalize()));
    ensure!(checksum.is_none_or(|wanted| wanted.eq_ignore_ascii_case(&found)), "its checksum is {found}");
    Ok((name, file))
}
