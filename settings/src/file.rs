//! The configuration file. Its keys are the flags' names, with underscores.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::{FrontEndChoice, LogFormat, SettingsError, TimeoutChoice, VmmChoice};

const DEFAULT_CONFIG: &str = "/etc/aenv/config.toml";

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Values {
    pub home: Option<PathBuf>,
    pub store: Option<String>,
    pub cache_size: Option<Size>,
    pub backlog_size: Option<Size>,
    pub front_end: Option<FrontEndChoice>,
    pub stall_seconds: Option<u64>,
    pub log_format: Option<LogFormat>,
    pub metrics_addr: Option<String>,
    pub api_addr: Option<String>,
    pub api_key: Option<String>,
    pub vmm: Option<VmmChoice>,
    pub pvm: Option<bool>,
    pub guest_kernel: Option<PathBuf>,
    pub guest_modules: Option<PathBuf>,
    pub firecracker_dir: Option<PathBuf>,
    pub start_seconds: Option<u64>,
    pub park_seconds: Option<u32>,
    pub memory_limit: Option<Size>,
    pub gc_interval: Option<String>,
    pub assets: Option<PathBuf>,
    pub domain: Option<String>,
    pub tls_addr: Option<String>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub uplink: Option<String>,
    pub open_networks: Option<Vec<String>>,
    pub dns: Option<Vec<String>>,
    pub registries: Option<Vec<String>>,
    pub image_key: Option<String>,
    pub size_key: Option<String>,
    pub sizes: Option<Vec<String>>,
    pub on_timeout: Option<TimeoutChoice>,
    pub bare_builds: Option<bool>,
    pub disk_rate: Option<Size>,
    pub disk_operations: Option<u32>,
    pub network_rate: Option<Size>,
    pub hang_seconds: Option<std::num::NonZeroU64>,
    pub keep_outcomes: Option<String>,
    pub etcd: Option<Vec<String>>,
    pub etcd_prefix: Option<String>,
    pub etcd_ca: Option<PathBuf>,
    pub etcd_cert: Option<PathBuf>,
    pub etcd_key: Option<PathBuf>,
    pub schedulers: Option<Vec<String>>,
    pub cluster_secret: Option<Texts>,
    pub cluster_ca: Option<PathBuf>,
    pub cluster_cert: Option<PathBuf>,
    pub cluster_key: Option<PathBuf>,
    pub lease_seconds: Option<u32>,
    pub cluster_addr: Option<String>,
    pub peer_addr: Option<String>,
    pub advertise: Option<String>,
    pub node_name: Option<String>,
    pub drain_seconds: Option<u32>,
    pub gateway_addr: Option<String>,
    pub gateway_metrics_addr: Option<String>,
    pub scheduler_addr: Option<String>,
    pub scheduler_metrics_addr: Option<String>,
    pub give_up_after: Option<String>,
}

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected a size, such as \"64MiB\"")]
pub enum Size {
    Bytes(u64),
    Text(String),
}

impl Size {
    pub fn into_text(self) -> String {
        match self {
            Self::Bytes(count) => count.to_string(),
            Self::Text(text) => text,
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected a text, or a list of them")]
pub enum Texts {
    One(String),
    Several(Vec<String>),
}

impl Texts {
    pub fn into_list(self) -> Vec<String> {
        match self {
            Self::One(text) => text.split(',').map(Into::into).collect(),
            Self::Several(texts) => texts,
        }
    }
}

/// The file that was named, or else the usual one if it exists.
pub fn read(named: Option<&Path>) -> Result<Values, SettingsError> {
    let path = named.unwrap_or(Path::new(DEFAULT_CONFIG));
    match std::fs::read(path) {
        Ok(bytes) => parse(&bytes, path),
        Err(error) if named.is_none() && error.kind() == std::io::ErrorKind::NotFound => {
            Ok(Values::default())
        }
        Err(source) => Err(SettingsError::Read { path: path.to_owned(), source }),
    }
}

pub fn parse(bytes: &[u8], path: &Path) -> Result<Values, SettingsError> {
    let invalid = |reason: String| SettingsError::Invalid { path: path.to_owned(), reason };
    let text = decode(bytes);
    let table: toml::Table = text.parse().map_err(|error| invalid(format!("{error}")))?;
    match crate::unknown_keys::complaints(&text)[..] {
        [] => {}
        [ref only] => return Err(invalid(only.clone())),
        ref several => return Err(invalid(format!("\n  {}", several.join("\n  ")))),
    }
    // A comment in another encoding does no harm, but a value would silently become another one.
    if let Some((key, _)) = table.iter().find(|(_, v)| v.as_str().is_some_and(|v| v.contains('\u{fffd}'))) {
        return Err(invalid(format!("the value of `{key}` is not UTF-8; save the file as UTF-8")));
    }
    let mut values: Values = table.try_into().map_err(|error| invalid(format!("{error}")))?;
    // The same file must mean the same paths, wherever a program is started.
    let Values {
        home,
        assets,
        guest_kernel,
        guest_modules,
        firecracker_dir,
        tls_cert,
        tls_key,
        etcd_ca,
        etcd_cert,
        etcd_key,
        cluster_ca,
        cluster_cert,
        cluster_key,
        ..
    } = &mut values;
    let certificates =
        [tls_cert, tls_key, etcd_ca, etcd_cert, etcd_key, cluster_ca, cluster_cert, cluster_key];
    for named in
        [home, assets, guest_kernel, guest_modules, firecracker_dir].into_iter().chain(certificates).flatten()
    {
        *named = path.with_file_name("").join(&*named);
    }
    Ok(values)
}

/// UTF-8, or UTF-16 with a byte-order mark as PowerShell writes it.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}
