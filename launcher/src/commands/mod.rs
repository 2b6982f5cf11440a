//! What `aenv-server` can be asked to do.

pub mod doctor;
pub mod env;
mod lock;
pub mod reset;
pub mod serve;
pub mod setup;
pub mod shutdown;

use std::path::PathBuf;

use aenv_settings::Home;

fn slots_folder(home: &Home) -> PathBuf {
    home.server().join("slots")
}
