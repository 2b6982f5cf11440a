//! The times at which at least one request was waiting.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use parking_lot::Mutex;

use crate::changes::Change;

/// Past this, the oldest are joined. That keeps their sum, and blurs only how they overlap another timeline's.
const MAX_SPANS: usize = 1024;

/// Of the machine's monotonic clock, which all daemons of one boot share.
pub type Micros = u64;

pub fn now() -> Micros {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    Duration::from(time).as_micros() as Micros
}

#[derive(Default)]
pub struct Timeline(Mutex<State>);

#[derive(Default)]
struct State {
    /// Ascending, and apart.
    spans: VecDeque<Range<Micros>>,
    waiting: usize,
    since: Micros,
}

/// A request that is waiting, until this is dropped.
pub struct Wait {
    timeline: Arc<Timeline>,
    _change: Change,
}

impl Drop for Wait {
    fn drop(&mut self) {
        let mut state = self.timeline.0.lock();
        state.waiting -= 1;
        if state.waiting == 0 {
            let span = state.since..now();
            state.push(span);
        }
    }
}

impl Timeline {
    pub fn wait(self: Arc<Self>, since: Micros) -> Wait {
        let mut state = self.0.lock();
        state.since = if state.waiting == 0 { since } else { state.since.min(since) };
        state.waiting += 1;
        drop(state);
        Wait { timeline: self, _change: Change::begin() }
    }

    /// It must not end before any other.
    pub fn add(&self, span: Range<Micros>) {
        self.0.lock().push(span);
    }

    pub fn spans(&self, now: Micros) -> Vec<Range<Micros>> {
        let state = self.0.lock();
        state.spans.iter().cloned().chain((state.waiting > 0).then_some(state.since..now)).collect()
    }

    /// Returns whether any span is left.
    pub fn forget_until(&self, time: Micros) -> bool {
        let mut state = self.0.lock();
        state.spans.retain(|span| span.end > time);
        !state.spans.is_empty()
    }
}

impl State {
    fn push(&mut self, mut span: Range<Micros>) {
        while let Some(last) = self.spans.pop_back_if(|last| last.end >= span.start) {
            span.start = span.start.min(last.start);
        }
        self.spans.push_back(span);
        if self.spans.len() > MAX_SPANS
            && let Some(oldest) = self.spans.pop_front()
        {
            self.spans[0].start -= oldest.end - oldest.start;
        }
    }
}

/// How much of `window` the spans cover together.
pub fn covered(mut spans: Vec<Range<Micros>>, window: Range<Micros>) -> Micros {
    spans.sort_by_key(|span| span.start);
    let (mut total, mut reached) = (0, window.start);
    for span in spans {
        let end = span.end.min(window.end);
        total += end.saturating_sub(span.start.max(reached));
        reached = reached.max(end);
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_in_which_several_wait_counts_once() {
        assert_eq!(covered(vec![50..70, 0..20, 10..30, 12..14, 90..200], 5..100), 25 + 20 + 10);

        let timeline = Arc::<Timeline>::default();
        let (first, second) = (timeline.clone().wait(20), timeline.clone().wait(10));
        drop(first);
        assert_eq!(covered(timeline.spans(100), 0..100), 90);
        drop(second);
        assert_eq!(timeline.spans(Micros::MAX).len(), 1);
        assert!(!timeline.forget_until(now()));
    }

    #[test]
    fn a_long_history_keeps_its_sum_in_bounded_memory() {
        let timeline = Timeline::default();
        (0..5000).for_each(|number| timeline.add(number * 10..number * 10 + 3));
        let spans = timeline.spans(0);
        assert_eq!((spans.len(), covered(spans, 0..Micros::MAX)), (MAX_SPANS, 15_000));
    }
}
