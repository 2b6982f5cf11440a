//! What is kept for each peer: its idle connections, and whether it is being left alone.

use std::num::NonZeroUsize;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::io::BufReader;
use tokio::time::Instant;

use super::Connection;

const REMEMBERED_PEERS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const IDLE_CONNECTIONS: usize = 16;
/// Half of what the other side allows.
const IDLE_LIFE: Duration = Duration::from_secs(5);
/// The respite doubles so often, and a liar gets the longest at once.
const DOUBLINGS: u32 = 5;

pub type Line = BufReader<Box<dyn Connection>>;

pub struct Standings(Mutex<LruCache<String, Standing>>);

#[derive(Default)]
struct Standing {
    idle: Vec<(Line, Instant)>,
    trouble: Option<Trouble>,
}

struct Trouble {
    /// What was asked before this says nothing new.
    at: Instant,
    doublings: u32,
    respite: Duration,
    until: Instant,
}

impl Default for Standings {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED_PEERS)))
    }
}

impl Standings {
    /// After a respite, one request finds out whether the peer is well, while the others go on without it.
    pub fn may_ask(&self, address: &str) -> bool {
        self.with(address, |standing| {
            let (Some(trouble), now) = (&mut standing.trouble, Instant::now()) else { return true };
            let is_over = trouble.until <= now;
            if is_over {
                trouble.until = now + trouble.respite;
            }
            is_over
        })
    }

    pub fn idle_line(&self, address: &str) -> Option<Line> {
        self.with(address, |standing| {
            standing.idle.retain(|(_, since)| since.elapsed() < IDLE_LIFE);
            standing.idle.pop().map(|(line, _)| line)
        })
    }

    pub fn answered(&self, address: &str, asked: Instant, line: Line) {
        self.with(address, |standing| {
            standing.trouble.take_if(|trouble| trouble.at < asked);
            if standing.idle.len() < IDLE_CONNECTIONS {
                standing.idle.push((line, Instant::now()));
            }
        });
    }

    /// Returns for how long the peer is left alone, unless that had been decided already.
    pub fn failed(&self, address: &str, asked: Instant, lied: bool, first: Duration) -> Option<Duration> {
        self.with(address, |standing| {
            standing.idle.clear();
            let doublings = match &standing.trouble {
                Some(trouble) if trouble.at >= asked => return None,
                _ if lied => DOUBLINGS,
                earlier => earlier.as_ref().map_or(0, |trouble| DOUBLINGS.min(trouble.doublings + 1)),
            };
            let (at, respite) = (Instant::now(), first * (1 << doublings));
            standing.trouble = Some(Trouble { at, doublings, respite, until: at + respite });
            Some(respite)
        })
    }

    fn with<T>(&self, address: &str, work: impl FnOnce(&mut Standing) -> T) -> T {
        work(self.0.lock().get_or_insert_mut(address.into(), Standing::default))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_respite_doubles_once_for_each_try_and_ends_with_an_answer() {
        let (standings, hour, long_ago) = (Standings::default(), Duration::from_secs(3600), Instant::now());
        let later = || Instant::now() + Duration::from_nanos(1);
        let line = || BufReader::new(Box::new(tokio::io::empty()) as Box<dyn Connection>);
        assert_eq!(standings.failed("a", long_ago, false, hour), Some(hour));
        assert_eq!(standings.failed("a", long_ago, false, hour), None);
        standings.answered("a", long_ago, line());
        assert!(!standings.may_ask("a") && standings.may_ask("b"));

        standings.with("a", |it| it.trouble.as_mut().unwrap().until = long_ago);
        assert!(standings.may_ask("a") && !standings.may_ask("a"));
        assert_eq!(standings.failed("a", later(), false, hour), Some(2 * hour));
        standings.answered("a", later(), line());
        assert!(standings.may_ask("a") && standings.may_ask("a"));
        assert_eq!(standings.failed("a", later(), true, hour), Some(32 * hour));
    }
}
