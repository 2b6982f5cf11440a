//! TLS configurations, from files that may be renewed.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_settings::KeyPair;
use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::Error;

const RELOAD_INTERVAL: Duration = Duration::from_secs(60);

pub struct Renewed<T> {
    load: Box<dyn Fn() -> Result<T, Error> + Send + Sync>,
    latest: Mutex<(Arc<T>, Instant)>,
}

impl<T> Renewed<T> {
    pub fn new(load: impl Fn() -> Result<T, Error> + Send + Sync + 'static) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self { latest: Mutex::new((load()?.into(), Instant::now())), load: Box::new(load) }))
    }

    pub fn get(&self) -> Arc<T> {
        let (value, loaded_at) = &mut *self.latest.lock();
        if loaded_at.elapsed() > RELOAD_INTERVAL {
            *loaded_at = Instant::now();
            match (self.load)() {
                Ok(renewed) => *value = renewed.into(),
                Err(error) => tracing::warn!(%error, "the earlier certificate stays in use"),
            }
        }
        value.clone()
    }
}

pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
    rustls::crypto::ring::default_provider().into()
}

/// With an `authority`, clients must show a certificate that it signed.
pub fn server(pair: &KeyPair, authority: Option<&Path>) -> Result<ServerConfig, Error> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.expect("the provider has them");
    let builder = match authority {
        None => builder.with_no_client_auth(),
        Some(path) => {
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots(path)?.into(), provider()).build();
            builder.with_client_cert_verifier(verifier.map_err(unusable(pair, path))?)
        }
    };
    let (chain, key) = (certificates(&pair.certificate)?, private_key(&pair.key)?);
    let mut config = builder.with_single_cert(chain, key).map_err(unusable(pair, &pair.key))?;
    if authority.is_none() {
        config.alpn_protocols = vec![b"http/1.1".into()];
    }
    Ok(config)
}

pub fn client(pair: &KeyPair, authority: &Path) -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.expect("the provider has them").with_root_certificates(roots(authority)?);
    let (chain, key) = (certificates(&pair.certificate)?, private_key(&pair.key)?);
    builder.with_client_auth_cert(chain, key).map_err(unusable(pair, &pair.key))
}

fn unusable<E: std::error::Error + Send + Sync + 'static>(
    pair: &KeyPair,
    with: &Path,
) -> impl FnOnce(E) -> Error {
    |error| Error::Unusable { certificate: pair.certificate.clone(), with: with.into(), source: error.into() }
}

fn roots(path: &Path) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    match roots.add_parsable_certificates(certificates(path)?) {
        (0, _) => Err(Error::Lacks { path: path.into(), what: "sound certificate" }),
        _ => Ok(roots),
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&read(path)?).flatten().collect();
    if chain.is_empty() { Err(Error::Lacks { path: path.into(), what: "certificate" }) } else { Ok(chain) }
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, Error> {
    PrivateKeyDer::from_pem_slice(&read(path)?)
        .map_err(|_| Error::Lacks { path: path.into(), what: "unencrypted private key" })
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let bytes = std::fs::read(path).map_err(|source| Error::Read { path: path.into(), source })?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}
