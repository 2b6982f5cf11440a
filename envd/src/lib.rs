//! envd: the guest's init, and the agent that E2B's clients talk to.
//!
//! It boots from the initramfs with no root disk, and is saved in that state as the *blank* snapshot. After
//! each restore the host tells it, over the `control` port, what time it is and which sandbox it now is;
//! the first such call also mounts the image and moves into it. `guest` holds all that changes the machine.
//!
//! The [`Agent`] serves commands (`process`) and files (`files`). Unless [`run`] hands it the guest's cgroups it
//! changes nothing else, so it can be tested outside a VM.
//!
//! One thread runs all network traffic. Whatever may touch the disk, where a read can wait for a remote
//! store, runs on the blocking pool, so that envd answers while the disk stalls.

mod agent;
mod auth;
mod calls;
mod control;
mod error;
mod events;
mod files;
mod guest;
mod process;
mod rpc;
mod sandbox;
mod tunnel;
mod users;

use std::convert::Infallible;
use std::net::Ipv4Addr;

use aenv_envd_control::{AGENT_PORT, CONTROL_PORT};
use tokio::net::TcpListener;

pub use crate::agent::Agent;
use crate::guest::{Cgroups, Machine, Step};
pub use crate::guest::{StepError, modules};

/// Sets the machine up and serves for ever. Only for process 1 of a guest.
pub fn run() -> Result<Infallible, StepError> {
    let machine = Machine::boot()?;
    let cgroups = Cgroups::prepare()?;
    let control_threads = control::reserve_threads().step("start threads")?;
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().step("start the runtime")?;
    runtime.block_on(async {
        let agent = Agent::with(guest::OWN_DIR.as_ref(), Some(cgroups)).step("start the agent")?;
        let clients =
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, AGENT_PORT)).await.step("listen for clients")?;
        let host =
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, CONTROL_PORT)).await.step("listen for the host")?;
        tokio::spawn(agent.processes.clone().brake_fork_bombs());
        tokio::spawn(agent.clone().serve(clients));
        control::serve(host, control_threads.handle().clone(), machine, agent).await
    })
}
