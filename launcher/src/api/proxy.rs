//! Passing requests on to a sandbox's envd, with both bodies streamed.
//!
//! Each request gets a connection of its own inside the sandbox's namespace, so none can outlive its VM.
//! If the VM ends mid-stream the client's connection is aborted, and it then asks `/health` why.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_registry_cache::describe;
use aenv_vmm::{AGENT_PORT, Guest};
use axum::body::Body;
use axum::extract::{Query, Request, State};
use axum::http::header::{AUTHORIZATION, CONNECTION, EXPECT, HOST, HeaderValue, UPGRADE};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use futures::FutureExt;
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::error::ApiError;
use super::requests::DEFAULT_TIMEOUT_SECONDS;
use super::{Api, is_api_path};
use crate::error::Error;
use crate::key::same_secret;
use crate::sandbox::{Connect, Content, Visit};

const SANDBOX_ID: &str = "e2b-sandbox-id";
const SANDBOX_PORT: &str = "e2b-sandbox-port";
const ACCESS_TOKEN: &str = "x-access-token";
/// Long enough for a guest that is frozen for a capture.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// The query of a signed file URL, which names no sandbox and comes with no headers.
#[derive(Deserialize)]
struct Signed {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: String,
    signature_expiration: Option<String>,
}

impl Signed {
    fn of(request: &Request) -> Option<Self> {
        Query::try_from_uri(request.uri())
            .ok()
            .filter(|_| request.uri().path() == "/files")
            .map(|query| query.0)
    }

    fn is_by(&self, token: &str, method: &Method) -> bool {
        let operation = if [Method::GET, Method::HEAD].contains(method) { "read" } else { "write" };
        let fields = [&self.path, operation, &self.username, token]
            .into_iter()
            .chain(self.signature_expiration.as_deref());
        let digest = Sha256::digest(fields.collect::<Vec<_>>().join(":"));
        let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest));
        // A `+` that was not escaped in the URL has become a space.
        same_secret(expected.as_bytes(), self.signature.replace(' ', "+").as_bytes())
    }
}

/// Takes the requests that are meant for a sandbox, and lets the others go on to the API.
pub async fn divert(State(api): State<Arc<Api>>, request: Request, next: Next) -> Response {
    // Some SDKs send the routing headers with API calls too.
    let for_envd = [SANDBOX_ID, ACCESS_TOKEN].iter().any(|name| request.headers().contains_key(*name));
    if is_api_path(request.uri().path()) || !(for_envd || Signed::of(&request).is_some()) {
        return next.run(request).await;
    }
    pass_on(&api, request).await.unwrap_or_else(IntoResponse::into_response)
}

async fn pass_on(api: &Api, request: Request) -> Result<Response, ApiError> {
    let [id, port, token] = [SANDBOX_ID, SANDBOX_PORT, ACCESS_TOKEN].map(|name| {
        request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
    });
    if let Some(port) = port.filter(|port| port.parse() != Ok(AGENT_PORT)) {
        let message = format!("aenv does not forward to a guest's port {port}, only to envd's");
        return Err(ApiError::new(StatusCode::NOT_IMPLEMENTED, message));
    }
    let (signed, method) = (Signed::of(&request), request.method().clone());
    let opens = |secret: &str| {
        token.as_ref().is_some_and(|token| same_secret(secret.as_bytes(), token.as_bytes()))
            || signed.as_ref().is_some_and(|signed| signed.is_by(secret, &method))
    };
    let id = match (id, &token) {
        (Some(id), _) => id,
        // Old SDKs send only the token after a connect.
        (None, Some(token)) => api
            .sandboxes
            .id_with_token(token)
            .ok_or_else(|| gone("the sandbox with this token was not found"))?,
        (None, None) => {
            let signer = api.sandboxes.list().into_iter().find(|view| opens(&view.record.token));
            let unknown =
                || ApiError::new(StatusCode::UNAUTHORIZED, "the signature is not that of any sandbox");
            signer.ok_or_else(unknown)?.record.id.clone()
        }
    };

    let find = || api.sandboxes.get(&id).map_err(|error| gone(error.to_string()));
    let paused = || gone(format!("the sandbox {id} was not found running: it is paused"));
    let sandbox = find()?;
    let view = sandbox.view();
    let terms = &view.record.spec.terms;
    if view.record.state.is_paused() && terms.auto_resume && opens(&view.record.token) {
        let timeout_seconds = terms.timeout_seconds.max(DEFAULT_TIMEOUT_SECONDS);
        sandbox.connect(Connect { timeout_seconds, content: Content::Full }).await?;
    }
    let visit = match sandbox.try_visit() {
        Some(visit) => visit,
        None if request.uri().path() == "/health" => return Ok(StatusCode::NO_CONTENT.into_response()),
        None if opens(&view.record.token) => sandbox.visit().await.map_err(|error| match error {
            Error::NotFound { .. } => gone(error.to_string()),
            _ => error.into(),
        })?,
        None => return Err(ApiError::new(StatusCode::UNAUTHORIZED, "the access token is missing or wrong")),
    };
    match exchange(sandbox.view().guest.ok_or_else(paused)?, visit, request).await {
        Ok(response) => Ok(response),
        Err(_) if find()?.view().record.state.is_paused() => Err(paused()),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            Err(gone("the sandbox is running, but envd's port is not open"))
        }
        Err(error) => Err(gone(format!("the sandbox's envd cannot be reached: {}", describe(&error)))),
    }
}

/// Clients tell a dead sandbox from an unreachable one by the words "was not found" in a 502.
fn gone(message: impl Into<String>) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, message)
}

async fn exchange(guest: Guest, visit: Visit, mut request: Request) -> io::Result<Response> {
    let stream = tokio::time::timeout(CONNECT_TIMEOUT, guest.connect(AGENT_PORT)).await??;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    tokio::spawn(connection.inspect(|_| drop(visit)));

    *request.uri_mut() = request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    let headers = request.headers_mut();
    // The guest is not to learn the API key, which some clients send along with everything.
    for name in [CONNECTION.as_str(), UPGRADE.as_str(), EXPECT.as_str(), super::API_KEY] {
        headers.remove(name);
    }
    if headers.get(AUTHORIZATION).is_some_and(|value| !value.as_bytes().starts_with(b"Basic ")) {
        headers.remove(AUTHORIZATION);
    }
    headers.entry(HOST).or_insert(HeaderValue::from_static("envd"));
    let mut response = sender.send_request(request).await.map_err(io::Error::other)?;
    response.headers_mut().remove(CONNECTION);
    Ok(response.map(Body::new))
}
