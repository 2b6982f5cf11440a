//! From a layer's blob to its tar: decompression and digests, on a thread beside the conversion.
//!
//! Nothing read here can be trusted until the end, when the digests are known. So the consumer's result is
//! held back until then, and a wrong digest is reported in place of whatever confusion it caused.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use flate2::bufread::GzDecoder;
use liblzma::stream::{CONCATENATED, Stream};

use crate::digest::{Hasher, Hashing};
use crate::source::{Layer, check_blob};
use crate::{ArchiveError, Error, LayerError, Result};

const PIECE_SIZE: usize = 256 << 10;
const PIECES_AHEAD: usize = 16;
const MAGIC_SIZE: usize = 10;
/// Twice what `xz -9` needs, and what zstd allows by default.
const MAX_XZ_MEMORY: u64 = 128 << 20;

type Sender = SyncSender<io::Result<Vec<u8>>>;

/// Runs `consume` on the layer's tar, and returns its result only if the layer was what it claimed to be.
/// To succeed, `consume` must read to the end.
pub(crate) fn with_tar<T>(layer: &Layer, consume: impl FnOnce(&mut dyn Read) -> Result<T>) -> Result<T> {
    let Some(descriptor) = &layer.descriptor else { return pipe(layer, &mut (layer.open)()?, consume) };
    // One byte more than is declared, so that a blob that is too long is noticed without being read whole.
    let blob = (layer.open)()?.take(descriptor.size().saturating_add(1));
    let mut blob = Hashing::new(blob, Hasher::like(descriptor.digest())?);
    let consumed = pipe(layer, &mut blob, consume);
    if consumed.as_ref().is_err_and(|error| !may_be_damage(error)) {
        return consumed;
    }
    io::copy(&mut blob, &mut io::sink())
        .map_err(|source| Error::Read { what: layer.label.clone(), source })?;
    check_blob("a layer", descriptor, blob).and(consumed)
}

/// Whether it is worth fetching the rest of the blob to see if its digest explains the error. A limit or a
/// bad entry comes from a header whose checksum was right.
fn may_be_damage(error: &Error) -> bool {
    match error {
        Error::Layer { source: LayerError::Archive(error), .. } => {
            !matches!(error, ArchiveError::TooLarge(_) | ArchiveError::TooManyEntries)
        }
        Error::Layer { .. } => false,
        _ => true,
    }
}

fn pipe<T>(
    layer: &Layer,
    blob: &mut (dyn Read + Send),
    consume: impl FnOnce(&mut dyn Read) -> Result<T>,
) -> Result<T> {
    let (sender, pieces) = sync_channel(PIECES_AHEAD);
    std::thread::scope(|scope| {
        let producer = scope.spawn(move || send_tar(layer, blob, sender));
        let consumed = consume(&mut Pieces { pieces, current: Cursor::default() });
        producer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(consumed)
    })
}

/// Errors in reading go to the consumer, which knows where in the tar it is. If the consumer has given up,
/// it has an error of its own to report.
fn send_tar(layer: &Layer, blob: impl Read, sender: Sender) -> Result<()> {
    let tar = decompress(blob).map_err(|source| Error::Read { what: layer.label.clone(), source })?;
    let mut tar = Hashing::new(tar, Hasher::like(&layer.diff_id)?);
    loop {
        let mut piece = Vec::with_capacity(PIECE_SIZE);
        let piece = match tar.by_ref().take(PIECE_SIZE as u64).read_to_end(&mut piece) {
            Ok(0) => return Ok(tar.hasher.verify("a layer's uncompressed tar", &layer.diff_id)?),
            result => result.map(|_| piece),
        };
        let failed = piece.is_err();
        if sender.send(piece).is_err() || failed {
            return Ok(());
        }
    }
}

enum Compression {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

/// Goes by the first bytes, because media types and file names are often wrong.
fn compression(magic: &[u8]) -> Option<Compression> {
    Some(match magic {
        [0x1f, 0x8b, ..] => Compression::Gzip,
        // A frame, or a skippable frame
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Compression::Xz,
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => Compression::Bzip2,
        _ => return None,
    })
}

pub(crate) fn is_compressed(file: &File) -> io::Result<bool> {
    let mut magic = [0; MAGIC_SIZE];
    let count = file.read_at(&mut magic, 0)?;
    Ok(compression(&magic[..count]).is_some())
}

pub(crate) fn decompress<'a>(mut blob: impl Read + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    let mut magic = Vec::new();
    blob.by_ref().take(MAGIC_SIZE as u64).read_to_end(&mut magic)?;
    let compression = compression(&magic);
    let input = BufReader::with_capacity(PIECE_SIZE, Cursor::new(magic).chain(blob));
    let decoder: Box<dyn Read> = match compression {
        None => return Ok(Box::new(input)),
        Some(Compression::Gzip) => Box::new(Gzip(Some(GzDecoder::new(input)))),
        Some(Compression::Zstd) => Box::new(zstd::Decoder::with_buffer(input)?),
        Some(Compression::Bzip2) => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
        Some(Compression::Xz) => {
            let stream = Stream::new_stream_decoder(MAX_XZ_MEMORY, CONCATENATED)?;
            Box::new(liblzma::bufread::XzDecoder::new_stream(input, stream))
        }
    };
    Ok(Box::new(BufReader::with_capacity(PIECE_SIZE, decoder)))
}

/// Any number of gzip members. Zeros may follow one, as bsdtar leaves when it writes to a pipe.
struct Gzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            let more = skip_zeros(member.get_mut())?;
            self.0 = self.0.take().filter(|_| more).map(|member| GzDecoder::new(member.into_inner()));
        }
        Ok(0)
    }
}

/// Whether anything comes after them.
fn skip_zeros(input: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let ahead = input.fill_buf()?;
        match ahead.iter().take_while(|&&byte| byte == 0).count() {
            0 => return Ok(!ahead.is_empty()),
            zeros => input.consume(zeros),
        }
    }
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
