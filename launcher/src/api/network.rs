//! A sandbox's network, as clients write and read it.

use std::sync::Arc;

use aenv_network::Policy;
use aenv_vmm::AGENT_PORT;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::uri::Authority;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::Api;
use super::error::ApiError;
use super::requests::{Body, has_content, refuse};
use crate::sandbox::{Amendment, Network};

#[derive(Default, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkConfig {
    /// Addresses, CIDR ranges, domains and `*.domain`. They win over `denyOut`.
    allow_out: Option<Vec<String>>,
    /// Addresses and CIDR ranges.
    deny_out: Option<Vec<String>>,
    /// Resolvers that the guest may ask by itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    dns_servers: Option<Vec<String>>,
    /// Refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    rules: Option<Value>,
    /// Refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    egress_proxy: Option<Value>,
    /// In an update. False is the same as denying `0.0.0.0/0`.
    #[serde(
        rename = "allow_internet_access",
        alias = "allowInternetAccess",
        skip_serializing_if = "Option::is_none"
    )]
    allow_internet_access: Option<bool>,
    /// If false, its ports need the header `E2B-Traffic-Access-Token`.
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    https_ports: Option<Vec<u16>>,
}

impl NetworkConfig {
    fn policy(&self, internet: Option<bool>) -> Result<Policy, ApiError> {
        refuse("network.rules", has_content(&self.rules))?;
        refuse("network.egressProxy", has_content(&self.egress_proxy))?;
        let [allow, deny, resolvers] =
            [&self.allow_out, &self.deny_out, &self.dns_servers].map(|list| list.clone().unwrap_or_default());
        let policy = Policy::new(self.allow_internet_access.or(internet), allow, deny, &resolvers);
        policy.map_err(|error| ApiError::invalid(error.to_string()))
    }

    pub fn into_terms(self, internet: Option<bool>) -> Result<Network, ApiError> {
        let egress = self.policy(internet)?;
        let host_mask = self.mask_request_host.filter(|mask| !mask.is_empty());
        let is_host = |mask: &&String| mask.replace("${PORT}", "1").parse::<Authority>().is_ok();
        if let Some(mask) = host_mask.as_ref().filter(|mask| !is_host(mask)) {
            return Err(ApiError::invalid(format!(
                "maskRequestHost {mask:?} is no host, with or without a port"
            )));
        }
        let mut tls_ports = self.https_ports.unwrap_or_default();
        tls_ports.sort_unstable();
        tls_ports.dedup();
        if tls_ports.contains(&AGENT_PORT) {
            return Err(ApiError::invalid(format!("httpsPorts has {AGENT_PORT}, which is envd's")));
        }
        Ok(Network {
            egress,
            is_private: self.allow_public_traffic == Some(false),
            hides_loopback: self.expose_localhost_ports == Some(false),
            host_mask,
            tls_ports,
        })
    }
}

impl From<&Network> for NetworkConfig {
    fn from(Network { egress, is_private, hides_loopback, host_mask, tls_ports }: &Network) -> Self {
        let resolvers: Vec<_> = egress.resolvers().iter().map(ToString::to_string).collect();
        Self {
            allow_out: Some(egress.allow().into()),
            deny_out: Some(egress.deny().into()),
            dns_servers: Some(resolvers).filter(|it| !it.is_empty()),
            allow_public_traffic: Some(!is_private),
            expose_localhost_ports: Some(!hides_loopback),
            mask_request_host: host_mask.clone(),
            https_ports: Some(tls_ports.clone()).filter(|it| !it.is_empty()),
            ..Self::default()
        }
    }
}

/// Replace what a running sandbox may reach
#[utoipa::path(put, path = "/sandboxes/{id}/network", request_body = NetworkConfig,
    responses((status = 204, description = "In force, for open connections too")))]
pub async fn update(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Body(body): Body<NetworkConfig>,
) -> Result<StatusCode, ApiError> {
    refuse("allowPublicTraffic in an update", body.allow_public_traffic.is_some())?;
    refuse("exposeLocalhostPorts in an update", body.expose_localhost_ports.is_some())?;
    refuse("maskRequestHost in an update", body.mask_request_host.is_some())?;
    refuse("httpsPorts in an update", body.https_ports.is_some())?;
    let policy = body.policy(None)?;
    api.sandboxes.find_current(&id).await?.amend(Amendment::Egress(policy)).await?;
    Ok(StatusCode::NO_CONTENT)
}
