//! The settings that every host program shares, and the layout of `AENV_HOME`.
//!
//! Each setting comes from its flag, else its environment variable, else the TOML file, else its default.
//! The flags are the one list of them: `reference` makes the file's keys and the manual's page from it.

mod cluster;
mod containment;
mod duration;
mod file;
mod guest;
mod home;
mod readiness;
mod reference;
mod serving;
mod unknown_keys;

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use bytesize::ByteSize;
use clap::ValueEnum;
use nix::sys::stat::{Mode, umask};
use serde::Deserialize;

pub use cluster::{
    Cluster, Credentials, Etcd, GATEWAY_PORT, GatewayArgs, GatewaySettings, KeyPair, Membership,
    SchedulerArgs, SchedulerSettings,
};
pub use containment::{Containment, LEAST_OPERATIONS, LEAST_RATE, MOST_RATE};
pub use duration::parse_duration;
pub use guest::Guest;
pub use home::{Home, SocketPath};
pub use readiness::announce_ready;
pub use reference::reference_page;
pub use serving::{NamedSize, Serving, TimeoutChoice, Tls, UplinkChoice};

const DEFAULT_HOME: &str = "/var/lib/aenv";
const DEFAULT_ASSETS: &str = "/var/cache/aenv";
const DEFAULT_API_ADDR: &str = "127.0.0.1:8000";
const DEFAULT_CACHE_SIZE: u64 = 10 << 30;
const MIN_CACHE_SIZE: u64 = 8 << 20;
const DEFAULT_BACKLOG_SIZE: u64 = 32 << 30;
const MIN_MEMORY_LIMIT: u64 = 64 << 20;
const DEFAULT_STALL_SECONDS: u64 = 120;
/// Inside the 60 seconds that E2B's clients wait, so that they hear the cause.
const DEFAULT_START_SECONDS: u64 = 50;

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("cannot read the configuration file {path}")]
    Read { path: PathBuf, source: io::Error },
    #[error("the configuration file {path} is not valid: {reason}")]
    Invalid { path: PathBuf, reason: String },
    #[error("the cache size {0:?} is not a size with a unit, such as 64MiB or 2TiB")]
    CacheSize(String),
    #[error("the cache size {0:?} is below the least that works, 8MiB")]
    CacheTooSmall(String),
    #[error("the backlog size {0:?} is not a size with a unit, such as 32GiB")]
    BacklogSize(String),
    #[error("the memory limit {0:?} is not a size of 64MiB or more, with its unit")]
    MemoryLimit(String),
    #[error("the interval of garbage collection is not valid: {0}")]
    GcInterval(String),
    #[error("the address {0:?} is not a host and port, such as 127.0.0.1:8000")]
    ApiAddr(String),
    #[error("the domain {0:?} is not a host name, with or without a port")]
    Domain(String),
    #[error("TLS needs all of --tls-addr, --tls-cert, --tls-key and --domain")]
    PartOfTls,
    #[error("the uplink {0:?} is not `host`, `none` or the absolute path of a network namespace")]
    Uplink(String),
    #[error("the DNS server {0:?} is not an IP address, with or without a port")]
    Resolver(String),
    #[error("the size {0:?} is not NAME=CPUS:MEMORY[:DISK], such as md=2:4GiB")]
    NamedSize(String),
    #[error("--{flag} is not valid: {reason}")]
    Value { flag: &'static str, reason: String },
    #[error("--size-key needs --sizes, such as md=2:4GiB")]
    NoSizes,
    #[error("cannot make {path} absolute")]
    Path { path: PathBuf, source: io::Error },
}

/// Which VMM runs the guests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VmmChoice {
    /// Firecracker where KVM works, else QEMU
    #[default]
    Auto,
    Firecracker,
    Qemu,
}

/// How disks are served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FrontEndChoice {
    /// ublk where the kernel has it, else FUSE
    #[default]
    Auto,
    Ublk,
    Fuse,
}

/// How a daemon writes its logs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// The flags of every program that touches the store or `AENV_HOME`.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Settings")]
pub struct SettingsArgs {
    /// TOML file with these settings [default: /etc/aenv/config.toml, if it exists]
    #[arg(long, global = true, env = "AENV_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// This node's state [default: /var/lib/aenv]
    #[arg(long, global = true, env = "AENV_HOME", value_name = "DIR")]
    pub home: Option<PathBuf>,
    /// file:///dir or s3://bucket/prefix [default: a folder in the home]
    #[arg(long, global = true, env = "AENV_STORE", value_name = "URL")]
    pub store: Option<String>,
    /// The bound of the local cache, such as 64MiB or 2TiB [default: 10GiB]
    #[arg(long, global = true, env = "AENV_CACHE_SIZE", value_name = "SIZE")]
    pub cache_size: Option<String>,
    /// With more than this waiting for the store, snapshots and forks wait too [default: 32GiB]
    #[arg(long, global = true, env = "AENV_BACKLOG_SIZE", value_name = "SIZE")]
    pub backlog_size: Option<String>,
    /// How disks are served [default: auto]
    #[arg(long, global = true, env = "AENV_FRONT_END")]
    pub front_end: Option<FrontEndChoice>,
    /// How long a read or write may wait for failing storage before it is a fault [default: 120]
    #[arg(long, global = true, env = "AENV_STALL_SECONDS", value_name = "SECONDS")]
    pub stall_seconds: Option<u64>,
    /// How the server and blockd write their logs [default: text]
    #[arg(long, global = true, env = "AENV_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: Option<LogFormat>,
}

/// The further flags of `aenv-server`.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Settings")]
pub struct ServerArgs {
    /// Where the API listens [default: 127.0.0.1:8000]
    #[arg(long, global = true, env = "API_ADDR", value_name = "HOST:PORT")]
    pub api_addr: Option<String>,
    /// The API key [default: one is generated and kept in the home]
    #[arg(long, global = true, env = "AENV_API_KEY", hide_env_values = true, value_name = "KEY")]
    pub api_key: Option<String>,
    /// Serve this node's metrics here too, with no key [default: nowhere]
    #[arg(long, global = true, env = "AENV_METRICS_ADDR", value_name = "HOST:PORT")]
    pub metrics_addr: Option<String>,
    /// Which VMM runs the guests [default: auto]
    #[arg(long, global = true, env = "AENV_VMM")]
    pub vmm: Option<VmmChoice>,
    /// How long a restored guest may take to answer [default: 50]
    #[arg(long, global = true, env = "AENV_START_SECONDS", value_name = "SECONDS")]
    pub start_seconds: Option<u64>,
    /// Park a sandbox that has been idle for this long, unless its create says otherwise [default: never]
    #[arg(long, global = true, env = "AENV_PARK_SECONDS", value_name = "SECONDS")]
    pub park_seconds: Option<u32>,
    /// The most memory that all VMs together may really hold [default: what the host has]
    #[arg(long, global = true, env = "AENV_MEMORY_LIMIT", value_name = "SIZE")]
    pub memory_limit: Option<String>,
    /// Collect the store's garbage this often, such as 6h [default: never]
    #[arg(long, global = true, env = "AENV_GC_INTERVAL", value_name = "DURATION")]
    pub gc_interval: Option<String>,
    /// The guest kernel and other files made once per machine [default: /var/cache/aenv]
    #[arg(long, global = true, env = "AENV_ASSETS", value_name = "DIR")]
    pub assets: Option<PathBuf>,
    #[command(flatten)]
    pub guest: guest::GuestArgs,
    #[command(flatten)]
    pub serving: serving::ServingArgs,
    #[command(flatten)]
    pub containment: containment::ContainmentArgs,
    #[command(flatten)]
    pub member: cluster::MemberArgs,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub home: Home,
    /// The store's URL.
    pub store: String,
    pub cache_size: u64,
    pub backlog_size: u64,
    pub front_end: FrontEndChoice,
    pub stall_limit: Duration,
    pub log_format: LogFormat,
}

#[derive(Clone)]
pub struct ServerSettings {
    pub api_addr: SocketAddr,
    pub api_key: Option<String>,
    pub metrics_addr: Option<SocketAddr>,
    pub vmm: VmmChoice,
    pub guest: Guest,
    pub start_limit: Duration,
    pub park_seconds: Option<u32>,
    pub memory_limit: Option<u64>,
    pub gc_interval: Option<Duration>,
    pub assets: PathBuf,
    pub serving: Serving,
    pub containment: Containment,
    /// `None` for a node on its own.
    pub membership: Option<Membership>,
}

impl SettingsArgs {
    pub fn resolve(&self) -> Result<Settings, SettingsError> {
        let file = self.read_file()?;
        let home = Home::new(absolute(self.home.clone().or(file.home), DEFAULT_HOME)?);
        let cache_size = first_given(&self.cache_size, file.cache_size.map(file::Size::into_text));
        let backlog_size = first_given(&self.backlog_size, file.backlog_size.map(file::Size::into_text));
        let stall_seconds = self.stall_seconds.or(file.stall_seconds).unwrap_or(DEFAULT_STALL_SECONDS);
        Ok(Settings {
            store: first_given(&self.store, file.store)
                .unwrap_or_else(|| format!("file://{}", home.default_store().display())),
            cache_size: cache_size.map_or(Ok(DEFAULT_CACHE_SIZE), parse_cache_size)?,
            backlog_size: backlog_size.map_or(Ok(DEFAULT_BACKLOG_SIZE), parse_backlog_size)?,
            front_end: self.front_end.or(file.front_end).unwrap_or_default(),
            stall_limit: Duration::from_secs(stall_seconds),
            log_format: self.log_format.or(file.log_format).unwrap_or_default(),
            home,
        })
    }

    fn read_file(&self) -> Result<file::Values, SettingsError> {
        file::read(self.config.as_deref())
    }
}

impl ServerArgs {
    pub fn resolve(&self, shared: &SettingsArgs) -> Result<ServerSettings, SettingsError> {
        let file = shared.read_file()?;
        let vmm = self.vmm.or(file.vmm).unwrap_or_default();
        let guest = self.guest.resolve(file.clone(), vmm)?;
        let serving = self.serving.resolve(file.clone())?;
        let containment = self.containment.resolve(file.clone())?;
        let membership = self.member.resolve(file.clone())?;
        let address = first_given(&self.api_addr, file.api_addr).unwrap_or_else(|| DEFAULT_API_ADDR.into());
        let memory_limit = first_given(&self.memory_limit, file.memory_limit.map(file::Size::into_text));
        let gc_interval = first_given(&self.gc_interval, file.gc_interval).map(|text| parse_duration(&text));
        Ok(ServerSettings {
            api_addr: parse_address(address)?,
            api_key: first_given(&self.api_key, file.api_key),
            metrics_addr: optional_address(&self.metrics_addr, file.metrics_addr)?,
            vmm,
            guest,
            start_limit: Duration::from_secs(
                self.start_seconds.or(file.start_seconds).unwrap_or(DEFAULT_START_SECONDS),
            ),
            park_seconds: self.park_seconds.or(file.park_seconds).filter(|&seconds| seconds > 0),
            memory_limit: memory_limit.map(parse_memory_limit).transpose()?,
            gc_interval: gc_interval
                .transpose()
                .map_err(SettingsError::GcInterval)?
                .filter(|it| !it.is_zero()),
            assets: absolute(self.assets.clone().or(file.assets), DEFAULT_ASSETS)?,
            serving,
            containment,
            membership,
        })
    }
}

impl Settings {
    /// A command for another aenv program, installed beside this one, that runs with these settings.
    pub fn command(&self, program: &str) -> io::Result<Command> {
        let mut command = Command::new(sibling_program(program)?);
        command
            // Every value is given, so the child needs no file, nor the right to read one.
            .env("AENV_CONFIG", "/dev/null")
            .env("AENV_HOME", self.home.root())
            .env("AENV_STORE", &self.store)
            .env("AENV_CACHE_SIZE", format!("{}B", self.cache_size))
            .env("AENV_BACKLOG_SIZE", format!("{}B", self.backlog_size))
            .env("AENV_STALL_SECONDS", self.stall_limit.as_secs().to_string())
            .env("AENV_FRONT_END", format!("{:?}", self.front_end).to_lowercase())
            .env("AENV_LOG_FORMAT", format!("{:?}", self.log_format).to_lowercase())
            .env_remove("AENV_API_KEY")
            // Only a server takes part in a cluster.
            .env_remove("AENV_ETCD")
            .env_remove("AENV_SCHEDULERS")
            .env_remove("AENV_CLUSTER_SECRET");
        Ok(command)
    }
}

/// The path of another aenv program. They are always installed in one folder.
pub fn sibling_program(name: &str) -> io::Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    if path.is_file() {
        return Ok(path);
    }
    let message = format!("{} is missing; all of aenv's programs must be in one folder", path.display());
    Err(io::Error::new(io::ErrorKind::NotFound, message))
}

/// Lets the group write what this process creates. A folder store is shared through its group, between
/// daemons that run as root and users who import without it.
pub fn share_files_with_group() {
    umask(Mode::S_IWOTH);
}

/// An empty value, as `export NAME=` leaves, counts as not given.
fn first_given(flag: &Option<String>, file: Option<String>) -> Option<String> {
    flag.iter().chain(&file).map(|value| value.trim()).find(|value| !value.is_empty()).map(str::to_owned)
}

fn parse_address(text: String) -> Result<SocketAddr, SettingsError> {
    let resolved = text.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    resolved.ok_or(SettingsError::ApiAddr(text))
}

fn optional_address(
    flag: &Option<String>,
    file: Option<String>,
) -> Result<Option<SocketAddr>, SettingsError> {
    first_given(flag, file).map(parse_address).transpose()
}

fn invalid(flag: &'static str, reason: impl Into<String>) -> SettingsError {
    SettingsError::Value { flag, reason: reason.into() }
}

/// Absolute, since other programs are told some of them.
fn path(flag: &Option<PathBuf>, file: Option<PathBuf>) -> Result<Option<PathBuf>, SettingsError> {
    flag.clone().or(file).map(|path| absolute(Some(path), "")).transpose()
}

fn absolute(path: Option<PathBuf>, default: &str) -> Result<PathBuf, SettingsError> {
    let path = path.unwrap_or_else(|| default.into());
    std::path::absolute(&path).map_err(|source| SettingsError::Path { path, source })
}

/// Bytes a second, written as a size with or without `/s`.
pub fn parse_rate(text: &str) -> Result<std::num::NonZeroU64, String> {
    let size = text.strip_suffix("/s").unwrap_or(text).parse::<ByteSize>().ok();
    let rate = size.and_then(|ByteSize(bytes)| bytes.try_into().ok().filter(|_| bytes >= 1000));
    rate.ok_or_else(|| format!("{text:?} is not a rate of at least 1KB a second, such as 50MiB"))
}

pub fn parse_cache_size(text: String) -> Result<u64, SettingsError> {
    match text.parse::<ByteSize>() {
        Ok(ByteSize(size)) if size >= MIN_CACHE_SIZE => Ok(size),
        Ok(_) => Err(SettingsError::CacheTooSmall(text)),
        Err(_) => Err(SettingsError::CacheSize(text)),
    }
}

fn parse_backlog_size(text: String) -> Result<u64, SettingsError> {
    text.parse().map(|ByteSize(size)| size).map_err(|_| SettingsError::BacklogSize(text))
}

fn parse_memory_limit(text: String) -> Result<u64, SettingsError> {
    match text.parse::<ByteSize>() {
        Ok(ByteSize(size)) if size >= MIN_MEMORY_LIMIT => Ok(size),
        _ => Err(SettingsError::MemoryLimit(text)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_file(bytes: &[u8], args: SettingsArgs) -> Result<Settings, SettingsError> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("config.toml");
        std::fs::write(&path, bytes).unwrap();
        SettingsArgs { config: Some(path), ..args }.resolve()
    }

    #[test]
    fn a_flag_beats_the_file_and_the_file_beats_the_default() {
        let args =
            SettingsArgs { cache_size: Some("2TiB".into()), store: Some("".into()), ..Default::default() };
        let settings = with_file(b"home = '/srv/a'\ncache_size = '64MiB'\n", args).unwrap();
        assert_eq!(settings.cache_size, 2 << 40);
        assert_eq!(settings.store, "file:///srv/a/store");
    }

    #[test]
    fn a_file_saved_on_windows_is_read() {
        let text = "\u{feff}# mine\r\ncache_size = \"64 MiB\"\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16, b"# caf\xe9\ncache_size = 67108864"] {
            assert_eq!(with_file(bytes, SettingsArgs::default()).unwrap().cache_size, 64 << 20);
        }
    }

    #[test]
    fn bad_values_are_named() {
        for (text, cause) in [
            (&b"cash_size = '1GiB'"[..], "`cash_size`; the nearest is `cache_size`"),
            (b"cache_size = 'lots'", "lots"),
            (b"cache_size = '64'", "8MiB"),
            (b"front_end = 'nbd'", "nbd"),
            (b"home = '/caf\xe9'", "UTF-8"),
        ] {
            let message = with_file(text, SettingsArgs::default()).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
