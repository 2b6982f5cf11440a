//! Nodes that take chunks from each other, over real sockets.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use aenv_registry_cache::cache::Target;
use aenv_registry_cache::peers::{Cluster, Connection, Patience};
use aenv_registry_cache::prefetch::{Extent, Pace, ReadAhead, Role};
use aenv_registry_cache::{ChunkHash, Disk, RunConfig, Snapshot};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::prefetch::{places, start};
use super::tap::{Answer, Tap, eventually};
use super::*;

const BOUND: usize = 128 * MIB;
const SECRET: &str = "open sesame";
const NEVER: Duration = Duration::from_secs(3600);
/// So that a busy machine is not taken for a bad peer.
const PATIENT: Patience = Patience { sources: NEVER, silence: NEVER, answer: NEVER, respite: NEVER };

#[derive(Clone)]
enum Hints {
    /// As a scheduler gives them: the latest of those who asked earlier.
    InOrder(Arc<Mutex<HashMap<LayerId, Vec<String>>>>),
    Fixed(Vec<String>),
    Absent,
    Hanging,
}

struct View {
    address: String,
    secret: &'static str,
    hints: Mutex<Hints>,
    questions: Mutex<Vec<Vec<LayerId>>>,
    connections: AtomicUsize,
}

#[async_trait::async_trait]
impl Cluster for View {
    fn secret(&self) -> &str {
        self.secret
    }

    fn accepts(&self, secret: &[u8]) -> bool {
        secret == self.secret.as_bytes()
    }

    async fn connect(&self, address: &str) -> io::Result<Box<dyn Connection>> {
        self.connections.fetch_add(1, Relaxed);
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }

    async fn sources(&self, layers: &[LayerId]) -> io::Result<Vec<Vec<String>>> {
        self.questions.lock().push(layers.into());
        let hints = self.hints.lock().clone();
        match hints {
            Hints::InOrder(holders) => {
                let earlier = |layer: &LayerId| {
                    let mut holders = holders.lock();
                    let holders = holders.entry(*layer).or_default();
                    holders.push(self.address.clone());
                    let earlier: Vec<_> = holders.iter().take_while(|it| **it != self.address).collect();
                    earlier.into_iter().rev().take(3).cloned().collect()
                };
                Ok(layers.iter().map(earlier).collect())
            }
            Hints::Fixed(addresses) => Ok(vec![addresses; layers.len()]),
            Hints::Absent => Err(io::ErrorKind::NotFound.into()),
            Hints::Hanging => std::future::pending().await,
        }
    }
}

struct Node {
    registry: Registry,
    tap: Arc<Tap>,
    view: Arc<View>,
}

impl Node {
    async fn new(site: &Site, hints: Hints) -> Self {
        Self::with(site, hints, SECRET, PATIENT).await
    }

    async fn with(site: &Site, hints: Hints, secret: &'static str, patience: Patience) -> Self {
        let (listener, address) = listen().await;
        let (registry, tap) = Tap::node(site, &address, BOUND);
        let (questions, connections) = Default::default();
        let view = Arc::new(View { address, secret, hints: hints.into(), questions, connections });
        registry.share(view.clone(), patience);
        let server = registry.clone();
        tokio::spawn(async move {
            while let (Ok((stream, _)), server) = (listener.accept().await, server.clone()) {
                stream.set_nodelay(true).unwrap();
                tokio::spawn(async move { server.serve_peer(Box::new(stream)).await });
            }
        });
        Self { registry, tap, view }
    }

    fn as_source(&self) -> Hints {
        Hints::Fixed(vec![self.view.address.clone()])
    }

    /// In several requests, one after the other.
    async fn reads(&self, layers: &[LayerId], data: &[u8]) {
        for (number, part) in data.chunks(MIB / 2).enumerate() {
            assert!(read(&self.registry, layers, number * MIB / 2, part.len()).await == part);
        }
    }

    /// As a guest would: prefetch, scattered reads, and then a file from end to end.
    async fn starts(&self, layers: &[LayerId], data: &[u8]) {
        self.registry.open_layers_to_start(layers).await.unwrap();
        let (stack, ahead) = (self.registry.open_stack(layers).await.unwrap(), ReadAhead::default());
        let start = self.registry.begin_start(stack.clone(), Role::Image);
        let mut buffer = vec![0; 128 << 10];
        for offset in places(2).into_iter().chain((22 * MIB..24 * MIB).step_by(buffer.len())) {
            ahead.note(&stack, offset as u64..(offset + buffer.len()) as u64);
            stack.read(offset as u64, &mut buffer).await.unwrap();
            assert!(buffer == data[offset..][..buffer.len()]);
        }
        eventually(|| Arc::strong_count(&start) == 1).await;
    }
}

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

async fn cluster(site: &Site, size: usize) -> Vec<Node> {
    let hints = Hints::InOrder(Arc::default());
    join_all((0..size).map(|_| Node::new(site, hints.clone()))).await
}

fn from_store(nodes: &[Node]) -> u64 {
    nodes.iter().map(|node| node.registry.store().stats().bytes_fetched).sum()
}

fn assert_shared(nodes: &[Node], alone: u64) {
    let (together, stats) = (from_store(nodes), || nodes.iter().map(|node| node.registry.peer_stats()));
    println!("{together} bytes for {} nodes, {alone} for one", nodes.len());
    assert!(together * 10 <= alone * 13);
    assert!(stats().all(|it| it.failures == 0));
    assert!(stats().map(|it| it.bytes_fetched).sum::<u64>() > alone * 3 / 4 * (nodes.len() as u64 - 1));
}

fn target(layer: LayerId) -> Target {
    let disk = Disk { size: DISK_SIZE, layers: vec![layer] };
    Target { name: "image".into(), snapshot: Snapshot::image(disk, RunConfig::default()) }
}

#[tokio::test(flavor = "multi_thread")]
async fn cold_nodes_read_the_store_once_in_turn_or_together_with_or_without_a_startup_copy() {
    let (site, data) = (Site::new(), noise(1, 24 * MIB));
    let layers = [site.write(0, &data).await.0, site.write(100 * MIB, &noise(2, 4096)).await.0];
    for has_copy in [false, true] {
        if has_copy {
            start(&Tap::node(&site, "recorder", BOUND).0, &layers, Role::Image, &data, &places(2)).await;
        }
        let in_turn = cluster(&site, 3).await;
        in_turn[0].starts(&layers, &data).await;
        let alone = from_store(&in_turn);
        for node in &in_turn[1..] {
            node.starts(&layers, &data).await;
        }
        assert_shared(&in_turn, alone);

        let together = cluster(&site, 3).await;
        join_all(together.iter().map(|node| node.starts(&layers, &data))).await;
        assert_shared(&together, alone);
        assert!(together.iter().all(|node| node.view.questions.lock().iter().all(|it| it.len() == 2)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn six_nodes_that_warm_together_read_the_store_once() {
    let (site, data) = (Site::new(), noise(3, 6 * MIB));
    let layer = site.write(0, &data).await.0;
    let (nodes, target, pace) = (cluster(&site, 6).await, target(layer), Pace::default());
    let warmed = join_all(nodes.iter().map(|node| node.registry.warm(&target, Extent::Whole, &pace))).await;
    warmed.into_iter().for_each(Result::unwrap);
    assert_shared(&nodes, data.len() as u64);
    for node in &nodes {
        node.reads(&[layer], &data).await;
        assert_eq!(node.registry.cache().unwrap().stats().misses, 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_fetches_for_others_only_while_it_is_fetching_the_layer_itself() {
    let (site, data) = (Site::new(), noise(4, 2 * MIB));
    let layer = site.write(0, &data).await.0;
    let first = Node::new(&site, Hints::Fixed(Vec::new())).await;
    first.reads(&[layer], &data[..4096]).await;
    let second = Node::new(&site, first.as_source()).await;
    second.reads(&[layer], &data).await;
    assert_eq!((second.tap.reads("packs"), second.registry.peer_stats().bytes_fetched), (0, 2 << 20));
    assert_eq!(first.registry.peer_stats().bytes_served, 2 << 20);

    first.registry.evict_all().await.unwrap();
    let before = first.tap.reads("");
    let hints = Hints::Fixed(vec![first.view.address.clone(), second.view.address.clone()]);
    let (third, fourth) = (Node::new(&site, hints).await, Node::new(&site, first.as_source()).await);
    third.reads(&[layer], &data).await;
    fourth.reads(&[layer], &data).await;
    assert_eq!((first.tap.reads(""), third.tap.reads("packs")), (before, 0));
    assert_eq!(
        (fourth.registry.peer_stats(), fourth.view.connections.load(Relaxed)),
        (Default::default(), 1)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_that_are_pointed_at_each_other_or_at_themselves_do_not_wait_for_each_other() {
    let (site, data) = (Site::new(), noise(5, 2 * MIB));
    let layers = [site.write(0, &data).await.0];
    for size in 1..=3 {
        let ring = cluster(&site, size).await;
        for (number, node) in ring.iter().enumerate() {
            *node.view.hints.lock() = ring[(number + 1) % size].as_source();
        }
        let reads = join_all(ring.iter().map(|node| node.reads(&layers, &data)));
        tokio::time::timeout(Duration::from_secs(120), reads).await.expect("there is no deadlock");
        assert!(ring.iter().all(|node| node.registry.peer_stats().failures == 0));
        assert!(ring.iter().all(|node| node.view.connections.load(Relaxed) > 0));
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Dead,
    Frozen,
    ForeverAtWork,
    FlipsAByte,
    CutsOff,
    Babbles,
    IsNewer,
}

/// It spoils what a real peer answers, or answers in its place.
async fn faulty(fault: Fault, real: String) -> String {
    let (listener, address) = listen().await;
    let answer = move |mut asker: TcpStream, real: String| async move {
        match fault {
            Fault::Dead => return Ok(()),
            Fault::Frozen => {}
            Fault::ForeverAtWork => loop {
                asker.write_u8(0).await?;
                tokio::time::sleep(Duration::from_millis(5)).await;
            },
            Fault::Babbles => asker.write_all(b"\x01\0\0\0\0\xff\xff\xff\xff").await?,
            Fault::IsNewer => asker.write_all(b"\x04\x02\0\0\0").await?,
            Fault::FlipsAByte | Fault::CutsOff => {
                let (mut real, mut start) = (TcpStream::connect(real).await?, [0; 2000]);
                let ((mut asked, mut to_asker), (mut answered, mut to_real)) = (asker.split(), real.split());
                let spoil = async {
                    answered.read_exact(&mut start).await?;
                    start[1999] ^= 1;
                    to_asker.write_all(&start).await?;
                    match fault {
                        Fault::CutsOff => to_asker.shutdown().await,
                        _ => tokio::io::copy(&mut answered, &mut to_asker).await.map(drop),
                    }
                };
                tokio::try_join!(tokio::io::copy(&mut asked, &mut to_real), spoil)?;
            }
        }
        std::future::pending::<io::Result<()>>().await
    };
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(answer(stream, real.clone()));
        }
    });
    address
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_peer_changes_no_read_and_is_asked_once() {
    use Fault::*;
    let (site, data) = (Site::new(), noise(6, 2 * MIB));
    let layers = [site.write(0, &data).await.0];
    let good = Node::new(&site, Hints::Absent).await;
    good.reads(&layers, &data).await;
    for fault in [Dead, Frozen, ForeverAtWork, FlipsAByte, CutsOff, Babbles, IsNewer] {
        let short = Duration::from_millis(50);
        let patience = match fault {
            Frozen => Patience { silence: short, ..PATIENT },
            ForeverAtWork => Patience { answer: short, ..PATIENT },
            _ => PATIENT,
        };
        let hints = Hints::Fixed(vec![faulty(fault, good.view.address.clone()).await]);
        let node = Node::with(&site, hints, SECRET, patience).await;
        node.reads(&layers, &data).await;
        let stats = node.registry.peer_stats();
        assert_eq!(
            (stats.bytes_fetched, stats.failures, node.view.connections.load(Relaxed)),
            (0, 1, 1),
            "{fault:?}"
        );
        // Nor was anything false cached.
        let misses = node.registry.cache().unwrap().stats().misses;
        node.reads(&layers, &data).await;
        assert_eq!(node.registry.cache().unwrap().stats().misses, misses);
    }

    let hints = Hints::Fixed(vec![faulty(Dead, String::new()).await, good.view.address.clone()]);
    let node = Node::new(&site, hints).await;
    node.reads(&layers, &data).await;
    assert_eq!((node.tap.reads("packs"), node.registry.peer_stats().failures), (0, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_secret_gets_nothing() {
    let (site, data) = (Site::new(), noise(7, MIB));
    let layers = [site.write(0, &data).await.0];
    let holder = Node::new(&site, Hints::Absent).await;
    holder.reads(&layers, &data).await;
    let stranger = Node::with(&site, holder.as_source(), "guess", PATIENT).await;
    stranger.reads(&layers, &data).await;
    assert_eq!((stranger.registry.peer_stats().failures, holder.registry.peer_stats().bytes_served), (1, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_that_waits_for_the_store_says_so_and_still_serves_its_own_guests() {
    let (site, data) = (Site::new(), noise(8, 2 * MIB));
    let (layer, small) = (site.write(0, &data).await.0, site.write(0, &data[7..][..4096]).await.0);
    let holder = Node::new(&site, Hints::Fixed(Vec::new())).await;
    read(&holder.registry, &[small, layer], MIB, 1).await;
    let (gate, before) = (Arc::new(Semaphore::new(0)), holder.tap.reads("packs"));
    let held = gate.clone();
    holder.tap.answer(move |_| Answer::After(held.clone()));

    let mut asker = TcpStream::connect(&holder.view.address).await.unwrap();
    let hash = ChunkHash::of(&data[7..][..4096]);
    let secret = [&(SECRET.len() as u32).to_le_bytes(), SECRET.as_bytes()].concat();
    let one_chunk = b"\x09\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0";
    asker
        .write_all(&[&b"AENVPEER\x01\0\0\0"[..], &secret, &small.0, one_chunk, &hash.0].concat())
        .await
        .unwrap();
    eventually(|| holder.tap.reads("packs") > before).await;
    assert_eq!(asker.read_u16().await.unwrap(), 0);
    holder.tap.answer(|_| Answer::True);
    holder.reads(&[layer], &data).await;

    gate.close();
    while asker.read_u8().await.unwrap() == 0 {}
    let mut rest = vec![0; 8 + 4096];
    asker.read_exact(&mut rest).await.unwrap();
    assert!(rest == [b"\0\0\0\0\0\x10\0\0", &data[7..][..4096]].concat());
}

#[tokio::test(flavor = "multi_thread")]
async fn without_an_answer_about_sources_the_store_is_read_and_a_warm_node_asks_nothing() {
    let (site, data) = (Site::new(), noise(9, MIB));
    let layers = [site.write(0, &data).await.0];
    for hints in [Hints::Absent, Hints::Hanging] {
        let node = Node::with(&site, hints, SECRET, Patience::default()).await;
        node.reads(&layers, &data).await;
        eventually(|| !node.view.questions.lock().is_empty()).await;
        node.view.questions.lock().clear();
        node.registry.share(node.view.clone(), PATIENT);
        node.reads(&layers, &data).await;
        assert!(node.view.questions.lock().is_empty());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn holdings_follow_use_and_eviction_and_outlast_a_restart() {
    let (site, data) = (Site::new(), noise(10, 10 * MIB));
    let (part, whole) = (site.write(0, &data[..8 * MIB]).await.0, site.write(0, &data[8 * MIB..]).await.0);
    let node = site.node(Some(BOUND)).await;
    let holdings = |node: &Registry| node.cache().unwrap().holdings();
    node.open_stack(&[part]).await.unwrap();
    assert_eq!(holdings(&node), []);
    read(&node, &[part], 4 * MIB, 4096).await;
    read(&node, &[whole], 0, 2 * MIB).await;
    node.open_stack(&[whole]).await.unwrap();
    let held = holdings(&node);
    assert_eq!((held.len(), held[0].0, held[1].0), (2, whole, part));
    assert!((3 << 19..5 << 19).contains(&held[0].1) && held[1].1 <= 256 << 10, "{held:?}");

    let restarted = site.node(Some(BOUND)).await;
    assert_eq!(holdings(&restarted), held);
    restarted.evict(&target(whole)).await.unwrap();
    assert_eq!(holdings(&restarted), held[1..]);
    restarted.evict_all().await.unwrap();
    assert_eq!(holdings(&restarted), []);
}
