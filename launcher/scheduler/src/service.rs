//! The gRPC service.

use std::sync::Arc;
use std::time::Instant;

use aenv_cluster::node_number;
use aenv_cluster::proto::scheduler_server::{self, SchedulerServer};
use aenv_cluster::proto::{
    Choice, LocateReply, LocateRequest, NodeReport, Peers, PlaceReply, PlaceRequest, ReportReply,
    RosterReply, RosterRequest, SourcesReply, SourcesRequest,
};
use aenv_routing::ids::Tag;
use aenv_transport::Trust;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::{Request, Response, Status};

use crate::Scheduler;
use crate::templates::stand_in;

/// A whole report of a node with 50,000 sandboxes, each with all the metadata that is told.
const MAX_MESSAGE: usize = 256 << 20;
/// Longer than any name.
const MAX_TEMPLATE: usize = 1024;

type Answer<T> = Result<Response<T>, Status>;

pub fn router(scheduler: Arc<Scheduler>) -> axum::Router {
    let trust = scheduler.trust.clone();
    let check = move |request: Request<()>| match request.metadata().get(Trust::HEADER) {
        Some(secret) if trust.accepts(secret.as_bytes()) => Ok(request),
        _ => Err(Status::unauthenticated("the cluster's secret is missing or wrong")),
    };
    let server = SchedulerServer::from_arc(scheduler).max_decoding_message_size(MAX_MESSAGE);
    Routes::new(InterceptedService::new(server, check)).prepare().into_axum_router()
}

impl Scheduler {
    pub(crate) async fn choose(&self, mut request: PlaceRequest) -> Vec<Choice> {
        let found = match request.template.len() {
            1..=MAX_TEMPLATE => self.templates.needs(&request.template, request.is_fresh).await,
            _ => None,
        };
        if let (None, None, Ok(id)) = (&found, request.holder, request.template.parse()) {
            // A snapshot that is not durable yet is on the node that took it.
            let roster = self.roster.borrow();
            let taker = roster.tagged(Tag::of_snapshot(id)).iter().find(|member| member.is_alive());
            request.holder = taker.map(|member| node_number(member.id()));
        }
        let needs = found.unwrap_or_else(|| stand_in(&request.template).into());
        self.fleet.lock().place(&request, &needs, Instant::now())
    }
}

#[tonic::async_trait]
impl scheduler_server::Scheduler for Scheduler {
    async fn place(&self, request: Request<PlaceRequest>) -> Answer<PlaceReply> {
        let (began, choices) = (Instant::now(), self.choose(request.into_inner()).await);
        crate::metrics::count_placement(&choices, began.elapsed());
        match choices {
            choices if choices.is_empty() => Err(Status::failed_precondition("no node could run it")),
            choices => Ok(PlaceReply { choices }.into()),
        }
    }

    async fn locate(&self, request: Request<LocateRequest>) -> Answer<LocateReply> {
        Ok(LocateReply { node: self.fleet.lock().locate(&request.get_ref().sandbox) }.into())
    }

    async fn report(&self, request: Request<NodeReport>) -> Answer<ReportReply> {
        Ok(self.fleet.lock().report(request.into_inner(), Instant::now()).into())
    }

    async fn sources(&self, request: Request<SourcesRequest>) -> Answer<SourcesReply> {
        let (SourcesRequest { node, layers }, mut fleet, now) =
            (request.into_inner(), self.fleet.lock(), Instant::now());
        let peers =
            layers.into_iter().map(|layer| Peers { addresses: fleet.sources(node, layer, now) }).collect();
        Ok(SourcesReply { peers }.into())
    }

    async fn roster(&self, _: Request<RosterRequest>) -> Answer<RosterReply> {
        match self.roster.borrow().entries() {
            entries if entries.is_empty() => Err(Status::failed_precondition("it has not heard from etcd")),
            entries => Ok(RosterReply { entries: entries.clone().into_iter().collect() }.into()),
        }
    }
}
