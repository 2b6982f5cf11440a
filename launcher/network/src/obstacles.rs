//! Finding what, in others' firewalls, keeps guests from getting out. It changes nothing.
//!
//! A packet must pass every chain on the forward hook, so no rule of aenv's can overrule another's drop. A chain is
//! judged only by what holds for all packets: its policy, and rules without conditions.

use serde_json::Value;

use crate::{Namespace, Result, Route};

/// How the names of all guests' links begin, and those of the nodes' tables.
const LINKS: &str = "aenv";
const LEGACY_TABLES: &str = "/proc/thread-self/net/ip_tables_names";
const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";

#[derive(Debug, PartialEq)]
pub struct Obstacle {
    pub what: String,
    /// Shell commands, to be run in the uplink's namespace.
    pub remedy: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Survey {
    pub obstacles: Vec<Obstacle>,
    /// Whether iptables' policy drops forwarded packets, as Docker and ufw set it.
    pub has_dropping_policy: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Out,
    Back,
}

enum Rule {
    /// For the links whose names begin so.
    Accept(Way, String),
    AcceptAll,
    RefuseAll,
}

#[derive(PartialEq)]
enum Fate {
    Passes,
    RefusedByRule,
    DroppedByPolicy,
}

struct Chain {
    rules: Vec<Rule>,
    policy_drops: bool,
}

impl Route {
    /// Blocks.
    pub fn survey(&self) -> Result<Survey> {
        let (namespace, mut survey) = (self.open()?, Survey::default());
        let listed = nft(&namespace, &["list", "chains"], "chain")?;
        let forward = listed
            .iter()
            .filter(|it| it["hook"] == "forward" && (it["family"] == "ip" || it["family"] == "inet"));
        let names = forward
            .map(|chain| ["family", "table", "name"].map(|key| chain[key].as_str().unwrap_or_default()));
        let (ours, others): (Vec<_>, Vec<_>) = names.partition(|[_, table, _]| is_nodes_table(table));
        // A node's links begin as its table is called.
        let serving: Vec<_> = ours.iter().map(|[_, table, _]| *table).collect();
        let links = if serving.is_empty() { &[LINKS][..] } else { &serving };

        let read = |path| namespace.visit(|| std::fs::read_to_string(path)).unwrap_or_default();
        if !serving.is_empty() && read(FORWARDING).trim() == "0" {
            let what = "the forwarding of packets was turned off after the server started".into();
            survey.obstacles.push(Obstacle { what, remedy: vec!["sysctl -w net.ipv4.ip_forward=1".into()] });
        }

        // `iptables` is one of two programs, which know nothing of each other's rules.
        let version = namespace.run("iptables", &["--version"], "").unwrap_or_default();
        let has_legacy_rules = read(LEGACY_TABLES).lines().any(|table| table == "filter");
        let is_modern = version.contains("nf_tables");
        let programs = [
            (is_modern || has_legacy_rules).then_some("iptables"),
            (is_modern && has_legacy_rules).then_some("iptables-legacy"),
        ];
        let mut is_filter_judged = false;
        for program in programs.into_iter().flatten() {
            let Ok(text) = namespace.run(program, &["--wait", "--list-rules", "FORWARD"], "") else {
                continue;
            };
            let chain = Chain::of_iptables(&text);
            is_filter_judged |= is_modern && program == "iptables";
            survey.has_dropping_policy |= chain.policy_drops;
            let whose = if text.contains("DOCKER") { ", as Docker sets it," } else { "" };
            let (what, action) = match chain.fate(links) {
                Fate::Passes => continue,
                // A server adds its own rules for that, when it starts.
                Fate::DroppedByPolicy if serving.is_empty() && program == "iptables" => continue,
                Fate::DroppedByPolicy => {
                    (format!("{program}'s FORWARD policy{whose} drops guests' packets"), "-A")
                }
                Fate::RefusedByRule => {
                    (format!("a rule in {program}'s FORWARD chain refuses all packets"), "-I")
                }
            };
            let remedy =
                ["-i", "-o"].map(|way| format!("{program} {action} FORWARD {way} {LINKS}+ -j ACCEPT"));
            survey.obstacles.push(Obstacle { what, remedy: remedy.into() });
        }

        for name @ [family, table, chain] in others {
            if is_filter_judged && name == ["ip", "filter", "FORWARD"] {
                continue;
            }
            let is_it = |it: &&Value| it["family"] == family && it["table"] == table && it["name"] == chain;
            let policy_drops = listed.iter().find(is_it).is_some_and(|it| it["policy"] == "drop");
            let rules = nft(&namespace, &["list", "chain", family, table, chain], "rule")?;
            if (Chain { rules: rules.iter().filter_map(Rule::of_nft).collect(), policy_drops }).fate(links)
                != Fate::Passes
            {
                survey.obstacles.extend(nft_obstacle(&namespace, name));
            }
        }
        Ok(survey)
    }
}

fn nft_obstacle(namespace: &Namespace, [family, table, chain]: [&str; 3]) -> Option<Obstacle> {
    let what = format!("the nftables chain {family} {table} {chain} drops guests' packets");
    if table != "firewalld" {
        let insert = |key| format!("nft insert rule {family} {table} {chain} {key} '\"{LINKS}*\"' accept");
        return Some(Obstacle { what, remedy: ["iifname", "oifname"].map(insert).into() });
    }
    // firewalld decides in chains of its own, and would remove any rule that it had not made.
    let zones = namespace.run("nft", &["list", "table", family, table], "").unwrap_or_default();
    let trust = format!("firewall-cmd --permanent --zone=trusted --add-interface={LINKS}+");
    (!zones.contains(&format!("\"{LINKS}*\"")))
        .then(|| Obstacle { what, remedy: vec![trust, "firewall-cmd --reload".into()] })
}

fn is_nodes_table(name: &str) -> bool {
    let number = name.strip_prefix(LINKS).and_then(|rest| rest.strip_suffix('x'));
    number.is_some_and(|number| u32::from_str_radix(number, 16).is_ok())
}

/// The objects of one kind in what `nft` lists.
fn nft(namespace: &Namespace, arguments: &[&str], kind: &str) -> Result<Vec<Value>> {
    let text = namespace.run("nft", &[&["--json"], arguments].concat(), "")?;
    let listing: Value = serde_json::from_str(&text)
        .map_err(|error| crate::Error::Program { program: "nft", complaint: error.to_string() })?;
    Ok(listing["nftables"].as_array().into_iter().flatten().filter_map(|it| it.get(kind)).cloned().collect())
}

impl Chain {
    fn of_iptables(text: &str) -> Self {
        let rule = |line: &str| match line.strip_prefix("-A FORWARD ")?.split(' ').collect::<Vec<_>>()[..] {
            ["-j", "ACCEPT"] => Some(Rule::AcceptAll),
            ["-j", "DROP" | "REJECT", ..] => Some(Rule::RefuseAll),
            ["-i", links, "-j", "ACCEPT"] => Some(Rule::Accept(Way::Out, links.strip_suffix('+')?.into())),
            ["-o", links, "-j", "ACCEPT"] => Some(Rule::Accept(Way::Back, links.strip_suffix('+')?.into())),
            _ => None,
        };
        Self {
            rules: text.lines().filter_map(rule).collect(),
            policy_drops: text.contains("-P FORWARD DROP"),
        }
    }

    /// The worst that befalls the packets of links whose names begin with any of these.
    fn fate(&self, links: &[&str]) -> Fate {
        let fate = |link: &str, wanted: Way| {
            let decided = self.rules.iter().find_map(|rule| match rule {
                Rule::Accept(way, start) => {
                    (*way == wanted && link.starts_with(start)).then_some(Fate::Passes)
                }
                Rule::AcceptAll => Some(Fate::Passes),
                Rule::RefuseAll => Some(Fate::RefusedByRule),
            });
            decided.unwrap_or(if self.policy_drops { Fate::DroppedByPolicy } else { Fate::Passes })
        };
        let mut fates = links.iter().flat_map(|link| [fate(link, Way::Out), fate(link, Way::Back)]);
        fates.find(|fate| *fate != Fate::Passes).unwrap_or(Fate::Passes)
    }
}

impl Rule {
    fn of_nft(rule: &Value) -> Option<Self> {
        let is = |part: &Value, kinds: &[&str]| kinds.iter().any(|kind| part.get(kind).is_some());
        let parts = rule["expr"].as_array()?.iter().filter(|part| !is(part, &["counter", "log"]));
        match parts.collect::<Vec<_>>()[..] {
            [verdict] if is(verdict, &["accept"]) => Some(Self::AcceptAll),
            [verdict] if is(verdict, &["drop", "reject"]) => Some(Self::RefuseAll),
            [condition, verdict] if is(verdict, &["accept"]) && condition["match"]["op"] == "==" => {
                let way = match condition["match"]["left"]["meta"]["key"].as_str()? {
                    "iifname" => Way::Out,
                    "oifname" => Way::Back,
                    _ => return None,
                };
                Some(Self::Accept(way, condition["match"]["right"].as_str()?.strip_suffix('*')?.into()))
            }
            _ => None,
        }
    }
}
