//! Calling the schedulers. Any of them can answer any call.

use std::collections::BTreeSet;
use std::error::Error as _;
use std::sync::{Arc, Weak};
use std::time::Duration;

use aenv_registry_cache::{LayerId, MemberId};
use aenv_transport::Trust;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Response, Status};

use crate::proto::scheduler_client::SchedulerClient;
use crate::proto::{self, NodeReport, PlaceRequest, ReportReply};
use crate::{Error, Result, Roster, layer_number, node_id, node_number, rank};

/// A scheduler may spend one second on the store.
const PATIENCE: Duration = Duration::from_secs(2);
const REPORT_PATIENCE: Duration = Duration::from_secs(10);
const LOOKUP_INTERVAL: Duration = Duration::from_secs(10);
/// For this long, one that has failed is not asked again.
const REST: Duration = Duration::from_secs(2);

type Client = SchedulerClient<Channel>;

#[derive(Clone)]
pub struct Schedulers(Arc<watch::Sender<Vec<Arc<Scheduler>>>>);

pub struct Scheduler {
    pub address: String,
    client: Client,
    secret: AsciiMetadataValue,
    failure: Mutex<Option<(Instant, String)>>,
}

impl Schedulers {
    /// It keeps looking the names up, for as long as it lives.
    pub async fn new(names: Vec<String>, trust: Trust) -> Self {
        let all = Arc::new(watch::Sender::new(Vec::new()));
        look_up(&all, &names, &trust).await;
        let weak = Arc::downgrade(&all);
        tokio::spawn(async move {
            while let (Some(all), ()) = (Weak::upgrade(&weak), sleep(LOOKUP_INTERVAL).await) {
                look_up(&all, &names, &trust).await;
            }
        });
        Self(all)
    }

    pub fn each(&self) -> watch::Receiver<Vec<Arc<Scheduler>>> {
        self.0.subscribe()
    }

    /// Returns one choice for each sandbox.
    pub async fn place(&self, request: PlaceRequest) -> Result<Vec<proto::Choice>> {
        // One template's starts go to one scheduler, which knows where it has just sent the others.
        let call = |mut client: Client, request| async move { client.place(request).await };
        let choices = self.ask(request.template.as_bytes(), &request, call).await?.choices;
        if choices.is_empty() { Err(Error::NoNode) } else { Ok(choices) }
    }

    pub async fn locate(&self, sandbox: &str) -> Result<Option<MemberId>> {
        let call = |mut client: Client, request| async move { client.locate(request).await };
        let request = proto::LocateRequest { sandbox: sandbox.into() };
        Ok(self.ask(sandbox.as_bytes(), &request, call).await?.node.map(node_id))
    }

    /// For each layer, the addresses of nodes that came by it before this one.
    pub async fn sources(&self, me: MemberId, layers: &[LayerId]) -> Result<Vec<Vec<String>>> {
        let call = |mut client: Client, request| async move { client.sources(request).await };
        let request = proto::SourcesRequest {
            node: node_number(me),
            layers: layers.iter().copied().map(layer_number).collect(),
        };
        // All nodes ask the same one, so that they agree on who was first.
        Ok(self.ask(b"sources", &request, call).await?.peers.into_iter().map(|it| it.addresses).collect())
    }

    pub async fn roster(&self) -> Result<Roster> {
        let call = |mut client: Client, request| async move { client.roster(request).await };
        Ok(Roster::new(
            self.ask(b"roster", &proto::RosterRequest {}, call).await?.entries.into_iter().collect(),
        ))
    }

    async fn ask<Q: Clone, A, F>(
        &self,
        key: &[u8],
        request: &Q,
        call: impl Fn(Client, Request<Q>) -> F,
    ) -> Result<A>
    where
        F: Future<Output = Result<Response<A>, Status>>,
    {
        let mut all = self.0.borrow().clone();
        if all.len() > 1 {
            all.sort_by_cached_key(|it| rank(key, it.address.as_bytes()));
        }
        let mut error = Error::NoScheduler("their names have no address".into());
        for scheduler in all {
            if let Some((_, cause)) = scheduler.failure.lock().as_ref().filter(|(at, _)| at.elapsed() < REST)
            {
                error = Error::NoScheduler(cause.clone());
                continue;
            }
            match scheduler.call(PATIENCE, request.clone(), &call).await {
                Ok(answer) => return Ok(answer),
                // Another may know of a node that this one cannot hear.
                Err(failure) => error = failure,
            }
        }
        Err(error)
    }
}

impl Scheduler {
    fn new(address: String, trust: &Trust) -> Self {
        let secret = trust.secret().parse().expect("the settings take only ASCII");
        let (target, trust) = (address.clone(), trust.clone());
        let connector = tower::service_fn(move |_| {
            let (target, trust) = (target.clone(), trust.clone());
            async move { trust.connect(&target).await.map(TokioIo::new) }
        });
        let endpoint = Endpoint::from_static("http://scheduler")
            .http2_keep_alive_interval(Duration::from_secs(5))
            .keep_alive_timeout(Duration::from_secs(5));
        let client = SchedulerClient::new(endpoint.connect_with_connector_lazy(connector));
        Self { address, client, secret, failure: Mutex::default() }
    }

    pub async fn report(&self, report: NodeReport) -> Result<ReportReply> {
        self.call(REPORT_PATIENCE, report, |mut client, report| async move { client.report(report).await })
            .await
    }

    async fn call<Q, A, F>(
        &self,
        patience: Duration,
        message: Q,
        call: impl Fn(Client, Request<Q>) -> F,
    ) -> Result<A>
    where
        F: Future<Output = Result<Response<A>, Status>>,
    {
        let mut request = Request::new(message);
        request.metadata_mut().insert(Trust::HEADER, self.secret.clone());
        let cause = match timeout(patience, call(self.client.clone(), request)).await {
            Ok(Ok(answer)) => return Ok(answer.into_inner()),
            Ok(Err(status)) if status.code() == Code::FailedPrecondition => return Err(Error::NoNode),
            Ok(Err(status)) => format!("{}: {}", self.address, cause(&status)),
            Err(_) => format!("{} is silent", self.address),
        };
        *self.failure.lock() = Some((Instant::now(), cause.clone()));
        Err(Error::NoScheduler(cause))
    }
}

/// While any name cannot be looked up, the addresses that are known all stay.
async fn look_up(all: &watch::Sender<Vec<Arc<Scheduler>>>, names: &[String], trust: &Trust) {
    let (known, mut addresses) = (all.borrow().clone(), BTreeSet::new());
    for name in names {
        match timeout(PATIENCE, tokio::net::lookup_host(name)).await {
            Ok(Ok(found)) => {
                // A scheduler with an address of each kind must not count twice.
                let found: Vec<_> = found.collect();
                let has_ipv4 = found.iter().any(|it| it.is_ipv4());
                addresses.extend(found.iter().filter(|it| it.is_ipv4() == has_ipv4).map(ToString::to_string));
            }
            _ => addresses.extend(known.iter().map(|it| it.address.clone())),
        }
    }
    if !addresses.iter().eq(known.iter().map(|it| &it.address)) {
        let scheduler = |address: String| {
            let same = known.iter().find(|it| it.address == address).cloned();
            same.unwrap_or_else(|| Arc::new(Scheduler::new(address, trust)))
        };
        all.send_replace(addresses.into_iter().map(scheduler).collect());
    }
}

/// The innermost, which is the one that says what is wrong.
pub(crate) fn cause(status: &Status) -> String {
    let causes = std::iter::successors(status.source(), |error| (*error).source());
    causes.last().map_or_else(|| status.message().into(), ToString::to_string)
}
