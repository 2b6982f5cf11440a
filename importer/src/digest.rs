//! A reader or writer that computes the digest of all that passes through it.

use std::io::{self, Read, Write};

pub(crate) use aenv_oci::Hasher;

pub(crate) struct Hashing<T> {
    pub inner: T,
    pub hasher: Hasher,
    pub length: u64,
}

impl<T> Hashing<T> {
    pub fn new(inner: T, hasher: Hasher) -> Self {
        Self { inner, hasher, length: 0 }
    }

    fn update(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.length += bytes.len() as u64;
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).inspect(|&count| self.update(&buffer[..count]))
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect(|&count| self.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
