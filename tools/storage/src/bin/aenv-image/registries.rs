//! The flags that say how registries are reached. They add to what the environment says.

use aenv_oci::{Client, Mirror, Settings};
use anyhow::Result;

#[derive(clap::Args)]
#[command(next_help_heading = "Registries (logins come from $DOCKER_CONFIG or ~/.docker)")]
pub struct Registries {
    /// Allow plain HTTP or any certificate; loopback always may [env: AENV_INSECURE_REGISTRIES]
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
    insecure_registry: Vec<String>,
    /// Pull from this mirror first; of Docker Hub unless REGISTRY is given [env: AENV_REGISTRY_MIRRORS]
    #[arg(long, value_name = "[REGISTRY=]URL", value_delimiter = ',')]
    registry_mirror: Vec<Mirror>,
    /// Never pull from a registry itself [env: AENV_REGISTRY_MIRRORS_ONLY]
    #[arg(long)]
    mirrors_only: bool,
}

impl Registries {
    pub fn client(self) -> Result<Client> {
        let mut settings = Settings::from_env()?;
        settings.insecure.extend(self.insecure_registry);
        settings.mirrors.splice(..0, self.registry_mirror);
        settings.mirrors_only |= self.mirrors_only;
        Ok(Client::new(settings))
    }
}
