//! The settings of a cluster. One file can give them to its nodes, gateways and schedulers alike.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::serving::list;
use crate::{
    LogFormat, SettingsError, Tls, file, first_given, invalid, optional_address, parse_address,
    parse_duration, path,
};

const LEAST_SECRET: usize = 16;
const DEFAULT_PREFIX: &str = "/aenv";
const DEFAULT_LEASE_SECONDS: u32 = 10;
const DEFAULT_DRAIN_SECONDS: u32 = 60;
const DEFAULT_GIVE_UP_AFTER: Duration = Duration::from_secs(120);
const DEFAULT_CLUSTER_ADDR: &str = "0.0.0.0:8001";
const DEFAULT_PEER_ADDR: &str = "0.0.0.0:8002";
pub const GATEWAY_PORT: u16 = 8080;
const DEFAULT_SCHEDULER_ADDR: &str = "0.0.0.0:9090";

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterArgs {
    /// etcd's client URLs. Without them a server is in no cluster
    #[arg(long, global = true, env = "AENV_ETCD", value_name = "URL,…", value_delimiter = ',')]
    etcd: Vec<String>,
    /// What this cluster's keys in etcd start with [default: /aenv]
    #[arg(long, global = true, env = "AENV_ETCD_PREFIX", value_name = "PREFIX")]
    etcd_prefix: Option<String>,
    /// Who signed etcd's certificate, in PEM, if its URLs are https
    #[arg(long, global = true, env = "AENV_ETCD_CA", value_name = "FILE")]
    etcd_ca: Option<PathBuf>,
    /// A certificate to show etcd, in PEM
    #[arg(long, global = true, env = "AENV_ETCD_CERT", value_name = "FILE")]
    etcd_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, global = true, env = "AENV_ETCD_KEY", value_name = "FILE")]
    etcd_key: Option<PathBuf>,
    /// The schedulers. A name stands for all of its addresses
    #[arg(long, global = true, env = "AENV_SCHEDULERS", value_name = "HOST:PORT,…", value_delimiter = ',')]
    schedulers: Vec<String>,
    /// What the parts show each other. Of several, the first is shown and all are accepted
    #[arg(
        long,
        global = true,
        env = "AENV_CLUSTER_SECRET",
        hide_env_values = true,
        value_name = "SECRET,…",
        value_delimiter = ','
    )]
    cluster_secret: Vec<String>,
    /// Use TLS between the parts, with certificates that this authority signed, in PEM
    #[arg(long, global = true, env = "AENV_CLUSTER_CA", value_name = "FILE")]
    cluster_ca: Option<PathBuf>,
    /// This part's certificate, for the name aenv.internal, in PEM
    #[arg(long, global = true, env = "AENV_CLUSTER_CERT", value_name = "FILE")]
    cluster_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, global = true, env = "AENV_CLUSTER_KEY", value_name = "FILE")]
    cluster_key: Option<PathBuf>,
    /// How long a node or a scheduler may be silent before it counts as away [default: 10]
    #[arg(long, global = true, env = "AENV_LEASE_SECONDS", value_name = "SECONDS")]
    lease_seconds: Option<u32>,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct MemberArgs {
    #[command(flatten)]
    cluster: ClusterArgs,
    /// Where gateways, schedulers and other nodes reach this one [default: 0.0.0.0:8001]
    #[arg(long, global = true, env = "AENV_CLUSTER_ADDR", value_name = "HOST:PORT")]
    cluster_addr: Option<String>,
    /// Where other nodes fetch chunks from this one, or `none` to neither give nor take any [default: 0.0.0.0:8002]
    #[arg(long, global = true, env = "AENV_PEER_ADDR", value_name = "HOST:PORT")]
    peer_addr: Option<String>,
    /// This node's address, as the others know it [default: the one from which it reaches etcd]
    #[arg(long, global = true, env = "AENV_ADVERTISE", value_name = "HOST")]
    advertise: Option<String>,
    /// What to call this node [default: its host name]
    #[arg(long, global = true, env = "AENV_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
    /// How long a drain waits for a sandbox's calls to end, before it cuts them [default: 60]
    #[arg(long, global = true, env = "AENV_DRAIN_SECONDS", value_name = "SECONDS")]
    drain_seconds: Option<u32>,
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct GatewayArgs {
    /// TOML file with these settings [default: /etc/aenv/config.toml, if it exists]
    #[arg(long, env = "AENV_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where clients reach it [default: 127.0.0.1:8080]
    #[arg(long, env = "AENV_GATEWAY_ADDR", value_name = "HOST:PORT")]
    gateway_addr: Option<String>,
    /// Serve its metrics here, with no key [default: nowhere]
    #[arg(long, env = "AENV_GATEWAY_METRICS_ADDR", value_name = "HOST:PORT")]
    gateway_metrics_addr: Option<String>,
    /// How it writes its logs [default: text]
    #[arg(long, env = "AENV_LOG_FORMAT", value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// Also serve everything here, over TLS
    #[arg(long, env = "AENV_TLS_ADDR", value_name = "HOST:PORT")]
    tls_addr: Option<String>,
    /// A certificate for *.DOMAIN with its chain, in PEM. A renewed one is taken up within a minute
    #[arg(long, env = "AENV_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, env = "AENV_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct SchedulerArgs {
    /// TOML file with these settings [default: /etc/aenv/config.toml, if it exists]
    #[arg(long, env = "AENV_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where gateways and nodes reach it [default: 0.0.0.0:9090]
    #[arg(long, env = "AENV_SCHEDULER_ADDR", value_name = "HOST:PORT")]
    scheduler_addr: Option<String>,
    /// Serve its metrics here, with no key [default: nowhere]
    #[arg(long, env = "AENV_SCHEDULER_METRICS_ADDR", value_name = "HOST:PORT")]
    scheduler_metrics_addr: Option<String>,
    /// How it writes its logs [default: text]
    #[arg(long, env = "AENV_LOG_FORMAT", value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// The nodes' store: s3://bucket/prefix, or file:///dir
    #[arg(long, env = "AENV_STORE", value_name = "URL")]
    store: Option<String>,
    /// How long a node may be away before its running sandboxes are lost [default: 2m]
    #[arg(long, env = "AENV_GIVE_UP_AFTER", value_name = "DURATION")]
    give_up_after: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(Clone)]
pub struct Cluster {
    pub etcd: Etcd,
    pub schedulers: Vec<String>,
    pub credentials: Credentials,
    pub lease: Duration,
}

#[derive(Clone)]
pub struct Etcd {
    pub urls: Vec<String>,
    pub prefix: String,
    /// There is one exactly when the URLs are https.
    pub authority: Option<PathBuf>,
    pub identity: Option<KeyPair>,
}

/// How the parts of a cluster know each other.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    /// There is at least one.
    pub secrets: Vec<String>,
    /// The authority, and this part's own.
    pub tls: Option<(PathBuf, KeyPair)>,
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Credentials").field("tls", &self.tls).finish_non_exhaustive()
    }
}

/// Files in PEM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyPair {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// A node's part in a cluster.
#[derive(Clone)]
pub struct Membership {
    pub cluster: Cluster,
    pub address: SocketAddr,
    pub peer_address: Option<SocketAddr>,
    pub advertise: Option<String>,
    pub name: Option<String>,
    pub drain_patience: Duration,
}

pub struct GatewaySettings {
    pub cluster: Cluster,
    pub address: SocketAddr,
    pub metrics_addr: Option<SocketAddr>,
    pub log_format: LogFormat,
    pub tls: Option<Tls>,
}

pub struct SchedulerSettings {
    pub cluster: Cluster,
    pub address: SocketAddr,
    pub metrics_addr: Option<SocketAddr>,
    pub log_format: LogFormat,
    pub store: String,
    pub give_up_after: Duration,
}

impl ClusterArgs {
    fn resolve(&self, file: file::Values) -> Result<Cluster, SettingsError> {
        let with_scheme = |url: String| if url.contains("://") { url } else { format!("http://{url}") };
        let urls: Vec<_> = list(&self.etcd, file.etcd).into_iter().map(with_scheme).collect();
        let authority = path(&self.etcd_ca, file.etcd_ca)?;
        let scheme = if authority.is_some() { "https://" } else { "http://" };
        if urls.is_empty() {
            return Err(invalid("etcd", "a cluster needs etcd's URLs, such as http://10.0.0.1:2379"));
        }
        if let Some(url) = urls.iter().find(|url| !url.starts_with(scheme)) {
            return Err(invalid("etcd", format!("{url:?} must be https with --etcd-ca, and http without")));
        }
        let identity = match (path(&self.etcd_cert, file.etcd_cert)?, path(&self.etcd_key, file.etcd_key)?) {
            (None, None) => None,
            (Some(certificate), Some(key)) if authority.is_some() => Some(KeyPair { certificate, key }),
            _ => return Err(invalid("etcd-cert", "it goes with --etcd-key and --etcd-ca")),
        };
        let prefix =
            first_given(&self.etcd_prefix, file.etcd_prefix).unwrap_or_else(|| DEFAULT_PREFIX.into());

        let secrets = list(&self.cluster_secret, file.cluster_secret.map(file::Texts::into_list));
        let is_fit = |it: &String| it.len() >= LEAST_SECRET && it.bytes().all(|byte| byte.is_ascii_graphic());
        if secrets.is_empty() || !secrets.iter().all(is_fit) {
            let reason = format!(
                "a cluster needs one of {LEAST_SECRET} or more ASCII characters; `openssl rand -hex 32` makes one"
            );
            return Err(invalid("cluster-secret", reason));
        }
        let own = (path(&self.cluster_cert, file.cluster_cert)?, path(&self.cluster_key, file.cluster_key)?);
        let tls = match (path(&self.cluster_ca, file.cluster_ca)?, own) {
            (None, (None, None)) => None,
            (Some(authority), (Some(certificate), Some(key))) => {
                Some((authority, KeyPair { certificate, key }))
            }
            _ => return Err(invalid("cluster-ca", "TLS needs all of it, --cluster-cert and --cluster-key")),
        };

        let schedulers = list(&self.schedulers, file.schedulers);
        let has_port = |it: &String| {
            it.rsplit_once(':').is_some_and(|(host, port)| !host.contains('/') && port.parse::<u16>().is_ok())
        };
        if let Some(wrong) = schedulers.iter().find(|it| !has_port(it)) {
            return Err(invalid(
                "schedulers",
                format!("{wrong:?} is not a host and port, such as 10.0.0.2:9090"),
            ));
        }
        let lease = self.lease_seconds.or(file.lease_seconds).unwrap_or(DEFAULT_LEASE_SECONDS);
        if !(2..=3600).contains(&lease) {
            return Err(invalid("lease-seconds", format!("{lease} is not from 2 to 3600")));
        }
        Ok(Cluster {
            etcd: Etcd { urls, prefix: prefix.trim_end_matches('/').into(), authority, identity },
            schedulers,
            credentials: Credentials { secrets, tls },
            lease: Duration::from_secs(lease.into()),
        })
    }

    fn resolve_with_schedulers(&self, file: file::Values) -> Result<Cluster, SettingsError> {
        let lacking = || invalid("schedulers", "a cluster needs their addresses, such as 10.0.0.2:9090");
        Some(self.resolve(file)?).filter(|it| !it.schedulers.is_empty()).ok_or_else(lacking)
    }
}

impl MemberArgs {
    pub(crate) fn resolve(&self, file: file::Values) -> Result<Option<Membership>, SettingsError> {
        let ClusterArgs { etcd, schedulers, .. } = &self.cluster;
        if list(etcd, file.etcd.clone()).is_empty() && list(schedulers, file.schedulers.clone()).is_empty() {
            return Ok(None);
        }
        let peer_address = first_given(&self.peer_addr, file.peer_addr.clone());
        Ok(Some(Membership {
            cluster: self.cluster.resolve_with_schedulers(file.clone())?,
            address: address(&self.cluster_addr, file.cluster_addr, DEFAULT_CLUSTER_ADDR)?,
            peer_address: match peer_address.as_deref() {
                Some("none") => None,
                _ => Some(address(&peer_address, None, DEFAULT_PEER_ADDR)?),
            },
            advertise: first_given(&self.advertise, file.advertise),
            name: first_given(&self.node_name, file.node_name),
            drain_patience: Duration::from_secs(
                self.drain_seconds.or(file.drain_seconds).unwrap_or(DEFAULT_DRAIN_SECONDS).into(),
            ),
        }))
    }
}

impl GatewayArgs {
    pub fn resolve(&self) -> Result<GatewaySettings, SettingsError> {
        let file = file::read(self.config.as_deref())?;
        let cluster = self.cluster.resolve_with_schedulers(file.clone())?;
        let files = (path(&self.tls_cert, file.tls_cert)?, path(&self.tls_key, file.tls_key)?);
        let tls = match (first_given(&self.tls_addr, file.tls_addr), files) {
            (None, (None, None)) => None,
            (Some(address), (Some(certificate), Some(key))) => {
                Some(Tls { address: parse_address(address)?, pair: KeyPair { certificate, key } })
            }
            _ => return Err(invalid("tls-addr", "TLS needs all of it, --tls-cert and --tls-key")),
        };
        let address = address(&self.gateway_addr, file.gateway_addr, &format!("127.0.0.1:{GATEWAY_PORT}"))?;
        let metrics_addr = optional_address(&self.gateway_metrics_addr, file.gateway_metrics_addr)?;
        let log_format = self.log_format.or(file.log_format).unwrap_or_default();
        Ok(GatewaySettings { cluster, address, metrics_addr, log_format, tls })
    }
}

impl SchedulerArgs {
    pub fn resolve(&self) -> Result<SchedulerSettings, SettingsError> {
        let file = file::read(self.config.as_deref())?;
        let after =
            first_given(&self.give_up_after, file.give_up_after.clone()).map(|it| parse_duration(&it));
        Ok(SchedulerSettings {
            cluster: self.cluster.resolve(file.clone())?,
            address: address(&self.scheduler_addr, file.scheduler_addr, DEFAULT_SCHEDULER_ADDR)?,
            metrics_addr: optional_address(&self.scheduler_metrics_addr, file.scheduler_metrics_addr)?,
            log_format: self.log_format.or(file.log_format).unwrap_or_default(),
            store: first_given(&self.store, file.store).ok_or_else(|| {
                invalid("store", "a scheduler needs the nodes' store, such as s3://bucket/prefix")
            })?,
            give_up_after: after
                .unwrap_or(Ok(DEFAULT_GIVE_UP_AFTER))
                .map_err(|it| invalid("give-up-after", it))?,
        })
    }
}

fn address(flag: &Option<String>, file: Option<String>, default: &str) -> Result<SocketAddr, SettingsError> {
    parse_address(first_given(flag, file).unwrap_or_else(|| default.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEAST: &str = "etcd = ['e:2379']\nschedulers = ['s:9090']\ncluster_secret = '0123456789abcdef'\n";

    fn node(text: &str) -> Result<Option<Membership>, SettingsError> {
        MemberArgs::default().resolve(file::parse(text.as_bytes(), "/etc/a.toml".as_ref())?)
    }

    #[test]
    fn three_settings_make_a_member() {
        assert!(node("").unwrap().is_none());
        let Membership { cluster, peer_address, .. } = node(LEAST).unwrap().unwrap();
        assert_eq!((&*cluster.etcd.urls[0], peer_address.unwrap().port()), ("http://e:2379", 8002));
        assert!(!format!("{:?}", cluster.credentials).contains("0123"));
        assert_eq!(node(&format!("{LEAST}peer_addr = 'none'")).unwrap().unwrap().peer_address, None);
    }

    #[test]
    fn bad_values_are_named() {
        for (text, cause) in [
            ("schedulers = ['s:9090']".into(), "--etcd"),
            (LEAST.replace("'s:9090'", ""), "--schedulers"),
            (LEAST.replace("s:9090", "http://s:9090"), "http://s:9090"),
            (LEAST.replace("abcdef", ""), "--cluster-secret"),
            (LEAST.replace("e:2379", "https://e:2379"), "--etcd-ca"),
            (format!("{LEAST}cluster_ca = 'ca.pem'"), "--cluster-cert"),
            (format!("{LEAST}lease_seconds = 0"), "--lease-seconds"),
        ] {
            let message = node(&text).err().unwrap().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
