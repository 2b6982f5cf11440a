//! The guest's end of the control protocol.

use std::convert::Infallible;
use std::sync::Arc;

use aenv_envd_control::{
    Activity, Call, Failure, FailureKind, HOST_ADDRESS, MAX_REQUEST_BYTES, Reply, Request, VERSION,
};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::agent::{Agent, accept};
use crate::guest::{self, Machine, PacketCounter, Step, StepError, usage};

struct Controlled {
    /// Held while a call changes the machine, so that a thaw waits for a freeze that the host gave up on.
    machine: Mutex<Machine>,
    packets: Mutex<PacketCounter>,
    agent: Agent,
}

pub async fn serve(
    listener: TcpListener,
    machine: Machine,
    packets: PacketCounter,
    agent: Agent,
) -> Infallible {
    let controlled = Arc::new(Controlled { machine: machine.into(), packets: packets.into(), agent });
    loop {
        let (stream, peer) = accept(&listener).await;
        if peer.ip() == HOST_ADDRESS {
            tokio::spawn(answer(stream, controlled.clone()));
        }
    }
}

async fn answer(mut stream: TcpStream, controlled: Arc<Controlled>) -> std::io::Result<()> {
    let mut line = Vec::new();
    if BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line).await? == 0 {
        return Ok(());
    }
    let outcome = match serde_json::from_slice::<Request>(&line) {
        Ok(request) => tokio::task::spawn_blocking(move || controlled.perform(request.call)).await?,
        Err(error) => Err(unsupported(format!("malformed request: {error}"))),
    };
    let activity = *outcome.as_ref().unwrap_or(&None);
    let mut reply = serde_json::to_vec(&Reply { version: VERSION, failure: outcome.err(), activity })?;
    reply.push(b'\n');
    stream.write_all(&reply).await
}

impl Controlled {
    fn perform(&self, call: Call) -> Result<Option<Activity>, Failure> {
        match call {
            Call::Ping => {}
            Call::SetClock { now } => {
                guest::set_clock(now)?;
                self.machine.lock().freezer.thaw()?;
            }
            Call::Init { now, entropy, sandbox } => {
                guest::set_clock(now)?;
                guest::reseed(entropy)?;
                let mut machine = self.machine.lock();
                machine.freezer.thaw()?;
                machine.become_sandbox(&sandbox)?;
                self.agent.become_sandbox(*sandbox);
            }
            Call::FreezeDisk => self.machine.lock().freezer.freeze()?,
            Call::ThawDisk => self.machine.lock().freezer.thaw()?,
            Call::Activity => return Ok(Some(self.activity()?)),
            Call::Reclaim => guest::reclaim()?,
            Call::Unknown => {
                return Err(unsupported(format!("this call is unknown to version {VERSION} of envd")));
            }
        }
        Ok(None)
    }

    fn activity(&self) -> Result<Activity, StepError> {
        let processes = usage::processes().step("list the processes")?;
        Ok(Activity {
            commands: self.agent.processes.count() as u32,
            streams: self.agent.calls.count() as u32,
            processes: processes.count,
            cpu_time: processes.cpu_time,
            disk_requests: usage::disk_requests().step("count the drives' requests")?,
            network_packets: self.packets.lock().total().step("count packets")?,
        })
    }
}

fn unsupported(message: String) -> Failure {
    Failure { kind: FailureKind::Unsupported, message }
}
