//! One ublk request, as file operations on the ring if everything that it needs is local.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use aenv_overlaybd::WritableLayer;
use aenv_snapshotter::{ReadStep, WriteGuard};
use io_uring::types::Fd;
use io_uring::{opcode, squeue};
use libublk::sys;
use nix::errno::Errno;

use super::queue::Queue;

/// io_uring hands every buffered write on ext4 to another thread, which costs more than a small write does. So those are
/// made on the ring's own thread, except while the host makes writers wait: that would hold up other guests.
#[derive(Default)]
pub struct Writer {
    defers_until: Option<Instant>,
}

impl Writer {
    const MOST_BYTES: usize = 64 << 10;
    const LONG: Duration = Duration::from_millis(10);
    /// For each unit of time that a write has taken, so that the ring waits for a hundredth of its time at most.
    const RESPITE: u32 = 100;

    /// `None` if it was not tried, and else whether it worked.
    fn write_now(&mut self, top: &WritableLayer, offset: u64, data: &[u8]) -> Option<bool> {
        let began = Instant::now();
        if data.len() > Self::MOST_BYTES || self.defers_until.is_some_and(|until| began < until) {
            return None;
        }
        let (written, took) = (top.write(offset, data), began.elapsed());
        self.defers_until = (took > Self::LONG).then(|| began + took * Self::RESPITE);
        Some(written.is_ok())
    }
}

/// Requests are used again, so that their buffers are.
#[derive(Default)]
pub struct Request {
    tag: u16,
    operation: u32,
    offset: u64,
    length: usize,
    data: Vec<u8>,
    /// The cache's slots, end to end in the order of `steps`, before they are checked.
    scratch: Vec<u8>,
    steps: Vec<ReadStep>,
    top: Option<WriteGuard>,
    /// File operations that have not completed, and the bytes that those and any failed ones have not moved.
    unfinished: usize,
    unmoved: usize,
}

/// What a request needs next.
pub enum Progress {
    /// Its file operations are in flight. Until they complete it must be neither dropped nor restarted.
    Waiting,
    /// [`Request::run_slowly`].
    Slow,
    /// To be ended with this result: a count of bytes, or a negated error number.
    Done(i32),
}

impl Request {
    /// Takes up the request under `tag`, and gives `submit` the file operations that it needs.
    pub fn start(
        &mut self,
        queue: &Queue,
        tag: u16,
        writer: &mut Writer,
        submit: impl FnMut(squeue::Entry),
    ) -> Progress {
        if queue.is_spare() {
            return Progress::Done(-libc::EIO);
        }
        if queue.has_backlog.load(Relaxed) {
            queue.device().note_left_over(None);
        }
        let descriptor = queue.request(tag);
        (self.tag, self.operation) = (tag, descriptor.op_flags & 0xff);
        (self.offset, self.length) = (descriptor.start_sector * 512, descriptor.nr_sectors as usize * 512);
        match self.operation {
            sys::UBLK_IO_OP_READ => self.start_read(queue, submit),
            sys::UBLK_IO_OP_WRITE => self.start_write(queue, writer, submit),
            sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES => Progress::Slow,
            sys::UBLK_IO_OP_FLUSH => Progress::Done(0),
            _ => Progress::Done(-libc::EOPNOTSUPP),
        }
    }

    /// Takes the result of one of its file operations.
    pub fn advance(&mut self, queue: &Queue, result: i32) -> Progress {
        self.unfinished -= 1;
        self.unmoved -= usize::try_from(result).unwrap_or(0);
        if self.unfinished > 0 { Progress::Waiting } else { self.finish(queue) }
    }

    /// The path that can wait for the store, and that decides what a failure means.
    pub async fn run_slowly(&mut self, queue: &Queue) -> i32 {
        let (device, offset) = (queue.device(), self.offset);
        let outcome = match self.operation {
            sys::UBLK_IO_OP_READ => device.read(offset, &mut self.data[..self.length], None).await,
            sys::UBLK_IO_OP_WRITE => device.write(offset, &self.data[..self.length]).await,
            _ => device.zero(offset, self.length as u64).await,
        };
        outcome.map_or_else(|errno| -(errno as i32), |()| self.succeed(queue))
    }

    /// Drops what it holds of a device, keeping only buffers.
    pub fn clear(&mut self) {
        self.steps.clear();
        self.top = None;
    }

    fn start_read(&mut self, queue: &Queue, mut submit: impl FnMut(squeue::Entry)) -> Progress {
        let data = grow(&mut self.data, self.length);
        if !queue.device().volume.plan_read(self.offset, self.length, &mut self.steps) {
            return Progress::Slow;
        }
        ReadStep::clear_gaps(&self.steps, self.offset, data);
        (self.unfinished, self.unmoved) =
            (self.steps.len(), self.steps.iter().map(|step| step.source().2).sum());
        grow(&mut self.scratch, self.unmoved);
        let (data, scratch) = (self.data.as_mut_ptr(), self.scratch.as_mut_ptr());
        for (step, slots) in with_scratch(&self.steps) {
            let (file, position, length) = step.source();
            let target = match step {
                ReadStep::Delta { .. } => data.wrapping_add(step.target(self.offset).start),
                ReadStep::Cached { .. } => scratch.wrapping_add(slots.start),
            };
            submit(opcode::Read::new(Fd(file.as_raw_fd()), target, length as u32).offset(position).build());
        }
        if self.steps.is_empty() { self.finish(queue) } else { Progress::Waiting }
    }

    fn start_write(
        &mut self,
        queue: &Queue,
        writer: &mut Writer,
        mut submit: impl FnMut(squeue::Entry),
    ) -> Progress {
        if let Err(error) = queue.take_data(self.tag, grow(&mut self.data, self.length)) {
            return Progress::Done(lost(queue, &error));
        }
        self.top = queue.device().volume.begin_write(self.offset, self.length as u64);
        let Some(top) = &self.top else { return Progress::Slow };
        if let Some(has_worked) = writer.write_now(top, self.offset, &self.data[..self.length]) {
            return if has_worked { Progress::Done(self.succeed(queue)) } else { Progress::Slow };
        }
        let write =
            opcode::Write::new(Fd(top.data_file().as_raw_fd()), self.data.as_ptr(), self.length as u32);
        submit(write.offset(WritableLayer::position_of(self.offset)).build());
        (self.unfinished, self.unmoved) = (1, self.length);
        Progress::Waiting
    }

    fn finish(&mut self, queue: &Queue) -> Progress {
        let whole = self.unmoved == 0
            && match &self.top {
                Some(top) => top.mark_written(self.offset..self.offset + self.length as u64).is_ok(),
                None => with_scratch(&self.steps).all(|(step, slots)| match step {
                    ReadStep::Delta { .. } => true,
                    ReadStep::Cached { read, .. } => {
                        read.finish(&self.scratch[slots], &mut self.data[step.target(self.offset)])
                    }
                }),
            };
        if whole { Progress::Done(self.succeed(queue)) } else { Progress::Slow }
    }

    fn succeed(&self, queue: &Queue) -> i32 {
        match self.operation {
            sys::UBLK_IO_OP_READ => queue
                .give_data(self.tag, &self.data[..self.length])
                .map_or_else(|error| lost(queue, &error), |()| self.length as i32),
            sys::UBLK_IO_OP_WRITE => self.length as i32,
            _ => 0,
        }
    }
}

/// The kernel would not copy a request's data. That cannot be retried, so it must not go unreported.
fn lost(queue: &Queue, error: &std::io::Error) -> i32 {
    queue.device().set_fault(format!("cannot copy a ublk request's data: {error}"));
    -(Errno::EIO as i32)
}

/// Each step with its place in the scratch buffer.
fn with_scratch(steps: &[ReadStep]) -> impl Iterator<Item = (&ReadStep, Range<usize>)> {
    steps.iter().scan(0, |end, step| {
        let start = *end;
        *end += if let ReadStep::Cached { .. } = step { step.source().2 } else { 0 };
        Some((step, start..*end))
    })
}

fn grow(buffer: &mut Vec<u8>, length: usize) -> &mut [u8] {
    if buffer.len() < length {
        *buffer = vec![0; length];
    }
    &mut buffer[..length]
}
