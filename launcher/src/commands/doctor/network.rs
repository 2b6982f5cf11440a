//! The checks of guests' way out.

use aenv_network::{Route, Survey};
use aenv_registry_cache::describe;
use aenv_settings::{Serving, UplinkChoice};

use super::system::Distribution;
use super::{Finding, quoted};
use crate::uplink;

/// Of the uplink, and of the firewalls on it.
pub fn check(serving: &Serving) -> (Finding, Finding) {
    let mut finding = match uplink::choose(serving) {
        Ok(Ok(route)) => return (Finding::ok(uplink::describe_route(&route)), firewall(&route)),
        Ok(Err(reason)) => Finding::limited(format!("guests reach nothing, because {reason}")),
        Err(error) => Finding::of_error(error),
    };
    if serving.uplink != Some(UplinkChoice::None) && finding.detail.contains("cannot run `") {
        finding = finding.mend(Distribution::of_host().install("nftables iproute2", "nftables iproute"));
    }
    (finding, Finding::ok("not looked at, since there is no uplink"))
}

fn firewall(route: &Route) -> Finding {
    let Survey { obstacles, has_dropping_policy } = match route.survey() {
        Ok(survey) => survey,
        Err(error) => return Finding::limited(format!("it cannot be read: {}", describe(&error))),
    };
    if obstacles.is_empty() {
        return Finding::ok(match has_dropping_policy {
            true => {
                "the FORWARD policy is DROP, as Docker and ufw set it; the server's own rules let guests through"
            }
            false => "no policy or blanket rule stops guests' packets",
        });
    }
    let enter = route.namespace.iter().map(|path| format!("nsenter --net={} ", quoted(path.display())));
    let enter: String = enter.collect();
    let what: Vec<_> = obstacles.iter().map(|obstacle| &*obstacle.what).collect();
    let commands = obstacles.iter().flat_map(|obstacle| &obstacle.remedy);
    Finding {
        remedy: commands.map(|command| format!("{enter}{command}")).collect(),
        ..Finding::limited(what.join("; "))
    }
}
