//! The part of `benches/scale.py` that goes through aenv's own libraries. Each command prints JSON.

mod fill;
mod images;
mod read;

use aenv_settings::SettingsArgs;
use clap::{Parser, Subcommand};

#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    settings: SettingsArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Write the images numbered FROM up to TO on the image `scale-base`
    Fill {
        from: u64,
        to: u64,
        /// Give each this many more chunks, all distinct
        #[arg(long, default_value_t = 0)]
        fragments: u64,
    },
    /// Time each of these images from its name to its first block, through blockd
    Lookup { numbers: Vec<u64> },
    /// Read COUNT of the first AMONG images whole, through blockd, and watch the cache's size
    Read { count: usize, among: usize },
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Cli { command, settings } = Cli::parse();
    let settings = settings.resolve()?;
    let figures = match command {
        Command::Fill { from, to, fragments } => fill::fill(&settings, from..to, fragments).await?,
        Command::Lookup { numbers } => read::lookup(&settings, &numbers).await?,
        Command::Read { count, among } => read::read(&settings, count, among).await?,
    };
    println!("{figures}");
    Ok(())
}
