//! The firewalls, as scripts for `nft`. Each replaces its table in one transaction.

use std::fmt::Display;
use std::num::NonZeroU64;

use aenv_envd_control::{GUEST_ADDRESS, HOST_ADDRESS};
use ipnet::Ipv4Net;

use crate::link::UPLINK;
use crate::policy::{CLOSED, Opening};
use crate::{Policy, TAP, gate};

/// A refusal is said at once, so that a program fails and does not hang.
const REFUSE: &str = "chain refuse { meta l4proto tcp reject with tcp reset; reject; }";

/// Every packet that leaves is judged, so a new policy also cuts connections that are open.
pub fn of_guest(policy: &Policy, openings: &[Opening], rate: Option<NonZeroU64>) -> String {
    let gate_ports = list(gate::PORTS);
    let (allowed, denied) = (set("allowed", policy.allowed_ranges()), set("denied", policy.denied_ranges()));
    let (resolvers, closed) = (set("resolvers", policy.resolvers()), closed_chain(openings));
    let to_gate = match policy.has_domains() {
        true => format!("iifname {TAP} ip daddr != @allowed tcp dport {gate_ports} redirect"),
        false => String::new(),
    };
    // Before addresses are translated and after they are put back, so that what goes through the gate counts too.
    let [sent, received] =
        [format!("iifname {TAP} ip daddr"), format!("oifname {TAP} ip saddr")].map(|peer| {
            rate.map(|rate| format!("{peer} != {HOST_ADDRESS} limit rate over {rate} bytes/second drop"))
                .unwrap_or_default()
        });
    // The host's own connections to the guest are not tracked, so that no flood can crowd them out.
    format!(
        "flush ruleset
        table ip aenv {{
            {allowed}
            {denied}
            {resolvers}
            {closed}
            {REFUSE}
            chain to_host {{
                type filter hook prerouting priority raw
                iifname {TAP} ip saddr != {GUEST_ADDRESS} drop
                iifname {TAP} ip daddr {HOST_ADDRESS} notrack
                {sent}
            }}
            chain to_guest {{
                type filter hook postrouting priority srcnat + 1
                {received}
            }}
            chain from_host {{
                type filter hook output priority raw
                meta l4proto tcp tcp sport != {gate_ports} ip saddr {HOST_ADDRESS} notrack
            }}
            chain names {{
                type nat hook prerouting priority dstnat
                {to_gate}
            }}
            chain inward {{
                type filter hook input priority filter
                iifname {UPLINK} drop
            }}
            chain onward {{
                type filter hook forward priority filter; policy drop
                iifname {UPLINK} ct state established,related accept
                iifname {TAP} goto judge
            }}
            chain judge {{
                ct state invalid drop
                jump closed
                ip daddr @allowed accept
                ip daddr @resolvers meta l4proto {{ tcp, udp }} th dport 53 accept
                ip daddr @denied goto refuse
                accept
            }}
            chain outward {{
                type nat hook postrouting priority srcnat
                oifname {UPLINK} masquerade
            }}
        }}\n"
    )
}

/// The links of one node are named `prefix…` and have addresses in `range`. Closed ranges are checked again,
/// since the host may have translated a public address into one of them.
pub fn of_node(prefix: &str, range: Ipv4Net, openings: &[Opening]) -> String {
    let (opened, closed) = (opened(openings), closed_chain(openings));
    format!(
        "{removal}
        table inet {prefix} {{
            {closed}
            {REFUSE}
            chain node {{
                {opened}
                goto refuse
            }}
            chain inward {{
                type filter hook input priority filter
                iifname \"{prefix}*\" jump node
            }}
            chain onward {{
                type filter hook forward priority filter
                iifname \"{prefix}*\" jump closed
                oifname \"{prefix}*\" ct state != {{ established, related }} drop
            }}
            chain outward {{
                type nat hook postrouting priority srcnat
                ip saddr {range} masquerade
            }}
        }}\n",
        removal = removal(prefix)
    )
}

/// Adding it first makes this work whether or not it is there.
pub fn removal(table: &str) -> String {
    format!("add table inet {table}\ndelete table inet {table}\n")
}

fn closed_chain(openings: &[Opening]) -> String {
    format!("chain closed {{\n{}\nip daddr {} goto refuse\n}}", opened(openings), list(CLOSED))
}

fn opened(openings: &[Opening]) -> String {
    let rule = |Opening { range, port }: &Opening| match port {
        Some(port) => format!("ip daddr {range} meta l4proto {{ tcp, udp }} th dport {port} return\n"),
        None => format!("ip daddr {range} return\n"),
    };
    openings.iter().map(rule).collect()
}

fn set(name: &str, members: impl IntoIterator<Item: Display>) -> String {
    let mut members = members.into_iter().peekable();
    let elements =
        if members.peek().is_some() { format!("elements = {};", list(members)) } else { String::new() };
    format!("set {name} {{ type ipv4_addr; flags interval; auto-merge; {elements} }}")
}

fn list(members: impl IntoIterator<Item: Display>) -> String {
    format!("{{ {} }}", members.into_iter().map(|member| member.to_string()).collect::<Vec<_>>().join(", "))
}
