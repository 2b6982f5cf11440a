//! The guest's end of the control protocol.

use std::convert::Infallible;
use std::sync::Arc;

use aenv_envd_control::{
    Call, Failure, FailureKind, HOST_ADDRESS, MAX_REQUEST_BYTES, Reply, Request, VERSION,
};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::agent::{Agent, accept};
use crate::guest::{self, Machine};

pub async fn serve(listener: TcpListener, machine: Machine, agent: Agent) -> Infallible {
    let machine = Arc::new(Mutex::new(machine));
    loop {
        let (stream, peer) = accept(&listener).await;
        if peer.ip() == HOST_ADDRESS {
            tokio::spawn(answer(stream, machine.clone(), agent.clone()));
        }
    }
}

async fn answer(mut stream: TcpStream, machine: Arc<Mutex<Machine>>, agent: Agent) -> std::io::Result<()> {
    let mut line = Vec::new();
    if BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line).await? == 0 {
        return Ok(());
    }
    let outcome = match serde_json::from_slice::<Request>(&line) {
        Ok(request) => {
            tokio::task::spawn_blocking(move || perform(request.call, &mut machine.lock(), &agent)).await?
        }
        Err(error) => Err(unsupported(format!("malformed request: {error}"))),
    };
    let mut reply = serde_json::to_vec(&Reply { version: VERSION, failure: outcome.err() })?;
    reply.push(b'\n');
    stream.write_all(&reply).await
}

fn perform(call: Call, machine: &mut Machine, agent: &Agent) -> Result<(), Failure> {
    match call {
        Call::Ping => Ok(()),
        Call::SetClock { now } => Ok(guest::set_clock(now)?),
        Call::Init { now, entropy, sandbox } => {
            guest::set_clock(now)?;
            guest::reseed(entropy)?;
            machine.become_sandbox(&sandbox)?;
            agent.become_sandbox(*sandbox);
            Ok(())
        }
        Call::Unknown => Err(unsupported(format!("this call is unknown to version {VERSION} of envd"))),
    }
}

fn unsupported(message: String) -> Failure {
    Failure { kind: FailureKind::Unsupported, message }
}
