//! What a guest may reach. Only values that were parsed here ever get into a firewall rule.

use std::net::Ipv4Addr;
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

const MAX_ENTRIES: usize = 1000;
const EVERYWHERE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 0);

/// What no guest reaches unless the operator opens it: all that is not the public internet, and Azure's
/// host agent, which has a public address.
pub(crate) const CLOSED: [Ipv4Net; 11] = [
    net([0, 0, 0, 0], 8),
    net([10, 0, 0, 0], 8),
    net([100, 64, 0, 0], 10),
    net([127, 0, 0, 0], 8),
    net([168, 63, 129, 16], 32),
    net([169, 254, 0, 0], 16),
    net([172, 16, 0, 0], 12),
    net([192, 0, 0, 0], 24),
    net([192, 168, 0, 0], 16),
    net([198, 18, 0, 0], 15),
    net([224, 0, 0, 0], 3),
];

const fn net([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    #[error("allowOut has {0:?}, which is no address, CIDR range, domain or *.domain")]
    Allowed(String),
    #[error("denyOut has {0:?}, which is no address or CIDR range; domains can only be allowed")]
    Denied(String),
    #[error("dnsServers has {0:?}, which is no IPv4 address")]
    Resolver(String),
    #[error("allowOut has a domain, which means nothing unless denyOut has 0.0.0.0/0")]
    PointlessDomain,
    #[error("a list of destinations has more than {MAX_ENTRIES} entries")]
    TooLong,
    #[error("{0:?} is no IPv4 address or CIDR range, with or without a :port")]
    Opening(String),
}

/// One sandbox's lists, as its owner wrote them. What is allowed wins over what is denied.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    internet: Option<bool>,
    allow: Vec<String>,
    deny: Vec<String>,
    resolvers: Vec<Ipv4Addr>,
}

impl Policy {
    /// `internet: Some(false)` denies everything.
    pub fn new(
        internet: Option<bool>,
        allow: Vec<String>,
        deny: Vec<String>,
        resolvers: &[String],
    ) -> Result<Self, PolicyError> {
        if allow.len().max(deny.len()).max(resolvers.len()) > MAX_ENTRIES {
            return Err(PolicyError::TooLong);
        }
        if let Some(bad) = allow.iter().find(|entry| range(entry).is_none() && !is_domain_pattern(entry)) {
            return Err(PolicyError::Allowed(bad.clone()));
        }
        if let Some(bad) = deny.iter().find(|entry| range(entry).is_none()) {
            return Err(PolicyError::Denied(bad.clone()));
        }
        let resolver = |text: &String| text.parse().map_err(|_| PolicyError::Resolver(text.clone()));
        let policy = Self {
            internet,
            allow,
            deny,
            resolvers: resolvers.iter().map(resolver).collect::<Result<_, _>>()?,
        };
        if policy.has_domains() && !policy.denies_all() {
            Err(PolicyError::PointlessDomain)
        } else {
            Ok(policy)
        }
    }

    pub fn internet(&self) -> Option<bool> {
        self.internet
    }

    pub fn allow(&self) -> &[String] {
        &self.allow
    }

    pub fn deny(&self) -> &[String] {
        &self.deny
    }

    /// Resolvers that the guest may ask by itself.
    pub fn resolvers(&self) -> &[Ipv4Addr] {
        &self.resolvers
    }

    pub(crate) fn allowed_ranges(&self) -> Vec<Ipv4Net> {
        ranges(&self.allow)
    }

    pub(crate) fn denied_ranges(&self) -> Vec<Ipv4Net> {
        if self.internet == Some(false) { vec![EVERYWHERE] } else { ranges(&self.deny) }
    }

    pub(crate) fn denies_all(&self) -> bool {
        self.denied_ranges() == [EVERYWHERE]
    }

    pub(crate) fn has_domains(&self) -> bool {
        self.domains().next().is_some()
    }

    /// A question about a name is a message to its owner, so a guest that is cut off may not ask.
    pub(crate) fn may_look_up(&self, name: &str) -> bool {
        !self.denies_all() || self.allowed_ranges() == [EVERYWHERE] || self.allows_name(name)
    }

    pub(crate) fn allows_address(&self, address: std::net::IpAddr) -> bool {
        let covers =
            |ranges: Vec<Ipv4Net>| ranges.into_iter().any(|range| IpNet::from(range).contains(&address));
        covers(self.allowed_ranges()) || !covers(self.denied_ranges())
    }

    pub(crate) fn allows_name(&self, name: &str) -> bool {
        let name = canonical(name);
        is_domain(&name)
            && self.domains().any(|pattern| match pattern.strip_prefix('*') {
                Some(suffix) => name.ends_with(suffix),
                None => name == pattern,
            })
    }

    fn domains(&self) -> impl Iterator<Item = String> {
        self.allow.iter().filter(|entry| range(entry).is_none()).map(|entry| canonical(entry))
    }
}

/// A closed range, or one port of it, that the operator lets all guests reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opening {
    pub(crate) range: Ipv4Net,
    pub(crate) port: Option<u16>,
}

impl Opening {
    pub(crate) fn admits(&self, address: Ipv4Addr, port: u16) -> bool {
        self.range.contains(&address) && self.port.is_none_or(|open| open == port)
    }
}

impl FromStr for Opening {
    type Err = PolicyError;

    fn from_str(text: &str) -> Result<Self, PolicyError> {
        let bad = || PolicyError::Opening(text.into());
        let (addresses, port) = text.split_once(':').map_or((text, None), |(left, port)| (left, Some(port)));
        let Some(IpNet::V4(range)) = range(addresses) else { return Err(bad()) };
        Ok(Self { range, port: port.map(str::parse).transpose().map_err(|_| bad())? })
    }
}

fn range(text: &str) -> Option<IpNet> {
    let text = text.trim();
    text.parse().ok().or_else(|| text.parse::<std::net::IpAddr>().ok().map(IpNet::from)).map(|it| it.trunc())
}

/// Guests have no IPv6, so such entries have nothing to act on.
fn ranges(entries: &[String]) -> Vec<Ipv4Net> {
    let v4 = |entry: &String| if let IpNet::V4(range) = range(entry)? { Some(range) } else { None };
    Ipv4Net::aggregate(&entries.iter().filter_map(v4).collect())
}

fn canonical(name: &str) -> String {
    let name = name.trim();
    name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase()
}

fn is_domain_pattern(text: &str) -> bool {
    let text = canonical(text);
    text == "*" || is_domain(text.strip_prefix("*.").unwrap_or(&text))
}

/// A last label of digits is a mistyped address.
fn is_domain(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    name.len() <= 253
        && name.split('.').all(is_label)
        && name.rsplit('.').next().is_some_and(|last| !last.bytes().all(|b| b.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(allow: &[&str], deny: &[&str]) -> Result<Policy, PolicyError> {
        let own = |list: &[&str]| list.iter().map(ToString::to_string).collect();
        Policy::new(None, own(allow), own(deny), &[])
    }

    #[test]
    fn a_wildcard_covers_names_below_a_domain_and_no_others() {
        let policy = policy(&["*.Example.org", "pypi.org."], &["0.0.0.0/1", "128.0.0.0/1"]).unwrap();
        for name in ["a.example.org", "a.b.EXAMPLE.org.", "pypi.org"] {
            assert!(policy.allows_name(name) && policy.may_look_up(name), "{name}");
        }
        for name in ["example.org", "badexample.org", "a.pypi.org", "pypi.org.evil", "a/.example.org", ""] {
            assert!(!policy.allows_name(name) && !policy.may_look_up(name), "{name}");
        }
    }

    #[test]
    fn what_is_no_destination_is_named() {
        for bad in ["1.2.3.400", "1.2.3.4/33", "a b", "x.*.org", "https://a.org", "} accept", ""] {
            assert_eq!(policy(&[bad], &["0.0.0.0/0"]), Err(PolicyError::Allowed(bad.into())));
        }
        assert_eq!(policy(&[], &["a.org"]), Err(PolicyError::Denied("a.org".into())));
        assert_eq!(policy(&["a.org"], &["1.1.1.1"]), Err(PolicyError::PointlessDomain));
    }

    #[test]
    fn an_address_that_is_allowed_wins() {
        let policy = policy(&["1.1.1.1"], &["1.1.1.0/24"]).unwrap();
        let verdicts = ["1.1.1.1", "1.1.1.2", "1.1.2.1"].map(|it| policy.allows_address(it.parse().unwrap()));
        assert_eq!(verdicts, [true, false, true]);
    }

    #[test]
    fn ranges_are_merged_and_ipv6_is_left_aside() {
        let policy = policy(&["10.0.0.7/24", "10.0.0.9", "::/0"], &[]).unwrap();
        assert_eq!(policy.allowed_ranges(), [net([10, 0, 0, 0], 24)]);
    }
}
