//! Reading sealed layers from local files, as one disk.

use std::fs::File;
use std::future::ready;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use crate::{MergedIndex, ReadError, SealedLayer};

#[derive(Debug)]
pub struct LayerFile {
    file: File,
    layer: SealedLayer,
}

impl LayerFile {
    pub fn open(file: File) -> Result<Self, ReadError> {
        let fetch = |range| ready(read_range(&file, range).map_err(ReadError::from));
        let read = SealedLayer::read(file.metadata()?.len(), fetch);
        let Poll::Ready(layer) = pin!(read).poll(&mut Context::from_waker(Waker::noop())) else {
            unreachable!("it waits only for its fetches, and these are ready")
        };
        Ok(Self { file, layer: layer? })
    }

    pub fn layer(&self) -> &SealedLayer {
        &self.layer
    }
}

/// Layer files seen as one disk. Whatever no layer covers reads as zeros, at any offset.
#[derive(Debug)]
pub struct FileStack<'a> {
    files: &'a [LayerFile],
    index: MergedIndex,
}

impl<'a> FileStack<'a> {
    /// Lowest first.
    pub fn new(files: &'a [LayerFile]) -> Self {
        Self { files, index: MergedIndex::new(files.iter().map(|file| &file.layer.index)) }
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), ReadError> {
        buffer.fill(0);
        for extent in self.index.lookup(offset, offset + buffer.len() as u64) {
            let LayerFile { file, layer } = &self.files[extent.value.layer];
            let range = extent.value.position..extent.value.position + extent.length;
            let stored = read_range(file, layer.packing.stored_range(range.clone()))?;
            let data = layer.packing.unpack(range, &stored)?;
            buffer[(extent.start - offset) as usize..][..data.len()].copy_from_slice(&data);
        }
        Ok(())
    }
}

fn read_range(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
}
