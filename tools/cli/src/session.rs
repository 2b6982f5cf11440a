//! Joins this process's input, outputs and signals to a process in a sandbox, until one of the two ends.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};

use crate::api::{Api, Sandbox, status_of};
use crate::envd::{End, Event, Events, Process};
use crate::terminal::{self, Mode, Size};
use crate::text::printable;

/// How long to try to end the remote process when we are told to stop.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(3);

/// How a session ended.
enum Outcome {
    Ended(End),
    /// This process was told to stop, or its output was closed.
    Stopped(SignalKind),
}

pub async fn exec(api: &Api, sandbox: &Sandbox, command: &[String]) -> Result<ExitCode> {
    // bash searches PATH and gives the usual 126 and 127. It gets the words as arguments, never as code.
    let mut arguments = vec!["-c", r#"exec -- "$@""#, "aenv"];
    arguments.extend(command.iter().map(String::as_str));
    let (process, events) = Process::start_bash(api, sandbox, &arguments, json!({}), None).await?;
    Ok(exit_code(attend(&process, events).await?))
}

pub async fn shell(api: &Api, sandbox: &Sandbox, timeout_seconds: u32) -> Result<ExitCode> {
    let id = &sandbox.id;
    let term = std::env::var("TERM").unwrap_or_else(|_| "xterm".into());
    let environment = json!({ "TERM": term, "LANG": "C.UTF-8" });
    let (process, events) =
        Process::start_bash(api, sandbox, &["-i", "-l"], environment, Some(Size::current())).await?;

    let raw = Mode::raw()?;
    let outcome = tokio::select! {
        outcome = attend(&process, events) => outcome,
        Err(error) = follow_size(&process) => Err(error),
        never = keep_alive(api, id, timeout_seconds) => match never {},
    };
    drop(raw);

    if let Ok(Outcome::Ended(_)) = outcome
        && api.extend(id, timeout_seconds).await.is_ok()
    {
        eprintln!(
            "Sandbox {id} runs for at least {timeout_seconds} s more; `aenv connect {id}` goes back to it"
        );
    }
    Ok(exit_code(outcome?))
}

async fn attend(process: &Process<'_>, events: Events) -> Result<Outcome> {
    let outcome = tokio::select! {
        // The output's own end is the best account of a failure that the input sees too.
        biased;
        outcome = relay_output(events) => outcome,
        signal = terminal::stop_signal() => Ok(Outcome::Stopped(signal?)),
        Err(error) = relay_input(process) => Err(error),
    };
    if !matches!(outcome, Ok(Outcome::Ended(_))) {
        // envd keeps a process running when its client goes away.
        let _ = tokio::time::timeout(FAREWELL_TIMEOUT, process.end()).await;
    }
    outcome
}

async fn relay_output(mut events: Events) -> Result<Outcome> {
    let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
    loop {
        let written = match events.next().await? {
            Event::Stdout(bytes) => write(&mut stdout, &bytes).await,
            Event::Stderr(bytes) => write(&mut stderr, &bytes).await,
            Event::End(end) => return Ok(Outcome::Ended(end)),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(Outcome::Stopped(SignalKind::pipe()));
            }
            written => written.context("cannot write the command's output")?,
        }
    }
}

async fn write(output: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    output.write_all(bytes).await?;
    output.flush().await
}

async fn relay_input(process: &Process<'_>) -> Result<()> {
    let mut input = terminal::input();
    let relayed = async {
        while let Some(bytes) = input.recv().await {
            process.send_input(&bytes.context("cannot read standard input")?).await?;
        }
        process.close_input().await
    };
    match relayed.await {
        // The process has ended, or closed its input. Its output says what became of it.
        Err(error) if status_of(&error).is_some() => Ok(()),
        result => result,
    }
}

async fn follow_size(process: &Process<'_>) -> Result<()> {
    let mut changes = signal(SignalKind::window_change())?;
    while changes.recv().await.is_some() {
        // A shell of the wrong size is better than none.
        let _ = process.resize(Size::current()).await;
    }
    pending().await
}

async fn keep_alive(api: &Api, id: &str, timeout_seconds: u32) -> Infallible {
    loop {
        // If the sandbox is gone, the output says so; any other failure has two more chances.
        let _ = api.extend(id, timeout_seconds).await;
        tokio::time::sleep(Duration::from_secs(timeout_seconds.into()) / 4).await;
    }
}

/// As a shell would report it.
fn exit_code(outcome: Outcome) -> ExitCode {
    match outcome {
        Outcome::Stopped(signal) => signalled(signal.as_raw_value()),
        Outcome::Ended(end) => report_end(&end),
    }
}

/// Gives the status as a shell would, and says what that alone does not.
pub fn report_end(end: &End) -> ExitCode {
    let account = end.error.as_ref().unwrap_or(&end.status);
    let Ok(code) = u8::try_from(end.exit_code) else {
        eprintln!("aenv: the command did not exit: {}", printable(account));
        return end.signal().map_or(ExitCode::from(u8::MAX), signalled);
    };
    if *account != end.status {
        eprintln!("aenv: {}", printable(account));
    }
    ExitCode::from(code)
}

fn signalled(signal: i32) -> ExitCode {
    ExitCode::from(128 + signal as u8)
}
