//! What the scheduler chooses, given what nodes have told it.

use std::time::{Duration, Instant};

use aenv_cluster::proto::{Layer, Load, NodeReport, PlaceRequest, Sandbox};
use aenv_cluster::{Entries, Registration, Roster, node_id};
use aenv_scheduler::{Fleet, Needs};

const LEASE: Duration = Duration::from_secs(10);
const IDLE: Load =
    Load { room: 100, starting: 0, cores: 8, cpu_used: 0.1, memory_used: 0.1, memory_mib: 4096 };

/// Nodes 1 to `count`, which have all reported. Those with even numbers have another VMM.
fn fleet(count: u64, more: &[&str], now: Instant) -> Fleet {
    let mut entries: Entries = more.iter().map(|key| (key.to_string(), Vec::new())).collect();
    for number in 1..=count {
        let (id, name) = (node_id(number), number.to_string());
        let (address, peer_address, version) = (name.clone(), Some(name.clone()), "1".into());
        let registration =
            Registration { id, name, address, peer_address, vmm: (number % 2).into(), version };
        entries.insert(format!("nodes/{id}"), serde_json::to_vec(&registration).unwrap());
        entries.insert(format!("alive/{id}"), Vec::new());
    }
    let mut fleet = Fleet::new(LEASE, 1);
    fleet.set_roster(&Roster::new(entries));
    (1..=count).for_each(|node| assert!(!fleet.report(whole(node, IDLE, &[]), now).wants_whole));
    fleet
}

fn whole(node: u64, load: Load, layers: &[u64]) -> NodeReport {
    let layers = layers.iter().map(|&id| Layer { id, cached_kib: 30_000 }).collect();
    NodeReport { node, load: Some(load), layers, ..Default::default() }
}

fn place(fleet: &mut Fleet, request: PlaceRequest, needs: &Needs, now: Instant) -> Vec<u64> {
    fleet.place(&request, needs, now).iter().map(|it| if it.is_last_resort { 0 } else { it.node }).collect()
}

fn several(count: u32) -> PlaceRequest {
    PlaceRequest { count, ..Default::default() }
}

#[test]
fn the_holder_of_an_image_is_preferred_until_a_burst_or_its_load_outweighs_that() {
    let (now, needs) = (Instant::now(), Needs { disk_layers: vec![7, 8], ..Needs::default() });
    let mut fleet = fleet(500, &[], now);
    for node in 1..=400 {
        fleet.report(whole(node, IDLE, &[7]), now);
    }
    fleet.report(whole(123, IDLE, &[7, 8]), now);
    let burst = place(&mut fleet, several(200), &needs, now);
    assert_eq!(burst[..3], [123; 3]);
    let most = burst.iter().map(|node| burst.iter().filter(|it| *it == node).count()).max().unwrap();
    assert!((3..=8).contains(&most), "{most}");

    let (needs, later) = (Needs { disk_layers: vec![9], ..needs }, now + Duration::from_secs(1));
    for load in [Load { cpu_used: 1.0, ..IDLE }, Load { memory_used: 0.95, ..IDLE }, Load { room: 0, ..IDLE }]
    {
        fleet.report(whole(450, load, &[9]), later);
        assert_ne!(
            place(&mut fleet, PlaceRequest { is_idle: load.room > 0, ..several(1) }, &needs, later),
            [450]
        );
    }
}

#[test]
fn memory_goes_only_where_it_can_be_restored() {
    let (now, needs) = (Instant::now(), Needs { machine: Some(("1".into(), 1024)), ..Needs::default() });
    let mut fleet = fleet(20, &[], now);
    assert!(place(&mut fleet, several(100), &needs, now).iter().all(|node| node % 2 == 1));
    let from_disk = place(&mut fleet, PlaceRequest { ignores_memory: true, ..several(9) }, &needs, now);
    assert!(from_disk.iter().any(|node| node % 2 == 0));
    let forks = place(&mut fleet, PlaceRequest { holder: Some(4), ..several(30) }, &needs, now);
    assert!(forks[0] == 4 && forks.iter().all(|node| node % 2 == 0) && forks.iter().any(|node| *node != 4));
    for machine in [("2".into(), 1024), ("1".into(), 8192)] {
        assert_eq!(
            place(&mut fleet, several(1), &Needs { machine: Some(machine), ..Needs::default() }, now),
            [0; 0]
        );
    }
}

#[test]
fn no_node_gets_more_than_its_room_and_schedulers_share_that() {
    for (schedulers, placed) in [(&[][..], 300), (&["schedulers/a", "schedulers/b"], 150)] {
        let now = Instant::now();
        let mut fleet = fleet(3, schedulers, now);
        let choices = place(&mut fleet, several(400), &Needs::default(), now);
        assert_eq!(choices.iter().position(|node| *node == 0), Some(placed));
        assert!((1..=3).all(|node| choices.iter().filter(|it| **it == node).count() == placed / 3));
    }
}

#[test]
fn a_node_that_is_draining_silent_or_avoided_gets_nothing() {
    let now = Instant::now();
    let (mut fleet, later) = (fleet(4, &["draining/0000000000000001"], now), now + LEASE);
    assert_eq!(
        [1, 3, 4].map(|node| fleet.report(whole(node, IDLE, &[]), later).is_draining),
        [true, false, false]
    );
    assert_eq!(
        place(&mut fleet, PlaceRequest { avoid: vec![3], ..several(5) }, &Needs::default(), later),
        [4; 5]
    );
}

#[test]
fn a_report_out_of_turn_is_refused_and_a_sandbox_is_found_where_it_was_last() {
    let (now, id) = (Instant::now(), "a".repeat(20));
    let mut fleet = fleet(2, &[], now);
    let has_it = |node, sequence| {
        let sandboxes = vec![Sandbox { id: id.clone(), ..Default::default() }];
        NodeReport { sequence, sandboxes, ..whole(node, IDLE, &[]) }
    };
    assert!(fleet.report(has_it(1, 2), now).wants_whole && fleet.report(has_it(3, 0), now).wants_whole);
    assert_eq!(fleet.locate(&id), None);
    for node in [1, 2] {
        assert!(!fleet.report(has_it(node, 1), now).wants_whole);
    }
    for node in [2, 1] {
        fleet.report(
            NodeReport { sequence: 2, gone_sandboxes: vec![id.clone()], ..whole(node, IDLE, &[]) },
            now,
        );
        assert_eq!(fleet.locate(&id), Some(2));
    }
}

#[test]
fn sources_form_a_tree_and_what_was_only_assumed_is_forgotten() {
    let now = Instant::now();
    let mut fleet = fleet(40, &[], now);
    let first: Vec<_> = (1..=40)
        .map(|node| fleet.sources(node, 7, now).first().map(|it| it.parse::<u64>().unwrap()))
        .collect();
    assert_eq!(first[..5], [None, Some(1), Some(1), Some(1), Some(2)]);
    assert!(first.iter().zip(1..).all(|(source, asker)| source.is_none_or(|it| it < asker)));
    assert!(first.iter().all(|source| first.iter().filter(|it| *it == source).count() <= 3));

    let later = now + Duration::from_secs(60);
    for node in 1..=40 {
        fleet.report(
            NodeReport { sequence: 1, ..whole(node, IDLE, if node == 9 { &[7] } else { &[] }) },
            later,
        );
    }
    assert_eq!(fleet.sources(1, 7, later), ["9"]);
}

#[test]
fn a_node_that_returns_does_not_take_back_what_runs_elsewhere() {
    let (now, id) = (Instant::now(), "a".repeat(20));
    let mut fleet = fleet(2, &[], now);
    for (node, is_offered) in [(1, true), (2, false), (1, true)] {
        let sandboxes = vec![Sandbox { id: id.clone(), is_offered, ..Default::default() }];
        fleet.report(NodeReport { sandboxes, ..whole(node, IDLE, &[]) }, now);
    }
    assert_eq!(fleet.locate(&id), Some(2));
}
