//! Simulated nodes that hold real leases and send real reports, and gateways that ask for placements flat out.
//!
//! For each sandbox that is placed one ends, so their number stays the same. A node takes whatever it is sent, so that
//! one over its limit would show.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_cluster::proto::{self, Load, NodeReport, PlaceRequest};
use aenv_cluster::{Etcd, Schedulers, node_id};
use aenv_registry_cache::{Catalogue, Disk, Durability, RunConfig, Snapshot, Store};
use aenv_routing::ids::new_sandbox_id;
use aenv_settings::{Cluster, GatewayArgs};
use aenv_transport::Trust;
use anyhow::Result;
use futures::future::{join_all, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::workload::{Workload, layer_id, layers, registration};

const REPORT_INTERVAL: Duration = Duration::from_millis(500);
const GATEWAYS: usize = 4;
const CORES: u32 = 64;
const METADATA: &str =
    r#"{"job":"a-training-run-with-a-longish-name","task":"project__issue-12345","rollout":"7"}"#;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    gateway: GatewayArgs,
    #[arg(long, env = "AENV_STORE")]
    store: String,
    #[arg(long, default_value_t = 1000)]
    nodes: u64,
    #[arg(long, default_value_t = 400_000)]
    sandboxes: u64,
    /// The most that a node has room for
    #[arg(long, default_value_t = 450)]
    limit: u32,
    #[arg(long, default_value_t = 20_000)]
    images: u64,
    /// Placements that are asked for at once
    #[arg(long, default_value_t = 128)]
    callers: usize,
    #[arg(long, default_value_t = 30)]
    seconds: u64,
}

#[derive(Default)]
struct Node {
    count: u32,
    most: u32,
    layers: HashSet<u64>,
    /// What it has not reported yet.
    news: NodeReport,
    is_heard: bool,
}

struct World {
    nodes: Vec<Mutex<Node>>,
    oldest_first: Mutex<VecDeque<(u64, String)>>,
    limit: u32,
}

pub async fn run(options: Options) -> Result<Value> {
    let cluster = options.gateway.resolve()?.cluster;
    aenv_transport::allow_most_files()?;
    store_images(&options).await?;
    let (workload, mut random) = (Arc::new(Workload::new(options.images, 1.0)), SmallRng::seed_from_u64(1));
    let nodes = (0..options.nodes).map(|_| Mutex::default()).collect();
    let world = Arc::new(World { nodes, oldest_first: Mutex::default(), limit: options.limit });
    (0..options.sandboxes).for_each(|number| world.start(number % options.nodes, workload.draw(&mut random)));

    let (began, trust) = (Instant::now(), Trust::load(&cluster.credentials)?);
    let lives: Vec<_> =
        (0..options.nodes).map(|node| tokio::spawn(live(world.clone(), node, cluster.clone()))).collect();
    let measure = async {
        while !world.nodes.iter().all(|node| node.lock().is_heard) {
            sleep(Duration::from_millis(100)).await;
        }
        let joined = began.elapsed();
        eprintln!("all nodes are heard");
        let gateways =
            join_all((0..GATEWAYS).map(|_| Schedulers::new(cluster.schedulers.clone(), trust.clone()))).await;
        let until = Instant::now() + Duration::from_secs(options.seconds);
        let callers = (0..options.callers).map(|number| {
            tokio::spawn(call(
                world.clone(),
                gateways[number % GATEWAYS].clone(),
                workload.clone(),
                number as u64,
                until,
            ))
        });
        let tallies = try_join_all(callers).await?.into_iter().collect::<Result<Vec<_>>>()?;
        let refused: usize = tallies.iter().map(|(_, refused)| refused).sum();
        let mut times: Vec<_> = tallies.into_iter().flat_map(|(times, _)| times).collect();
        times.sort_unstable();
        let percentile = |rank: usize| times[(times.len() - 1) * rank / 100].as_secs_f64() * 1000.0;
        Ok(json!({
            "seconds_to_join": joined.as_secs_f64(),
            "placements": times.len(),
            "placements_per_second": times.len() as u64 / options.seconds,
            "p50_ms": percentile(50),
            "p99_ms": percentile(99),
            "found_no_room": refused,
            "most_sandboxes": world.nodes.iter().map(|node| node.lock().most).max(),
            "limit": options.limit,
        }))
    };
    tokio::select! {
        figures = measure => figures,
        (ended, ..) = futures::future::select_all(lives) => ended?.map(|()| Value::Null),
    }
}

async fn store_images(options: &Options) -> Result<()> {
    let catalogue = &Catalogue::new(Store::open_with(&options.store, Durability::Unsynced).await?);
    let store = |image| async move {
        let disk = Disk { size: 1 << 30, layers: layers(image).map(|(number, _)| layer_id(number)).into() };
        let snapshot = Snapshot::image(disk, RunConfig::default());
        catalogue.put_snapshot(&snapshot).await?;
        anyhow::Ok(catalogue.set_name(&name(image).parse()?, snapshot.id).await?)
    };
    stream::iter(0..options.images).map(Ok).try_for_each_concurrent(16, store).await
}

fn name(image: u64) -> String {
    format!("tasks/{}:{}", image / 1000, image % 1000)
}

/// Ends only if the cluster loses the node.
async fn live(world: Arc<World>, number: u64, cluster: Cluster) -> Result<()> {
    // A real fleet does not start within one millisecond either.
    sleep(Duration::from_millis(number * 5)).await;
    let lease = Etcd::new(&cluster.etcd).await?.register_node(&registration(number), cluster.lease).await?;
    let schedulers = Schedulers::new(cluster.schedulers.clone(), Trust::load(&cluster.credentials)?).await;
    let (node, schedulers) = (&world.nodes[number as usize], schedulers.each().borrow().clone());
    let report = async {
        // By then every scheduler has it in its roster.
        sleep(REPORT_INTERVAL * 4).await;
        for sequence in 0.. {
            let report = {
                let mut node = node.lock();
                let (room, memory_used) =
                    (world.limit.saturating_sub(node.count), node.count as f32 / world.limit as f32);
                let load = Some(Load { room, cores: CORES, memory_used, ..Load::default() });
                NodeReport { node: number, sequence, load, ..std::mem::take(&mut node.news) }
            };
            let replies =
                try_join_all(schedulers.iter().map(|scheduler| scheduler.report(report.clone()))).await?;
            anyhow::ensure!(!replies.iter().any(|it| it.wants_whole), "a scheduler has lost track of a node");
            node.lock().is_heard = true;
            sleep(REPORT_INTERVAL).await;
        }
        Ok(())
    };
    tokio::select! {
        reported = report => reported,
        () = lease.keep() => anyhow::bail!("a node's lease has run out"),
    }
}

/// Returns how long each placement took, and how many more found no room.
async fn call(
    world: Arc<World>,
    schedulers: Schedulers,
    workload: Arc<Workload>,
    seed: u64,
    until: Instant,
) -> Result<(Vec<Duration>, usize)> {
    let (mut times, mut refused, mut random) = (Vec::new(), 0, SmallRng::seed_from_u64(seed + 2));
    while Instant::now() < until {
        let (asked, image) = (Instant::now(), workload.draw(&mut random));
        let choice = schedulers
            .place(PlaceRequest { template: name(image), ..Default::default() })
            .await?
            .swap_remove(0);
        if choice.is_last_resort {
            refused += 1;
            continue;
        }
        times.push(asked.elapsed());
        world.start(choice.node, image);
        world.end_oldest();
    }
    Ok((times, refused))
}

impl World {
    fn start(&self, number: u64, image: u64) {
        let (id, node) = (new_sandbox_id(node_id(number)), &mut *self.nodes[number as usize].lock());
        node.count += 1;
        node.most = node.most.max(node.count);
        node.news.sandboxes.push(proto::Sandbox {
            id: id.clone(),
            metadata: METADATA.into(),
            ..Default::default()
        });
        let new = layers(image).into_iter().filter(|(layer, _)| node.layers.insert(*layer));
        node.news.layers.extend(new.map(|(id, cached_kib)| proto::Layer { id, cached_kib }));
        self.oldest_first.lock().push_back((number, id));
    }

    fn end_oldest(&self) {
        let Some((number, id)) = self.oldest_first.lock().pop_front() else { return };
        let mut node = self.nodes[number as usize].lock();
        node.count -= 1;
        node.news.gone_sandboxes.push(id);
    }
}
