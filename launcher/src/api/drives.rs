//! A sandbox's drives beyond its root, as clients write and read them.

use std::ops::RangeInclusive;
use std::path::{Component, Path, PathBuf};

use aenv_registry_cache::Drive;
use aenv_registry_cache::Error::UnknownName;
use aenv_vmm::MAX_DRIVES;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Api;
use super::create::{Naming, USUAL_DISK_BYTES, import};
use super::error::ApiError;
use super::requests::within;
use crate::error::Error;
use crate::imports::Import;
use crate::sandbox::{DriveWish, Template, disk_limit};

/// What the importer can make.
const DISK_MIB: RangeInclusive<u32> = 64..=4 << 20;
/// With a size in MiB for its tag, this names an empty filesystem. It is made when it is first needed.
const EMPTY: &str = "aenv/empty";
const MAX_ID: usize = 64;
const MAX_PATH: usize = 1024;

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AttachedDrive {
    /// Letters, digits, `_` and `-`.
    #[serde(rename = "driveID")]
    drive_id: String,
    /// If there is none, the drive is empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<DriveSource>,
    /// By default, true unless the drive is empty. Writes never reach the source.
    read_only: Option<bool>,
    /// By default `/mnt/` and its ID.
    mount_path: Option<String>,
    /// The folder of the source to show, in place of its root.
    #[serde(skip_serializing_if = "Option::is_none")]
    sub_path: Option<String>,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: Option<u32>,
}

#[derive(Deserialize, Serialize, ToSchema)]
struct DriveSource {
    /// Any image, template or snapshot. Its root disk is used.
    #[serde(alias = "snapshot", alias = "snapshotID", alias = "templateID")]
    image: String,
}

impl From<&Drive> for AttachedDrive {
    fn from(drive: &Drive) -> Self {
        Self {
            drive_id: drive.id.clone(),
            source: None,
            read_only: Some(drive.read_only),
            mount_path: Some(drive.mount_path.clone()),
            sub_path: drive.sub_path.clone(),
            disk_size_mb: (drive.limit.unwrap_or(drive.size) >> 20).try_into().ok(),
        }
    }
}

pub fn disk_bytes(mib: Option<u32>) -> Result<Option<u64>, ApiError> {
    Ok(within("diskSizeMB", mib, DISK_MIB)?.map(|mib| u64::from(mib) << 20))
}

/// Checks them all before it imports any.
pub async fn resolve(
    api: &Api,
    asked: Vec<AttachedDrive>,
    naming: Naming,
) -> Result<Vec<DriveWish>, ApiError> {
    if asked.len() >= MAX_DRIVES {
        return Err(ApiError::invalid(format!(
            "a sandbox can have {} drives besides its root",
            MAX_DRIVES - 1
        )));
    }
    let checked = asked.into_iter().map(AttachedDrive::checked).collect::<Result<Vec<_>, _>>()?;
    let wishes = checked.into_iter().map(async |(source, mut drive)| {
        let template = find(api, source.as_deref(), drive.limit, naming).await?;
        let name = source.as_deref().unwrap_or(EMPTY);
        template.require_whole_disk(name)?;
        drive.size = template.disk_size;
        let limit = drive.limit.map(|wanted| disk_limit(name, drive.size, wanted)).transpose()?;
        drive.limit = limit.filter(|&limit| limit < drive.size && !drive.read_only);
        Ok::<_, Error>(DriveWish { source: template.id, drive })
    });
    Ok(futures::future::try_join_all(wishes).await?)
}

async fn find(
    api: &Api,
    source: Option<&str>,
    bytes: Option<u64>,
    naming: Naming,
) -> Result<Template, Error> {
    let size = bytes.unwrap_or(USUAL_DISK_BYTES);
    let name = source.map_or_else(|| format!("{EMPTY}:{}", size >> 20), String::from);
    match api.sandboxes.template(&name).await {
        Err(Error::Catalogue(UnknownName(_))) if source.is_some() => {
            import(api, &name, naming, bytes).await?
        }
        Err(Error::Catalogue(UnknownName(_))) => {
            let empty = Import { name: Some(name.clone()), disk_size: Some(size), ..Import::default() };
            api.imports.start(empty)?.outcome().await?;
        }
        found => return found,
    }
    api.sandboxes.template(&name).await
}

impl AttachedDrive {
    /// Its source, and all else but its size.
    fn checked(self) -> Result<(Option<String>, Drive), ApiError> {
        let id = self.drive_id;
        let is_fit = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        if !(1..=MAX_ID).contains(&id.len()) || !id.bytes().all(is_fit) {
            return Err(ApiError::invalid(format!(
                "the driveID {id:?} is not 1 to {MAX_ID} letters, digits, _ and -"
            )));
        }
        let asked = self.mount_path.unwrap_or_else(|| format!("/mnt/{id}"));
        let is_free = |path: &PathBuf| !["dev", "proc", "sys"].iter().any(|taken| path.starts_with(taken));
        let below_root = relative(&asked).filter(|path| asked.starts_with('/') && path.file_name().is_some());
        let mount_path = below_root.filter(is_free).ok_or_else(|| {
            ApiError::invalid(format!(
                "the mountPath {asked:?} is not an absolute path below /, outside /dev, /proc and /sys"
            ))
        })?;
        let sub_path = self.sub_path.map(|asked| {
            relative(&asked).ok_or_else(|| {
                ApiError::invalid(format!("the subPath {asked:?} is not a path inside the drive"))
            })
        });
        let drive = Drive {
            id,
            size: 0,
            limit: disk_bytes(self.disk_size_mb)?,
            mount_path: format!("/{}", mount_path.display()),
            sub_path: sub_path
                .transpose()?
                .map(|path| path.display().to_string())
                .filter(|path| !path.is_empty()),
            read_only: self.read_only.unwrap_or(self.source.is_some()),
        };
        Ok((self.source.map(|source| source.image), drive))
    }
}

/// Without its root and its spare dots and slashes. `None` if it has `..`.
fn relative(path: &str) -> Option<PathBuf> {
    let parts = || Path::new(path).components();
    let is_fit =
        path.len() <= MAX_PATH && !path.contains('\0') && parts().all(|part| part != Component::ParentDir);
    is_fit.then(|| parts().filter(|part| matches!(part, Component::Normal(_))).collect())
}
