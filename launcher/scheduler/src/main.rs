//! `aenv-scheduler`.

use std::process::ExitCode;

use aenv_settings::SchedulerArgs;
use clap::Parser;

/// Places a cluster's sandboxes on its nodes, and gives up nodes that have died. Run two or three.
#[derive(Parser)]
#[command(name = "aenv-scheduler", version)]
struct Cli {
    #[command(flatten)]
    settings: SchedulerArgs,
}

#[tokio::main]
async fn main() -> ExitCode {
    let cli: Cli = aenv_manual::parse();
    aenv_settings::share_files_with_group();
    let run = async {
        let settings = cli.settings.resolve()?;
        aenv_telemetry::init_logging("info,object_store=warn,aws_config=error", settings.log_format);
        aenv_transport::allow_most_files()?;
        tokio::select! {
            served = aenv_scheduler::run(settings) => anyhow::Ok(served?),
            told = aenv_transport::told_to_end() => Ok(told?),
        }
    };
    match run.await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("aenv-scheduler: {}", aenv_registry_cache::describe(&*error));
            ExitCode::FAILURE
        }
    }
}
