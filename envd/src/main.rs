//! The guest's first process, and under the name `modprobe`, the kernel's helper for loading modules.

use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().collect();
    if let [program, .., module] = &arguments[..]
        && program.ends_with("/modprobe")
    {
        let loaded = aenv_envd::modules::load(module).inspect_err(|error| eprintln!("modprobe: {error}"));
        return if loaded.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    if std::process::id() != 1 {
        eprintln!("envd is the init of an aenv guest, and runs only as process 1. It takes no arguments.");
        let wants_help = arguments.iter().any(|argument| argument == "--help");
        return if wants_help { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    // Returning panics the kernel, which ends the VM with this line at the end of its console log.
    let Err(error) = aenv_envd::run();
    eprintln!("envd: {error}");
    ExitCode::FAILURE
}
