//! A thread that serves many ublk devices, and their file I/O, from one io_uring.
//!
//! Each tag of each queue is always in one of three places: with the kernel, waiting for a request; in
//! `in_flight`, waiting for file operations; or with a task, waiting for the store. The kernel lets only
//! this thread end a request, so tasks hand theirs back through a channel and an eventfd.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use io_uring::types::Fd;
use io_uring::{IoUring, opcode, squeue};
use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::runtime::Handle;

use super::QUEUE_DEPTH;
use super::queue::Queue;
use super::request::{Progress, Request, Writer};

const SUBMISSION_ENTRIES: u32 = 512;
const COMPLETION_ENTRIES: u32 = 8192;
/// Requests kept for their buffers, which are at most 1 MiB each.
const SPARE_REQUESTS: usize = 32;
/// In `user_data`: marks a file operation. The bits below it are a [`Slot`].
const FILE_OPERATION: u64 = 1 << 62;
const WAKE: u64 = 1 << 63;

/// A tag of a queue.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Slot(u64);

impl Slot {
    fn new(queue: u64, tag: u16) -> Self {
        Self(queue << 16 | u64::from(tag))
    }

    fn queue(self) -> u64 {
        self.0 >> 16
    }

    fn tag(self) -> u16 {
        self.0 as u16
    }
}

enum Message {
    Serve(Queue),
    End(Slot, i32),
}

#[derive(Clone)]
pub struct RingHandle {
    messages: Sender<Message>,
    wake: Arc<EventFd>,
}

impl RingHandle {
    pub fn spawn() -> io::Result<Self> {
        let (messages, inbox) = channel();
        let handle = Self {
            messages,
            wake: Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?),
        };
        let ring = Ring {
            uring: IoUring::builder()
                .setup_cqsize(COMPLETION_ENTRIES)
                .setup_coop_taskrun()
                .build(SUBMISSION_ENTRIES)?,
            handle: handle.clone(),
            inbox,
            runtime: Handle::current(),
            queues: HashMap::new(),
            last_queue: 0,
            in_flight: HashMap::new(),
            spare: Vec::new(),
            writer: Writer::default(),
            unsubmitted: Vec::new(),
        };
        std::thread::Builder::new().name("ublk".into()).spawn(move || {
            // Buffers may still be in the kernel's hands, and the devices stall only until the next daemon.
            let failure =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| Box::leak(Box::new(ring)).run()));
            tracing::error!(error = ?failure.ok(), "a ublk thread has failed");
            std::process::exit(1);
        })?;
        Ok(handle)
    }

    pub fn serve(&self, queue: Queue) {
        self.send(Message::Serve(queue));
    }

    fn send(&self, message: Message) {
        // The thread lives as long as the process, and the counter cannot overflow.
        let _ = self.messages.send(message);
        let _ = self.wake.write(1);
    }
}

struct Ring {
    uring: IoUring,
    handle: RingHandle,
    inbox: Receiver<Message>,
    runtime: Handle,
    /// Each with the number of its tags that the kernel has not yet taken back for good.
    queues: HashMap<u64, (Arc<Queue>, u16)>,
    last_queue: u64,
    in_flight: HashMap<Slot, Request>,
    spare: Vec<Request>,
    writer: Writer,
    unsubmitted: Vec<squeue::Entry>,
}

impl Ring {
    fn run(&mut self) -> io::Error {
        if let Err(errno) = give_up_admin_capability() {
            return errno.into();
        }
        self.await_wake();
        let mut completions = Vec::new();
        loop {
            if let Err(error) = self.submit_and_wait() {
                return error;
            }
            completions.extend(self.uring.completion().map(|entry| (entry.user_data(), entry.result())));
            for (user_data, result) in completions.drain(..) {
                match user_data {
                    WAKE => self.read_inbox(),
                    _ if user_data & FILE_OPERATION != 0 => {
                        self.advance(Slot(user_data ^ FILE_OPERATION), result)
                    }
                    _ if result == 0 => self.start(Slot(user_data)),
                    _ => self.retire(Slot(user_data), result),
                }
            }
        }
    }

    fn submit_and_wait(&mut self) -> io::Result<()> {
        let mut submission = self.uring.submission();
        let count = self.unsubmitted.len().min(submission.capacity() - submission.len());
        // SAFETY: an entry points only at the buffers and files of a request in `in_flight`, which stays there
        // until all of its entries have completed, or at a queue, which stays until all of its tags have.
        unsafe { submission.push_multiple(&self.unsubmitted[..count]) }.map_err(io::Error::other)?;
        drop(submission);
        self.unsubmitted.drain(..count);
        match self.uring.submit_and_wait(self.unsubmitted.is_empty().into()) {
            Err(error) if !matches!(error.raw_os_error(), Some(libc::EINTR | libc::EBUSY | libc::EAGAIN)) => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    fn await_wake(&mut self) {
        let poll = opcode::PollAdd::new(Fd(self.handle.wake.as_raw_fd()), libc::POLLIN as u32);
        self.unsubmitted.push(poll.build().user_data(WAKE));
    }

    fn read_inbox(&mut self) {
        // Reset first: a message sent from here on wakes the thread again.
        let _ = self.handle.wake.read();
        self.await_wake();
        while let Ok(message) = self.inbox.try_recv() {
            match message {
                Message::End(slot, result) => self.fetch(slot, Some(result)),
                Message::Serve(queue) => {
                    self.last_queue += 1;
                    self.queues.insert(self.last_queue, (Arc::new(queue), QUEUE_DEPTH));
                    (0..QUEUE_DEPTH).for_each(|tag| self.fetch(Slot::new(self.last_queue, tag), None));
                }
            }
        }
    }

    fn fetch(&mut self, slot: Slot, result: Option<i32>) {
        self.unsubmitted.push(self.queues[&slot.queue()].0.fetch(slot.tag(), result).user_data(slot.0));
    }

    fn start(&mut self, slot: Slot) {
        let mut request = self.spare.pop().unwrap_or_default();
        let submit = |entry: squeue::Entry| self.unsubmitted.push(entry.user_data(slot.0 | FILE_OPERATION));
        let progress = request.start(&self.queues[&slot.queue()].0, slot.tag(), &mut self.writer, submit);
        self.proceed(slot, request, progress);
    }

    fn advance(&mut self, slot: Slot, result: i32) {
        let mut request =
            self.in_flight.remove(&slot).expect("a request stays until its operations complete");
        let progress = request.advance(&self.queues[&slot.queue()].0, result);
        self.proceed(slot, request, progress);
    }

    fn proceed(&mut self, slot: Slot, mut request: Request, progress: Progress) {
        match progress {
            Progress::Waiting => drop(self.in_flight.insert(slot, request)),
            Progress::Slow => {
                request.clear();
                let (queue, handle) = (self.queues[&slot.queue()].0.clone(), self.handle.clone());
                self.runtime
                    .spawn(async move { handle.send(Message::End(slot, request.run_slowly(&queue).await)) });
            }
            Progress::Done(result) => {
                request.clear();
                self.fetch(slot, Some(result));
                if self.spare.len() < SPARE_REQUESTS {
                    self.spare.push(request);
                }
            }
        }
    }

    /// The kernel will hand out nothing more under this tag.
    fn retire(&mut self, slot: Slot, result: i32) {
        let (queue, live_tags) = self.queues.get_mut(&slot.queue()).expect("a queue stays while it has tags");
        if result != libublk::sys::UBLK_IO_RES_ABORT && !queue.is_spare() {
            queue
                .device()
                .set_fault(format!("the kernel refused a ublk command: {}", Errno::from_raw(-result)));
        }
        *live_tags -= 1;
        if *live_tags == 0 {
            self.queues.remove(&slot.queue());
        }
    }
}

/// Applies to this thread alone. The kernel reads a disk's partition table only if the thread that serves it
/// has `CAP_SYS_ADMIN`, and a guest's disk is not for the host to parse.
fn give_up_admin_capability() -> Result<(), Errno> {
    const VERSION_3: u32 = 0x2008_0522;
    const CAP_SYS_ADMIN: u32 = 21;
    // The header names the version and this thread; then two times effective, permitted and inheritable.
    let (mut header, mut sets) = ([VERSION_3, 0], [0u32; 6]);
    // SAFETY: both arrays have the size and layout that version 3 of the call reads and fills.
    Errno::result(unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) })?;
    sets[0] &= !(1 << CAP_SYS_ADMIN);
    // SAFETY: as above.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) }).map(drop)
}
