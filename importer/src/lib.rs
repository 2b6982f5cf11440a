//! OCI images to ext4 to layers, and back out.
//!
//! ```text
//! source ──▶ stream ──────────▶ archive ──▶ apply ──────▶ ext4 ──▶ convert ──▶ the store
//! layers     decompress, verify   entries     whiteouts     blocks    one layer
//! ```
//!
//! Each layer of an image becomes one layer of a disk, holding the blocks that it changed. Nothing is
//! unpacked or mounted, so an import needs no privileges, and its memory grows with the
//! number of files in a layer, not with their size.
//!
//! Every converted layer is remembered in the store under its chain ID, so an image costs only the layers
//! that no earlier import had. A layer is remembered only after its digests have been checked, and the
//! name is set last: an import that fails or is killed leaves no name.
//!
//! The way back, in `export`, reads the files from a disk, which a guest may have written, into one tar.
//! `diff` reads two such disks, and lists the files that differ.

mod apply;
mod archive;
mod convert;
mod diff;
mod digest;
mod error;
mod export;
mod ext4;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod import;
mod list;
pub mod overlaybd;
mod progress;
mod source;
mod stored_disk;
mod stream;

pub use apply::{EntryError, LayerError};
pub use archive::Error as ArchiveError;
pub use diff::{Aspect, Change, ChangeKind, Diff, DiffError, DiffOptions, FileType, diff};
pub use error::{Error, Result};
pub use export::{Destination, Exported, TreeError, TreeReport, export_oci, export_raw};
pub use ext4::read::Error as ReadError;
pub use ext4::{Error as FilesystemError, MAX_DISK_SIZE, MIN_DISK_SIZE};
pub use import::{DEFAULT_DISK_SIZE, ImportOptions, Imported, ImportedLayer, Importer, import};
pub use list::{Entry, Finished, Line, Outcome, list_words, parse_list};
pub use progress::{OnProgress, Progress};
pub use source::Source;

/// For files as large as an image. `/tmp` is often kept in memory.
fn scratch_dir() -> std::path::PathBuf {
    std::env::var_os("TMPDIR").filter(|dir| !dir.is_empty()).unwrap_or_else(|| "/var/tmp".into()).into()
}
