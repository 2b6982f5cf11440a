//! The guest's first process.

use std::process::ExitCode;

fn main() -> ExitCode {
    if std::process::id() != 1 {
        eprintln!("envd is the init of an aenv guest, and runs only as process 1. It takes no arguments.");
        let wants_help = std::env::args().any(|argument| argument == "--help");
        return if wants_help { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    // Returning panics the kernel, which ends the VM with this line at the end of its console log.
    let Err(error) = aenv_envd::run();
    eprintln!("envd: {error}");
    ExitCode::FAILURE
}
