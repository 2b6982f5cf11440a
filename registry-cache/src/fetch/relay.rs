//! Fetching for a peer, through the same claims as for a guest but on a budget of its own.

use std::sync::Arc;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::claims::Claims;
use super::runs::{Plan, Run};
use super::{Fetcher, Lane, request};
use crate::ChunkHash;
use crate::peers::{Rank, Route};

impl Fetcher {
    /// Tells `arrived` of each chunk that comes. It waits only for claims whose rank is below the asker's.
    pub async fn fetch_for_peer(
        self: &Arc<Self>,
        run: Run,
        plan: &Plan,
        route: &Route,
        asker: Rank,
        arrived: &(impl Fn(ChunkHash) + Sync),
    ) {
        let flights = match Claims::join_all(self, run.wanted()) {
            Some(flights) => flights,
            None => {
                let permit = self.admit(Lane::Peers, None, run.length()).await;
                let (claims, flights) = Claims::make(self, run.wanted().cloned().collect(), route.rank);
                tokio::spawn(request::bring(claims, plan.clone(), route.clone()).map(|()| drop(permit)));
                flights
            }
        };
        // If the claim that is seen here is not the flight's, then the flight has ended and holds nothing up.
        let mut flights: FuturesUnordered<_> = (run.wanted().map(|wanted| wanted.chunk.hash).zip(flights))
            .filter(|(hash, _)| self.state.lock().rank_of(*hash) < asker)
            .map(|(hash, flight)| flight.map(move |outcome| matches!(outcome, Ok(Ok(_))).then_some(hash)))
            .collect();
        while let Some(hash) = flights.next().await {
            hash.into_iter().for_each(arrived);
        }
    }
}
