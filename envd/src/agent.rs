//! The HTTP server that E2B's clients talk to.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aenv_envd_control::Init;
use axum::Router;
use axum::extract::{FromRequestParts, Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode, Uri, header};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::calls::{self, OpenCalls};
use crate::error::{Code, Error, Result};
use crate::guest::Cgroups;
use crate::process::Processes;
use crate::sandbox::Sandbox;
use crate::users::{Accounts, User};
use crate::{auth, files, process};

/// The E2B agent. It refuses every client until it has been told which sandbox it is.
#[derive(Clone)]
pub struct Agent {
    sandbox: watch::Sender<Arc<Sandbox>>,
    pub(crate) processes: Arc<Processes>,
    pub(crate) watchers: Arc<files::Watchers>,
    pub(crate) calls: Arc<OpenCalls>,
}

impl Agent {
    /// `own_dir` is a folder that all users can read; its `bin` holds the shell for images that have none.
    ///
    /// The agent reaps every child of this process, so there can be only one, and nothing else may wait.
    pub fn new(own_dir: &Path) -> io::Result<Self> {
        Self::with(own_dir, None)
    }

    /// Only a guest's init has `cgroups`.
    pub(crate) fn with(own_dir: &Path, cgroups: Option<Cgroups>) -> io::Result<Self> {
        Ok(Self {
            sandbox: watch::Sender::default(),
            processes: Arc::new(Processes::new(own_dir, cgroups)?),
            watchers: Arc::default(),
            calls: Arc::default(),
        })
    }

    /// Takes on a new token and new defaults, and resets every connection.
    ///
    /// Connections from before a restore have lost their peers, but TCP would take minutes to notice.
    /// Meanwhile their full buffers would hold up the output of the commands that they were following.
    pub fn become_sandbox(&self, init: Init) {
        if self.sandbox().0.sandbox_id != init.sandbox_id {
            self.processes.events.clear();
        }
        self.sandbox.send_replace(Arc::new(Sandbox(init)));
    }

    /// Serves clients for ever.
    pub async fn serve(self, listener: TcpListener) -> Infallible {
        let service = TowerToHyperService::new(self.router());
        loop {
            let (mut stream, _) = accept(&listener).await;
            let (service, mut sandbox) = (service.clone(), self.sandbox.subscribe());
            tokio::spawn(async move {
                tokio::select! {
                    biased;
                    _ = sandbox.changed() => {}
                    _ = http1::Builder::new().serve_connection(TokioIo::new(&mut stream), service) => return,
                }
                // Closing with no time to linger drops what is unsent, in place of retrying it.
                let _ = setsockopt(&stream, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 });
            });
        }
    }

    /// Waits for the next [`Self::become_sandbox`].
    pub(crate) async fn restored(&self) {
        _ = self.sandbox.subscribe().changed().await;
    }

    pub(crate) fn sandbox(&self) -> Arc<Sandbox> {
        self.sandbox.borrow().clone()
    }

    fn router(&self) -> Router {
        Router::new()
            .merge(process::routes())
            .merge(files::rpc_routes())
            // Its other methods, so that they too tell a stranger nothing.
            .route("/files", any(async || StatusCode::METHOD_NOT_ALLOWED))
            .fallback(async |uri: Uri| Error::new(Code::Unimplemented, format!("envd has no {}", uri.path())))
            .layer(middleware::from_fn_with_state(self.clone(), require_token))
            // Routes from here on need no token, or check it themselves.
            .route("/health", get(async || StatusCode::NO_CONTENT))
            .route("/files", get(files::download).post(files::upload))
            .layer(middleware::from_fn(allow_browsers))
            .layer(middleware::from_fn_with_state(self.calls.clone(), calls::track))
            .with_state(self.clone())
    }
}

/// Waits out failures, which come from a guest that is short of memory or descriptors.
pub(crate) async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                let _ = stream.set_nodelay(true);
                return (stream, peer);
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn require_token(State(agent): State<Agent>, request: Request, next: Next) -> Result<Response> {
    auth::check_token(agent.sandbox().token(), request.headers())?;
    Ok(next.run(request).await)
}

/// Any origin may call, since the token is never sent unasked as a cookie would be.
async fn allow_browsers(request: Request, next: Next) -> Response {
    const ANY: HeaderValue = HeaderValue::from_static("*");
    if !request.headers().contains_key(header::ORIGIN) {
        return next.run(request).await;
    }
    let mut response = if request.method() == Method::OPTIONS {
        let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned().unwrap_or(ANY);
        let allowed =
            [(header::ACCESS_CONTROL_ALLOW_METHODS, ANY), (header::ACCESS_CONTROL_ALLOW_HEADERS, asked)];
        (StatusCode::NO_CONTENT, allowed).into_response()
    } else {
        next.run(request).await
    };
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, ANY);
    response.headers_mut().insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, ANY);
    response
}

/// The sandbox that a request came to and the user that it names.
#[derive(Clone)]
pub(crate) struct Caller {
    pub sandbox: Arc<Sandbox>,
    pub username: Option<String>,
}

/// A [`Caller`] whose user has been looked up.
pub(crate) struct Context {
    pub sandbox: Arc<Sandbox>,
    pub accounts: Accounts,
    pub user: User,
}

impl Context {
    pub fn resolve(&self, path: &str) -> std::path::PathBuf {
        self.sandbox.resolve(&self.user, path)
    }
}

impl Caller {
    /// Looks the user up and does `work`, both where they may wait for the disk.
    pub async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce(Context) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        tokio::task::spawn_blocking(move || {
            let accounts = Accounts::load();
            let user = self.sandbox.user(&accounts, self.username.as_deref())?;
            work(Context { sandbox: self.sandbox, accounts, user })
        })
        .await?
    }
}

impl FromRequestParts<Agent> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, agent: &Agent) -> Result<Self> {
        Ok(Self { sandbox: agent.sandbox(), username: auth::named_user(&parts.headers)? })
    }
}
