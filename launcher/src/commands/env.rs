//! `aenv-server env`: the variables that lead clients on this machine to the server.

use std::net::{Ipv4Addr, SocketAddr};

use aenv_settings::{ServerSettings, Settings};
use anyhow::Context;

use crate::key;

pub fn run(settings: &Settings, server: &ServerSettings, dev: bool) -> anyhow::Result<()> {
    let key = match &server.api_key {
        _ if dev => "any".into(),
        Some(key) => key.clone(),
        None => {
            crate::host::require_root("reading the API key")?;
            let (home, path) = (&settings.home, settings.home.api_key());
            let key = home.create_private(home.root()).and_then(|()| key::load_or_generate(&path));
            key.with_context(|| format!("cannot use {}", path.display()))?
        }
    };
    print!("{}", exports(server.api_addr, &key));
    Ok(())
}

fn exports(mut address: SocketAddr, key: &str) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let (url, key) = (quoted(&format!("http://{address}")), quoted(key));
    format!(
        "export E2B_API_URL={url} E2B_SANDBOX_URL={url}\n\
         export E2B_API_KEY={key}\n\
         export AENV_URL={url} AENV_API_KEY={key}\n"
    )
}

/// As one word of a POSIX shell.
fn quoted(text: &str) -> String {
    if text.chars().all(|it| it.is_ascii_alphanumeric() || "_-.:/".contains(it)) {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_back_the_address_and_any_key() {
        let key = "it's $HOME; `id` \\";
        for (address, url) in [("0.0.0.0:80", "http://127.0.0.1:80"), ("[::1]:8000", "http://[::1]:8000")] {
            let script = exports(address.parse().unwrap(), key) + "printenv E2B_SANDBOX_URL AENV_API_KEY";
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{url}\n{key}\n"));
        }
    }
}
