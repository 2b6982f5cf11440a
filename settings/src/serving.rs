//! The server's settings for what clients and guests can reach, and for what a create means.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::ValueEnum;
use serde::Deserialize;

use crate::{KeyPair, SettingsError, file, first_given, parse_address};

const DNS_PORT: u16 = 53;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TimeoutChoice {
    #[default]
    Kill,
    Pause,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Settings")]
pub struct ServingArgs {
    /// A guest's port is PORT-ID.DOMAIN [default: localhost, with the API's port]
    #[arg(long, global = true, env = "AENV_DOMAIN", value_name = "DOMAIN[:PORT]")]
    domain: Option<String>,
    /// Also serve everything here, over TLS
    #[arg(long, global = true, env = "AENV_TLS_ADDR", value_name = "HOST:PORT")]
    tls_addr: Option<String>,
    /// A certificate for *.DOMAIN with its chain, in PEM. A renewed one is taken up within a minute
    #[arg(long, global = true, env = "AENV_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, global = true, env = "AENV_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Guests' way out: host, none, or the path of a network namespace [default: host, if that works]
    #[arg(long, global = true, env = "AENV_UPLINK", value_name = "WAY")]
    uplink: Option<String>,
    /// Private ranges and addresses of this node that guests may reach
    #[arg(
        long,
        global = true,
        env = "AENV_OPEN_NETWORKS",
        value_name = "CIDR[:PORT],…",
        value_delimiter = ','
    )]
    open_networks: Vec<String>,
    /// Who answers guests' DNS questions [default: as in /etc/resolv.conf]
    #[arg(long, global = true, env = "AENV_DNS", value_name = "IP[:PORT],…", value_delimiter = ',')]
    dns: Vec<String>,
    /// Import only from these, and from them on first use; * is all [default: any, but only when asked]
    #[arg(long, global = true, env = "AENV_REGISTRIES", value_name = "HOST[/PATH],…", value_delimiter = ',')]
    registries: Vec<String>,
    /// A metadata key whose value, if a create has it, is started in place of the template
    #[arg(long, global = true, env = "AENV_IMAGE_KEY", value_name = "KEY")]
    image_key: Option<String>,
    /// A metadata key whose value, if a create has it, is one of --sizes
    #[arg(long, global = true, env = "AENV_SIZE_KEY", value_name = "KEY")]
    size_key: Option<String>,
    /// Named sizes, such as md=2:4GiB,lg=4:8GiB:32GiB
    #[arg(
        long,
        global = true,
        env = "AENV_SIZES",
        value_name = "NAME=CPUS:MEMORY[:DISK],…",
        value_delimiter = ','
    )]
    sizes: Vec<String>,
    /// What becomes of a sandbox at its timeout, unless its create says [default: kill]
    #[arg(long, global = true, env = "AENV_ON_TIMEOUT")]
    on_timeout: Option<TimeoutChoice>,
    /// Give built templates neither the account `user` nor sudo, curl, git and CA certificates [default: false]
    #[arg(long, global = true, env = "AENV_BARE_BUILDS", value_name = "BOOL")]
    bare_builds: Option<bool>,
}

#[derive(Clone)]
pub struct Serving {
    pub domain: Option<String>,
    pub tls: Option<Tls>,
    /// `None` if nobody chose.
    pub uplink: Option<UplinkChoice>,
    pub open_networks: Vec<String>,
    pub dns: Vec<SocketAddr>,
    pub registries: Vec<String>,
    pub image_key: Option<String>,
    pub size_key: Option<String>,
    pub sizes: BTreeMap<String, NamedSize>,
    pub on_timeout: TimeoutChoice,
    pub bare_builds: bool,
}

#[derive(Clone)]
pub struct Tls {
    pub address: SocketAddr,
    pub pair: KeyPair,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UplinkChoice {
    Host,
    None,
    Namespace(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NamedSize {
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: Option<u32>,
}

impl ServingArgs {
    pub(crate) fn resolve(&self, file: file::Values) -> Result<Serving, SettingsError> {
        let domain = first_given(&self.domain, file.domain).map(parse_domain).transpose()?;
        let files = (self.tls_cert.clone().or(file.tls_cert), self.tls_key.clone().or(file.tls_key));
        let tls = match (first_given(&self.tls_addr, file.tls_addr), files) {
            (None, (None, None)) => None,
            (Some(address), (Some(certificate), Some(key))) if domain.is_some() => {
                Some(Tls { address: parse_address(address)?, pair: KeyPair { certificate, key } })
            }
            _ => return Err(SettingsError::PartOfTls),
        };
        let (size_key, sizes) = (first_given(&self.size_key, file.size_key), list(&self.sizes, file.sizes));
        if size_key.is_some() && sizes.is_empty() {
            return Err(SettingsError::NoSizes);
        }
        Ok(Serving {
            domain,
            tls,
            uplink: first_given(&self.uplink, file.uplink).map(parse_uplink).transpose()?,
            open_networks: list(&self.open_networks, file.open_networks),
            dns: list(&self.dns, file.dns).into_iter().map(parse_resolver).collect::<Result<_, _>>()?,
            registries: list(&self.registries, file.registries),
            image_key: first_given(&self.image_key, file.image_key),
            size_key,
            sizes: sizes.into_iter().map(parse_size).collect::<Result<_, _>>()?,
            on_timeout: self.on_timeout.or(file.on_timeout).unwrap_or_default(),
            bare_builds: self.bare_builds.or(file.bare_builds).unwrap_or_default(),
        })
    }
}

pub(crate) fn list(flag: &[String], file: Option<Vec<String>>) -> Vec<String> {
    let tidy = |items: &[String]| -> Vec<_> {
        items.iter().map(|item| item.trim().to_owned()).filter(|item| !item.is_empty()).collect()
    };
    Some(tidy(flag)).filter(|items| !items.is_empty()).unwrap_or_else(|| tidy(&file.unwrap_or_default()))
}

fn parse_domain(text: String) -> Result<String, SettingsError> {
    let (name, port) = text.split_once(':').unwrap_or((&text, "443"));
    let is_label = |it: &str| !it.is_empty() && it.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    if name.split('.').all(is_label) && port.parse::<u16>().is_ok() {
        Ok(text.to_lowercase())
    } else {
        Err(SettingsError::Domain(text))
    }
}

fn parse_uplink(text: String) -> Result<UplinkChoice, SettingsError> {
    match &*text {
        "host" => Ok(UplinkChoice::Host),
        "none" => Ok(UplinkChoice::None),
        path if path.starts_with('/') => Ok(UplinkChoice::Namespace(text.into())),
        _ => Err(SettingsError::Uplink(text)),
    }
}

fn parse_resolver(text: String) -> Result<SocketAddr, SettingsError> {
    let bare = text.parse::<IpAddr>().map(|address| (address, DNS_PORT).into());
    bare.or_else(|_| text.parse()).map_err(|_| SettingsError::Resolver(text))
}

fn parse_size(text: String) -> Result<(String, NamedSize), SettingsError> {
    let mib =
        |size: &str| u32::try_from(size.trim().parse::<ByteSize>().ok()?.0 >> 20).ok().filter(|&it| it > 0);
    let parse = || {
        let (name, size) = text.split_once('=')?;
        let (cpus, memory, disk_mib) = match size.split(':').collect::<Vec<_>>()[..] {
            [cpus, memory] => (cpus, memory, None),
            [cpus, memory, disk] => (cpus, memory, Some(mib(disk)?)),
            _ => return None,
        };
        Some((
            name.trim().into(),
            NamedSize { cpus: cpus.trim().parse().ok()?, memory_mib: mib(memory)?, disk_mib },
        ))
    };
    parse().ok_or_else(|| SettingsError::NamedSize(text.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from_file(text: &str) -> Result<Serving, SettingsError> {
        ServingArgs::default().resolve(file::parse(text.as_bytes(), "/etc/a.toml".as_ref())?)
    }

    #[test]
    fn lists_and_sizes_are_read() {
        let serving =
            from_file("sizes = ['lg = 4:8GiB:32 GiB']\ndns = ['::1', ' 10.0.0.1:5353', '']").unwrap();
        assert_eq!(serving.sizes["lg"], NamedSize { cpus: 4, memory_mib: 8192, disk_mib: Some(32768) });
        assert_eq!(serving.dns, ["[::1]:53".parse().unwrap(), "10.0.0.1:5353".parse().unwrap()]);
    }

    #[test]
    fn bad_values_are_named() {
        for (text, cause) in [
            ("sizes = ['md=2:4096']", "md=2:4096"),
            ("size_key = 'size'", "--sizes"),
            ("domain = 'https://a.example'", "https://a.example"),
            ("tls_addr = '127.0.0.1:443'", "--tls-cert"),
            ("uplink = 'eth0'", "eth0"),
            ("dns = ['dns.example']", "dns.example"),
        ] {
            let message = from_file(text).err().unwrap().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
