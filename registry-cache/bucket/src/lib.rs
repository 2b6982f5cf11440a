//! Creates and checks the S3 bucket, and clears abandoned uploads from it.
//!
//! A crate of its own, so that blockd does not carry the AWS SDK; data goes through `object_store`.

mod uploads;

use std::time::Duration;

use aenv_registry_cache::{S3Access, describe};
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::types::{BucketLocationConstraint, CreateBucketConfiguration};

pub use uploads::clear_uploads;

const TIMEOUT: Duration = Duration::from_secs(15);
/// The one region in which S3 refuses to be told where a bucket goes.
const DEFAULT_REGION: &str = "us-east-1";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{server} refuses access to the bucket {bucket}; check the AWS credentials and the bucket's policy"
    )]
    Denied { server: String, bucket: String },
    #[error("the bucket {bucket} is in the region {region}; set AWS_REGION to that")]
    OtherRegion { bucket: String, region: String },
    #[error("cannot {action} the bucket {bucket} at {server}: {cause}")]
    Failed { action: &'static str, server: String, bucket: String, cause: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Existed,
    Created,
}

/// Checks that the bucket can be reached, and creates it if there is none.
pub async fn ensure(access: &S3Access) -> Result<Outcome, Error> {
    let (client, server, bucket) = (client(access), server(access), access.bucket.clone());

    let Err(error) = client.head_bucket().bucket(&bucket).send().await else { return Ok(Outcome::Existed) };
    let response = error.raw_response();
    let region = response.and_then(|response| response.headers().get("x-amz-bucket-region"));
    match (response.map(|response| response.status().as_u16()), region) {
        (Some(404), _) => {}
        (Some(403), _) => return Err(Error::Denied { server, bucket }),
        (Some(301 | 400), Some(region)) if region != access.region => {
            return Err(Error::OtherRegion { bucket, region: region.into() });
        }
        _ => return Err(Error::Failed { action: "reach", server, bucket, cause: describe(&error) }),
    }

    let place = (access.region != DEFAULT_REGION).then(|| {
        let region = BucketLocationConstraint::from(access.region.as_str());
        CreateBucketConfiguration::builder().location_constraint(region).build()
    });
    match client.create_bucket().bucket(&bucket).set_create_bucket_configuration(place).send().await {
        Ok(_) => Ok(Outcome::Created),
        // Another node's setup was quicker.
        Err(error) if error.as_service_error().is_some_and(|e| e.is_bucket_already_owned_by_you()) => {
            Ok(Outcome::Existed)
        }
        Err(error) => Err(Error::Failed { action: "create", server, bucket, cause: describe(&error) }),
    }
}

fn client(access: &S3Access) -> aws_sdk_s3::Client {
    let mut config = aws_sdk_s3::config::Builder::from(&access.config)
        .force_path_style(access.endpoint.is_some())
        .timeout_config(TimeoutConfig::builder().operation_timeout(TIMEOUT).build());
    config.set_endpoint_url(access.endpoint.clone());
    aws_sdk_s3::Client::from_conf(config.build())
}

fn server(access: &S3Access) -> String {
    access.endpoint.clone().unwrap_or_else(|| "AWS".into())
}
