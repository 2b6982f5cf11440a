//! The guest's end of the control protocol.

use std::convert::Infallible;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use aenv_envd_control::{
    Activity, Call, Failure, FailureKind, HOST_ADDRESS, Layout, MAX_REQUEST_BYTES, Reply, Report, Request,
    VERSION,
};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Handle, Runtime};

use crate::agent::{Agent, accept};
use crate::guest::{self, Machine, PacketCounter, Random, Step, StepError, systemd, usage};
use crate::tunnel;

/// One for a call that waits for the disk, and one for the calls meanwhile.
const RESERVED_THREADS: usize = 2;
const MAX_THREADS: usize = 16;

/// Threads for the host's calls alone, which never end. So those calls need not wait behind clients' calls,
/// and work in a guest that can start no thread.
pub fn reserve_threads() -> std::io::Result<Runtime> {
    let pool = runtime::Builder::new_current_thread()
        .max_blocking_threads(MAX_THREADS)
        .thread_keep_alive(Duration::from_secs(u32::MAX.into()))
        .build()?;
    let all_started = Arc::new(Barrier::new(RESERVED_THREADS));
    for all_started in std::iter::repeat_n(all_started, RESERVED_THREADS) {
        pool.spawn_blocking(move || all_started.wait());
    }
    Ok(pool)
}

struct Controlled {
    /// Held while a call changes the machine, so that a thaw waits for a freeze that the host gave up on.
    machine: Mutex<Machine>,
    packets: Mutex<PacketCounter>,
    random: Random,
    agent: Agent,
    layout: Option<Layout>,
    threads: Handle,
}

pub async fn serve(
    listener: TcpListener,
    threads: Handle,
    machine: Machine,
    agent: Agent,
) -> Result<Infallible, StepError> {
    let controlled = Arc::new(Controlled {
        machine: machine.into(),
        packets: PacketCounter::start(guest::LINK).step("count packets")?.into(),
        random: Random::open()?,
        agent,
        layout: guest::layout(),
        threads,
    });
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
    let (mut server, performer) = (None, controlled.clone());
    let outcome = match serde_json::from_slice::<Request>(&line).map(|request| request.call) {
        Ok(Call::Tunnel { port }) => {
            let dialled = tunnel::dial(port).await.step("reach the port").map_err(Failure::from);
            dialled.map(|stream| server = Some(stream)).map(|()| Reply::default())
        }
        Ok(call) => {
            let runtime = Handle::current();
            let perform = move || {
                // The pool's own runtime runs no tasks.
                let _entered = runtime.enter();
                performer.perform(call)
            };
            controlled.threads.spawn_blocking(perform).await?
        }
        Err(error) => Err(unsupported(format!("malformed request: {error}"))),
    };
    let reply = outcome.unwrap_or_else(|failure| Reply { failure: Some(failure), ..Reply::default() });
    let mut reply = serde_json::to_vec(&Reply { version: VERSION, layout: controlled.layout, ..reply })?;
    reply.push(b'\n');
    stream.write_all(&reply).await?;
    match server {
        Some(server) => tunnel::carry(stream, server, &controlled.agent).await,
        None => Ok(()),
    }
}

impl Controlled {
    fn perform(&self, call: Call) -> Result<Reply, Failure> {
        match call {
            Call::Ping => {}
            Call::SetClock { now } => {
                guest::set_clock(now)?;
                self.machine.lock().freezer.thaw()?;
            }
            Call::Init { now, entropy, sandbox } => {
                guest::set_clock(now)?;
                self.random.reseed(entropy)?;
                let mut machine = self.machine.lock();
                machine.freezer.thaw()?;
                machine.become_sandbox(&sandbox)?;
                let processes = &self.agent.processes;
                let started = systemd::start_if_wanted(&sandbox, &processes.reaper);
                // A guest that has since wrecked its systemd must still resume.
                if !machine.has_run_systemd {
                    started.map_err(|error| error.blamed_on(FailureKind::RootUnmountable))?;
                    machine.has_run_systemd = processes.reaper.has_inner_init();
                }
                processes.disks.watch(machine.freezer.filesystems()?);
                self.agent.become_sandbox(*sandbox);
            }
            Call::FreezeDisk => self.machine.lock().freezer.freeze()?,
            Call::ThawDisk => self.machine.lock().freezer.thaw()?,
            Call::SyncDisk => {
                // Not under the lock, which a thaw must be able to take.
                let filesystems = self.machine.lock().freezer.filesystems()?;
                filesystems.iter().try_for_each(nix::unistd::syncfs).step("write out a filesystem")?;
            }
            Call::Activity => return Ok(Reply { activity: Some(self.activity()?), ..Reply::default() }),
            Call::Report => {
                let usage = usage::resources().step("measure the guest")?;
                let (events, has_more_events) = self.agent.processes.events.take();
                return Ok(Reply {
                    report: Some(Report { usage, events, has_more_events }),
                    ..Reply::default()
                });
            }
            Call::Reclaim => guest::reclaim()?,
            Call::Unknown | Call::Tunnel { .. } => {
                return Err(unsupported(format!("this call is unknown to version {VERSION} of envd")));
            }
        }
        Ok(Reply::default())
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
