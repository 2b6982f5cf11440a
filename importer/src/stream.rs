//! From a layer's blob to its tar: decompression and digests, on a thread beside the conversion.
//!
//! Nothing read here can be trusted until the end, when the digests are known. So the consumer's result is
//! held back until then, and a wrong digest is reported in place of whatever confusion it caused.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use crate::digest::{Hasher, Hashing};
use crate::source::{Layer, check_blob};
use crate::{Error, Result};

const PIECE_SIZE: usize = 256 << 10;
const PIECES_AHEAD: usize = 16;

/// Runs `consume` on the layer's tar, and returns its result only if the layer was what it claimed to be.
pub(crate) fn with_tar<T>(layer: &Layer, consume: impl FnOnce(&mut dyn Read) -> Result<T>) -> Result<T> {
    let (sender, pieces) = sync_channel(PIECES_AHEAD);
    std::thread::scope(|scope| {
        let producer = scope.spawn(move || produce(layer, sender));
        let mut tar = Pieces { pieces, current: Cursor::default() };
        let consumed = consume(&mut tar).and_then(|value| {
            // The digest covers what follows the tar's end marker too.
            io::copy(&mut tar, &mut io::sink())
                .map_err(|error| layer.error(crate::archive::Error::from(error)))?;
            Ok(value)
        });
        drop(tar);
        producer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        consumed
    })
}

fn produce(layer: &Layer, sender: SyncSender<io::Result<Vec<u8>>>) -> Result<()> {
    let Some(descriptor) = &layer.descriptor else { return send_tar(layer, (layer.open)()?, sender) };
    // One byte more than is declared, so that a blob that is too long is noticed without being read whole.
    let blob = (layer.open)()?.take(descriptor.size().saturating_add(1));
    let mut blob = Hashing::new(blob, Hasher::like(descriptor.digest())?);
    let sent = send_tar(layer, &mut blob, sender);
    io::copy(&mut blob, &mut io::sink())
        .map_err(|source| Error::Read { what: layer.label.clone(), source })?;
    check_blob("a layer", descriptor, blob).and(sent)
}

/// Errors in reading go to the consumer, which knows where in the tar it is. If the consumer has given up,
/// it has an error of its own to report.
fn send_tar(layer: &Layer, blob: impl Read, sender: SyncSender<io::Result<Vec<u8>>>) -> Result<()> {
    let tar = decompress(blob).map_err(|source| Error::Read { what: layer.label.clone(), source })?;
    let mut tar = Hashing::new(tar, Hasher::like(&layer.diff_id)?);
    loop {
        let mut piece = Vec::with_capacity(PIECE_SIZE);
        let piece = match tar.by_ref().take(PIECE_SIZE as u64).read_to_end(&mut piece) {
            Ok(0) => return tar.hasher.verify("a layer's uncompressed tar", &layer.diff_id),
            result => result.map(|_| piece),
        };
        let failed = piece.is_err();
        if sender.send(piece).is_err() || failed {
            return Ok(());
        }
    }
}

/// Goes by the first bytes, because media types and file names are often wrong.
pub(crate) fn decompress<'a>(mut blob: impl Read + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    let mut magic = Vec::new();
    blob.by_ref().take(10).read_to_end(&mut magic)?;
    let input = BufReader::with_capacity(PIECE_SIZE, Cursor::new(magic.clone()).chain(blob));
    let unsupported =
        |name| Err(io::Error::other(format!("{name} is not supported; use gzip, zstd or a plain tar")));
    let decoder: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        // A frame, or a skippable frame
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(input)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => return unsupported("xz"),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => return unsupported("bzip2"),
        _ => return Ok(Box::new(input)),
    };
    Ok(Box::new(BufReader::with_capacity(PIECE_SIZE, decoder)))
}

struct Pieces {
    pieces: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
}

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.fill_buf()?.is_empty()
            && let Ok(piece) = self.pieces.recv()
        {
            self.current = Cursor::new(piece?);
        }
        self.current.read(buffer)
    }
}
