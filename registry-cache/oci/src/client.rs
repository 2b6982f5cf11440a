//! From a reference to the hosts that may serve it.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use reqwest::Url;

use crate::endpoint::Endpoint;
use crate::reference::DOCKER_HUB;
use crate::retry::retrying;
use crate::transport::Transport;
use crate::{Error, Reference, Result, Settings};

/// Cheap to clone; clones share their connections and tokens.
#[derive(Clone)]
pub struct Client {
    transport: Arc<Transport>,
    repositories: Arc<Mutex<HashMap<String, Weak<Endpoints>>>>,
}

/// Cheap to clone.
#[derive(Clone)]
pub struct Repository(pub(crate) Arc<Endpoints>);

pub(crate) struct Endpoints {
    registry: String,
    /// Mirrors first.
    pull: Vec<Arc<Endpoint>>,
    pub push: Endpoint,
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        Self { transport: Arc::new(Transport::new(settings)), repositories: Arc::default() }
    }

    pub fn settings(&self) -> &Settings {
        &self.transport.settings
    }

    /// The repository that holds `reference`. This sends nothing.
    pub fn repository(&self, reference: &Reference) -> Repository {
        let key = format!("{}/{}", reference.registry(), reference.repository());
        let mut repositories = self.repositories.lock();
        if let Some(endpoints) = repositories.get(&key).and_then(Weak::upgrade) {
            return Repository(endpoints);
        }
        repositories.retain(|_, endpoints| endpoints.strong_count() > 0);
        let endpoints = Arc::new(self.endpoints(reference.registry(), reference.repository()));
        repositories.insert(key, Arc::downgrade(&endpoints));
        Repository(endpoints)
    }

    fn endpoints(&self, registry: &str, repository: &str) -> Endpoints {
        let endpoint = |url: &Url, actions| {
            let path = format!("{}/{repository}", url.path().trim_end_matches('/'));
            Endpoint::new(self.transport.clone(), url.clone(), path.trim_start_matches('/').into(), actions)
        };
        let host = if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry };
        let own: Url = format!("https://{host}").parse().expect("a reference's host was parsed as a URL");
        let settings = self.settings();
        let mirrors = settings.mirrors.iter().filter(|mirror| mirror.registry == registry);
        let urls = mirrors.map(|mirror| &mirror.url).chain((!settings.mirrors_only).then_some(&own));
        Endpoints {
            registry: registry.into(),
            pull: urls.map(|url| Arc::new(endpoint(url, "pull"))).collect(),
            push: endpoint(&own, "pull,push"),
        }
    }
}

impl Repository {
    /// Asks each host in turn. If none gives it, the round is repeated as the last one's error allows.
    pub(crate) async fn pull<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn(Arc<Endpoint>) -> F,
    ) -> Result<T> {
        let (last, mirrors) =
            self.0.pull.split_last().ok_or_else(|| Error::NoMirror(self.0.registry.clone()))?;
        retrying(|| async {
            for mirror in mirrors {
                match attempt(mirror.clone()).await {
                    Err(error @ Error::NotFound { .. }) => tracing::debug!("{error}"),
                    Err(error) => tracing::warn!("passing over a mirror: {error}"),
                    done => return done,
                }
            }
            attempt(last.clone()).await
        })
        .await
    }
}

impl Default for Client {
    fn default() -> Self {
        Self::new(Settings::default())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(self.settings()).finish()
    }
}

impl fmt::Debug for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.0.registry, self.0.push.repository)
    }
}
