//! Why a sealed layer cannot be read or written.

use std::io;

use crate::{IndexError, MAX_ENTRIES, MAX_LAYERS};

/// The bytes are not a layer that can be used.
#[derive(Clone, Debug, thiserror::Error, PartialEq, Eq)]
pub enum LayerError {
    #[error("it is not an overlaybd layer")]
    NotALayer,
    #[error("it has no LSMT trailer: it is cut short, or is a writable layer that was never sealed")]
    NotSealed,
    #[error("it is cut short")]
    Cut,
    #[error("its {0} is damaged")]
    Damaged(&'static str),
    #[error("its ZFile block {0} is damaged")]
    DamagedBlock(u64),
    #[error("it uses {0}, which is not supported")]
    Unsupported(&'static str),
    #[error("it has {found} {what}, and the limit is {limit}")]
    TooLarge { what: &'static str, found: u64, limit: u64 },
    #[error(transparent)]
    Index(#[from] IndexError),
}

/// The layers do not make a disk.
#[derive(Clone, Debug, thiserror::Error, PartialEq, Eq)]
pub enum StackError {
    #[error("there are {0} layers, and overlaybd stacks at most {MAX_LAYERS}")]
    TooDeep(usize),
    #[error("no layer gives the disk a size")]
    NoSize,
    #[error("layer {number} has entries beyond the end of the disk, which has {disk_size} bytes")]
    BeyondDisk { number: usize, disk_size: u64 },
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Layer(#[from] LayerError),
}

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{length} bytes at {offset} are not whole sectors of the disk that follow those written before")]
    OutOfPlace { offset: u64, length: u64 },
    #[error("the layer needs {0} index entries, and overlaybd reads at most {MAX_ENTRIES}")]
    TooManyEntries(u64),
}
