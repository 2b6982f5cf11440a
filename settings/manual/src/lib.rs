//! Each program writes its own manual from its `clap` definition, so the two cannot drift apart.
//!
//! A program calls [`parse`] in place of `Parser::parse`. `PROGRAM --write-manual DIR` then writes these, and exits:
//!
//! ```text
//! DIR/man1/PROGRAM.1, PROGRAM-COMMAND.1, …
//! DIR/bash/PROGRAM   DIR/zsh/_PROGRAM   DIR/fish/PROGRAM.fish
//! DIR/markdown/PROGRAM.md
//! ```
//!
//! They name variables but never their values, so they are the same wherever they are written.

pub mod markdown;

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::{Arg, Command, Parser, value_parser};
use clap_complete::Shell;

const FLAG: &str = "write-manual";

pub fn parse<Cli: Parser>() -> Cli {
    let first = std::env::args_os().nth(1).unwrap_or_default();
    if first.to_string_lossy().split('=').next() != Some(&format!("--{FLAG}")) {
        return Cli::parse();
    }
    // Apart from the program's own flags, which may require a command or trip over the environment.
    let flag =
        Arg::new(FLAG).long(FLAG).value_name("DIR").required(true).value_parser(value_parser!(PathBuf));
    let matches = Command::new("manual").arg(flag).get_matches();
    let (folder, command) = (matches.get_one::<PathBuf>(FLAG).expect("it is required"), Cli::command());
    if let Err(error) = write(&command, folder) {
        eprintln!("{}: cannot write the manual to {}: {error}", command.get_name(), folder.display());
        std::process::exit(1)
    }
    std::process::exit(0)
}

fn write(command: &Command, folder: &Path) -> io::Result<()> {
    let name = command.get_name();
    let part = |part: &str| fs::create_dir_all(folder.join(part)).map(|()| folder.join(part));
    clap_mangen::generate_to(command.clone(), part("man1")?)?;
    let scripts = [
        (Shell::Bash, name.to_owned()),
        (Shell::Zsh, format!("_{name}")),
        (Shell::Fish, format!("{name}.fish")),
    ];
    for (shell, file) in scripts {
        fs::write(part(&shell.to_string())?.join(file), completions(command.clone(), shell))?;
    }
    fs::write(part("markdown")?.join(format!("{name}.md")), markdown::page(command.clone()))
}

/// The script with which a shell completes this command.
pub fn completions(mut command: Command, shell: Shell) -> Vec<u8> {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, name, &mut script);
    script
}
