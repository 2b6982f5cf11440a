//! Reaching S3: region, endpoint and credentials from AWS's standard chain.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use object_store::aws::{AmazonS3Builder, AwsCredential};
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, CredentialProvider, ObjectStore, RetryConfig};
use tokio::sync::Mutex;

use crate::describe;

/// Credentials are renewed this long before they expire; those that state no expiry, this often.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);

/// For long jobs. A retry keeps its signature, which S3 takes for 15 minutes, and its credentials.
pub(super) const PATIENCE: Duration = Duration::from_secs(240);

/// A bucket and how to reach it.
#[derive(Clone, Debug)]
pub struct S3Access {
    pub bucket: String,
    pub region: String,
    /// A server other than AWS's. Its buckets are addressed by path.
    pub endpoint: Option<String>,
    pub config: SdkConfig,
}

impl S3Access {
    pub async fn load(bucket: String) -> Self {
        // This fails only if a provider is installed already, which serves as well.
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds in a fraction of the time"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let http = aws_smithy_http_client::Builder::new().tls_provider(Provider::Rustls(CryptoMode::Ring));
        let config =
            aws_config::defaults(BehaviorVersion::latest()).http_client(http.build_https()).load().await;
        let region = config.region().cloned().unwrap_or(Region::from_static("us-east-1"));
        let config = config.into_builder().region(region.clone()).build();
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let endpoint = variable("AWS_ENDPOINT_URL_S3")
            .or_else(|| config.endpoint_url().map(str::to_owned))
            .or_else(|| variable("AWS_ENDPOINT"));
        Self { bucket, region: region.to_string(), endpoint, config }
    }

    /// Environment variables with which a process that cannot read ours gets the same access, for as long as
    /// the present credentials last.
    pub async fn variables(&self) -> Result<Vec<(&'static str, String)>, String> {
        let credentials = provide(&self.provider()?).await?;
        let variables = [
            ("AWS_REGION", Some(self.region.as_str())),
            ("AWS_ENDPOINT_URL", self.endpoint.as_deref()),
            ("AWS_ACCESS_KEY_ID", Some(credentials.access_key_id())),
            ("AWS_SECRET_ACCESS_KEY", Some(credentials.secret_access_key())),
            ("AWS_SESSION_TOKEN", credentials.session_token()),
        ];
        Ok(variables.into_iter().filter_map(|(name, value)| Some((name, value?.into()))).collect())
    }

    fn provider(&self) -> Result<SharedCredentialsProvider, String> {
        self.config.credentials_provider().ok_or_else(|| "there is no source of AWS credentials".into())
    }

    pub(super) fn objects(&self, prefix: &str, is_patient: bool) -> Result<Arc<dyn ObjectStore>, String> {
        let provider = self.provider()?;
        let client = ClientOptions::new()
            .with_allow_http(true)
            .with_connect_timeout(Duration::from_secs(3))
            .with_timeout(Duration::from_secs(120));
        // Short as a rule, so that a person hears of a dead store at once. blockd waits longer on a guest's behalf.
        let (max_retries, retry_timeout) =
            if is_patient { (50, PATIENCE) } else { (4, Duration::from_secs(5)) };
        let retry = RetryConfig { max_retries, retry_timeout, ..Default::default() };
        let builder = AmazonS3Builder::new()
            .with_bucket_name(&self.bucket)
            .with_region(&self.region)
            .with_client_options(client)
            .with_retry(retry)
            .with_disable_bulk_delete(true)
            .with_credentials(Arc::new(RenewedCredentials { provider, current: Mutex::default() }));
        let builder = match &self.endpoint {
            Some(endpoint) if reqwest::Url::parse(endpoint).is_ok_and(|url| url.has_host()) => {
                builder.with_endpoint(endpoint.trim_end_matches('/'))
            }
            Some(endpoint) => {
                return Err(format!("the endpoint {endpoint:?} is not an http:// or https:// URL"));
            }
            // AWS's certificate does not cover a bucket whose name has a dot.
            None => builder.with_virtual_hosted_style_request(!self.bucket.contains('.')),
        };
        Ok(Arc::new(PrefixStore::new(builder.build().map_err(|error| describe(&error))?, prefix)))
    }
}

async fn provide(provider: &SharedCredentialsProvider) -> Result<Credentials, String> {
    let advice = "no AWS credentials (set AWS_ACCESS_KEY_ID or AWS_PROFILE)";
    provider.provide_credentials().await.map_err(|error| format!("{advice}: {}", describe(&error)))
}

#[derive(Debug)]
struct RenewedCredentials {
    provider: SharedCredentialsProvider,
    current: Mutex<Option<(Arc<AwsCredential>, SystemTime)>>,
}

#[async_trait::async_trait]
impl CredentialProvider for RenewedCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        let now = SystemTime::now();
        if let Some((credential, _)) = current.as_ref().filter(|(_, renew_at)| now < *renew_at) {
            return Ok(credential.clone());
        }
        let fresh = provide(&self.provider).await;
        let fresh =
            fresh.map_err(|cause| object_store::Error::Generic { store: "S3", source: cause.into() })?;
        let credential = Arc::new(AwsCredential {
            key_id: fresh.access_key_id().into(),
            secret_key: fresh.secret_access_key().into(),
            token: fresh.session_token().map(Into::into),
        });
        let renew_at = fresh.expiry().map_or(now + RENEWAL_MARGIN, |expiry| expiry - RENEWAL_MARGIN);
        *current = Some((credential.clone(), renew_at.max(now + Duration::from_secs(10))));
        Ok(credential)
    }
}
