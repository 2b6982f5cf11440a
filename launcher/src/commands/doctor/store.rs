//! The check of the store: that it answers, takes writes, honours their conditions, and has been set up.

use aenv_registry_cache::{Catalogue, S3Access, Store, StoreUrl};
use aenv_settings::Settings;

use super::system::{Distribution, set_clock};
use super::{Finding, SETUP, quoted};

/// Also returns how far this host's clock is ahead of an S3 server's.
pub async fn check(settings: &Settings) -> (Finding, Option<i64>) {
    let url = match settings.store.parse() {
        Ok(StoreUrl::Folder(path)) if path.try_exists().is_ok_and(|exists| !exists) => {
            return (Finding::failed(format!("there is no {}", path.display())).mend(SETUP), None);
        }
        Ok(url) => url,
        Err(error) => return (Finding::of_error(error).mend("export AENV_STORE=s3://BUCKET/PREFIX"), None),
    };
    match try_out(&settings.store, &url).await {
        Ok(found) => found,
        Err(error) => (with_remedy(Finding::of_error(error), &url).await, None),
    }
}

async fn try_out(name: &str, url: &StoreUrl) -> anyhow::Result<(Finding, Option<i64>)> {
    let store = Store::open(name).await?;
    store.check().await?;
    store.check_conditions().await?;
    let seconds_ahead = match url {
        StoreUrl::S3 { .. } => Some(store.seconds_ahead().await?),
        StoreUrl::Folder(_) => None,
    };
    let finding = match Catalogue::new(store).name(&"base".parse()?).await? {
        Some(_) => {
            Finding::ok(format!("{name} takes reads and conditional writes, and has the template `base`"))
        }
        None => Finding::limited(format!("{name} has no template `base`")).mend(SETUP),
    };
    Ok((finding, seconds_ahead))
}

/// S3's own codes come through only as text.
async fn with_remedy(finding: Finding, url: &StoreUrl) -> Finding {
    let says = |words: &[&str]| words.iter().any(|word| finding.detail.contains(word));
    let command = match url {
        StoreUrl::Folder(path) if says(&["Read-only"]) => {
            format!("mount -o remount,rw \"$(findmnt -no TARGET -T {})\"", quoted(path.display()))
        }
        StoreUrl::Folder(_) => SETUP.into(),
        _ if says(&["NoSuchBucket"]) => SETUP.into(),
        _ if says(&["RequestTimeTooSkewed"]) => set_clock(&Distribution::of_host()),
        _ if says(&["no AWS credentials", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "AccessDenied"]) => {
            "export AWS_ACCESS_KEY_ID=ID AWS_SECRET_ACCESS_KEY=SECRET  # that may list, read, write and delete".into()
        }
        _ if says(&["PermanentRedirect", "AuthorizationHeaderMalformed", "redirect"]) => {
            "export AWS_REGION=REGION  # the bucket's".into()
        }
        StoreUrl::S3 { bucket, .. } => {
            let S3Access { endpoint, region, .. } = S3Access::load(bucket.clone()).await;
            let endpoint = endpoint.unwrap_or_else(|| format!("AWS in {region}"));
            format!("export AWS_ENDPOINT_URL=URL  # if the server is not {endpoint}")
        }
    };
    finding.mend(command)
}
