//! The scheduler at the scale of a thousand nodes, which are simulated. `benches/cluster.py` runs it.

mod load;
mod locality;
mod workload;

use clap::{Parser, Subcommand};

#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Placements a second, by real schedulers with a real etcd
    Load(Box<load::Options>),
    /// Bytes fetched on a skewed workload, beside random placement
    Locality(locality::Options),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let figures = match Cli::parse().command {
        Command::Load(options) => load::run(*options).await?,
        Command::Locality(options) => locality::run(&options),
    };
    println!("{figures}");
    // Without waiting for a thousand nodes to stop.
    std::process::exit(0)
}
