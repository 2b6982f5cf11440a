//! Connecting to a guest's port, as its sandbox's terms say.

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use aenv_transport::provider;
use aenv_vmm::{AGENT_PORT, Connection, Guest};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use crate::sandbox::Network;

/// Long enough for a guest that is frozen for a capture.
const PATIENCE: Duration = Duration::from_secs(60);

pub async fn plain(guest: &Guest, network: &Network, port: u16) -> io::Result<Connection> {
    let may_tunnel = port != AGENT_PORT && !network.hides_loopback;
    let connect = async {
        match guest.connect(port).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused && may_tunnel => {
                guest.connect_loopback(port).await
            }
            outcome => outcome,
        }
    };
    timeout(PATIENCE, connect).await?
}

/// With TLS, if the port is said to speak it.
pub async fn for_http(
    guest: &Guest,
    network: &Network,
    port: u16,
) -> io::Result<Either<Connection, Box<TlsStream<Connection>>>> {
    static CONNECTOR: LazyLock<TlsConnector> = LazyLock::new(|| {
        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = builder.expect("the provider has them").dangerous();
        Arc::new(builder.with_custom_certificate_verifier(Arc::new(AnyCertificate)).with_no_client_auth())
            .into()
    });
    let connection = plain(guest, network, port).await?;
    if !network.tls_ports.contains(&port) {
        return Ok(Either::Left(connection));
    }
    let name = ServerName::try_from("localhost").expect("it is a name");
    Ok(Either::Right(timeout(PATIENCE, CONNECTOR.connect(name, connection)).await??.into()))
}

/// The link leads to one guest and nowhere else, so a certificate has nothing to prove.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
