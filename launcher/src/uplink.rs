//! Choosing guests' way out, and taking its rules off the host again.

use std::path::PathBuf;
use std::sync::Arc;

use aenv_network::{Route, Uplink};
use aenv_registry_cache::describe;
use aenv_registry_cache::format::Format;
use aenv_settings::{Home, Serving, UplinkChoice};
use anyhow::Context;
use serde::{Deserialize, Serialize};

const UPLINK: Format = Format { name: "uplink", magic: *b"AENVUPLK", version: 1 };

/// Where a server has put rules, since `reset` may run with other settings.
#[derive(Serialize, Deserialize)]
struct Installed {
    namespace: Option<PathBuf>,
}

/// The way that the settings ask for, or why guests get none.
pub fn choose(serving: &Serving) -> anyhow::Result<Result<Route, String>> {
    let openings = serving.open_networks.iter().map(|text| text.parse()).collect::<Result<_, _>>();
    let openings = openings.context("--open-networks is not valid")?;
    let namespace = match &serving.uplink {
        Some(UplinkChoice::None) => return Ok(Err("the settings say so".into())),
        Some(UplinkChoice::Namespace(path)) => Some(path.clone()),
        Some(UplinkChoice::Host) | None => None,
    };
    let route = Route { namespace, openings, resolvers: serving.dns.clone() };
    match Uplink::probe(&route) {
        Ok(()) => Ok(Ok(route)),
        Err(error) if serving.uplink.is_none() => {
            Ok(Err(format!("{}; install nftables and iproute2", describe(&error))))
        }
        Err(error) => Err(error).context("the uplink that the settings name does not work"),
    }
}

pub async fn open(home: &Home, serving: &Serving, node: u32) -> anyhow::Result<Option<Arc<Uplink>>> {
    let route = match choose(serving)? {
        Ok(route) => route,
        Err(reason) => {
            tracing::warn!("uplink: none, so guests reach nothing, because {reason}");
            return Ok(None);
        }
    };
    UPLINK.write_file(&record(home), &Installed { namespace: route.namespace.clone() })?;
    tracing::info!("uplink: {}", describe_route(&route));
    Ok(Some(Uplink::open(node, route).await.context("cannot set guests' uplink up")?))
}

pub fn describe_route(route: &Route) -> String {
    let place = route.namespace.as_ref().map_or("this host".into(), |path| path.display().to_string());
    format!("NAT through {place}")
}

/// `node` must still be the home's number. Blocks.
pub fn close(home: &Home, node: u32) -> anyhow::Result<()> {
    let Ok(Installed { namespace }) = UPLINK.read_file(&record(home)) else { return Ok(()) };
    if namespace.as_ref().is_none_or(|path| path.exists()) {
        Uplink::close(node, namespace)?;
    }
    Ok(std::fs::remove_file(record(home))?)
}

fn record(home: &Home) -> PathBuf {
    home.server().join("uplink")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_pinned() {
        let bytes = UPLINK.seal_json(&Installed { namespace: Some("/n".into()) });
        assert_eq!(bytes[..bytes.len() - 16], *b"AENVUPLK\x01\0\0\0{\"namespace\":\"/n\"}");
    }
}
