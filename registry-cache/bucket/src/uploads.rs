//! Multipart uploads that were never completed. S3 charges for their parts, and no listing of objects shows them.

use std::time::SystemTime;

use aenv_registry_cache::gc::Amount;
use aenv_registry_cache::{S3Access, describe};
use aws_sdk_s3::error::ProvideErrorMetadata;

use crate::{Error, client, server};

/// The only objects that are uploaded in parts.
const FOLDER: &str = "blobs/";

/// Finds the uploads under a store's prefix of which `is_abandoned`, given the key in the store and when it
/// was begun, says so. Unless it is a dry run, they are aborted.
pub async fn clear_uploads(
    access: &S3Access,
    prefix: &str,
    is_abandoned: impl Fn(&str, SystemTime) -> bool,
    dry_run: bool,
) -> Result<Amount, Error> {
    let (client, bucket) = (client(access), &access.bucket);
    let failed = |error: &dyn std::error::Error| Error::Failed {
        action: "clear abandoned uploads from",
        server: server(access),
        bucket: bucket.clone(),
        cause: describe(error),
    };
    let root = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
    // MinIO takes a prefix here for a whole key, so other servers than AWS's are asked for everything.
    let asked = access.endpoint.is_none().then(|| format!("{root}{FOLDER}"));
    let (mut cleared, mut after) = (Amount::default(), (None, None));
    loop {
        let list = client.list_multipart_uploads().bucket(bucket).set_prefix(asked.clone());
        let page = list.set_key_marker(after.0).set_upload_id_marker(after.1).send().await;
        let page = page.map_err(|error| failed(&error))?;
        for upload in page.uploads() {
            let begun = upload.initiated().and_then(|&at| at.try_into().ok());
            let (Some(key), Some(id), Some(begun)) = (upload.key(), upload.upload_id(), begun) else {
                continue;
            };
            if !key.strip_prefix(&root).is_some_and(|key| key.starts_with(FOLDER) && is_abandoned(key, begun))
            {
                continue;
            }
            let parts = client.list_parts().bucket(bucket).key(key).upload_id(id).into_paginator().items();
            // The size is only for the report.
            let parts = parts.send().try_collect().await.unwrap_or_default();
            if !dry_run {
                match client.abort_multipart_upload().bucket(bucket).key(key).upload_id(id).send().await {
                    Err(error) if error.code() == Some("NoSuchUpload") => continue,
                    aborted => aborted.map_err(|error| failed(&error))?,
                };
            }
            let bytes = parts.iter().filter_map(|part| part.size()).map(i64::unsigned_abs).sum();
            cleared += Amount { count: 1, bytes };
        }
        if page.is_truncated() != Some(true) {
            return Ok(cleared);
        }
        after = (page.next_key_marker, page.next_upload_id_marker);
    }
}
