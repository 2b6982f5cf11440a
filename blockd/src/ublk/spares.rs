//! Devices that are started before a guest needs them, since the kernel takes many milliseconds to add a disk.
//!
//! A spare serves nothing until it is given its volume. It has no record, so the next daemon removes it. A device's size
//! cannot change, so spares have the sizes of the latest guests' disks.

use std::collections::VecDeque;
use std::sync::Arc;

use aenv_registry_cache::describe;
use parking_lot::Mutex;

use super::{Shape, Ublk, UblkDevice};

const BOUNDS: std::ops::RangeInclusive<usize> = 2..=64;

pub struct Spares {
    wanted: usize,
    stock: Mutex<Stock>,
}

#[derive(Default)]
struct Stock {
    /// The oldest first.
    ready: VecDeque<(Shape, UblkDevice)>,
    being_made: usize,
}

impl Spares {
    pub fn for_cores(cores: usize) -> Self {
        Self { wanted: (2 * cores).clamp(*BOUNDS.start(), *BOUNDS.end()), stock: Mutex::default() }
    }
}

impl Ublk {
    pub(super) fn take_spare(self: &Arc<Self>, shape: Shape) -> Option<UblkDevice> {
        let spare = {
            let ready = &mut self.spares.stock.lock().ready;
            ready.iter().position(|(it, _)| *it == shape).and_then(|at| ready.remove(at))
        };
        // Until half are gone, a spare is replaced when its guest ends, and not while that needs the CPU to start.
        self.make_spare(shape, self.spares.wanted / 2);
        spare.map(|(_, device)| device)
    }

    /// Makes up for a guest's disk of this size that has gone. It returns at once.
    pub fn restock(self: &Arc<Self>, size: u64) {
        self.make_spare(Shape { size, is_writable: true }, self.spares.wanted);
    }

    fn make_spare(self: &Arc<Self>, shape: Shape, count: usize) {
        let mut stock = self.spares.stock.lock();
        if stock.ready.iter().filter(|(it, _)| *it == shape).count() + stock.being_made >= count {
            return;
        }
        stock.being_made += 1;
        let ublk = self.clone();
        tokio::spawn(async move {
            // An attach that finds none makes its own, and reports what is wrong.
            let made = ublk.start(shape).await;
            let made = made.inspect_err(|error| tracing::debug!(error = describe(error), "no spare device"));
            let surplus = {
                let Stock { ready, being_made } = &mut *ublk.spares.stock.lock();
                *being_made -= 1;
                ready.extend(made.map(|device| (shape, device)));
                let other = ready.iter().position(|(it, _)| *it != shape).unwrap_or(0);
                (ready.len() > ublk.spares.wanted).then(|| ready.remove(other)).flatten()
            };
            if let Some((_, device)) = surplus
                && let Err(error) = device.remove().await
            {
                tracing::warn!(error = describe(&error), "a spare device stays until the next start");
            }
        });
    }
}
