//! Answers a registry's challenge, with a password or with a token from the service that it names.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Method, Response, Url};
use serde::Deserialize;

use crate::credentials::{self, Login};
use crate::transport::{self, Transport};
use crate::{Error, Result};

const MAX_TOKEN_ANSWER: usize = 1 << 20;
/// What the token protocol says to assume.
const DEFAULT_LIFETIME_SECONDS: u32 = 60;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Challenge {
    Basic,
    Bearer { realm: Url, service: Option<String> },
}

/// What came of a challenge.
pub(crate) struct Grant {
    pub challenge: Challenge,
    pub header: HeaderValue,
    pub anonymous: bool,
    renew_at: Option<Instant>,
}

#[derive(Deserialize)]
struct TokenAnswer {
    token: Option<String>,
    access_token: Option<String>,
    expires_in: Option<u32>,
}

impl Challenge {
    /// A token is preferred if both are offered.
    pub fn find(headers: &HeaderMap) -> Option<Self> {
        let offers = || headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let bearer = offers().find_map(|offer| {
            let start = offer.to_ascii_lowercase().find("bearer ")? + "bearer ".len();
            let mut parameters = parameters(&offer[start..]);
            let realm = parameters.get("realm")?.parse().ok()?;
            Some(Self::Bearer { realm, service: parameters.remove("service") })
        });
        bearer
            .or(offers().any(|offer| offer.to_ascii_lowercase().starts_with("basic")).then_some(Self::Basic))
    }

    pub async fn answer(self, transport: &Transport, host: &str, scope: &str) -> Result<Grant> {
        let login = credentials::find(transport.settings.docker_config.as_deref(), host).await?;
        let (header, lifetime) = match (&self, &login) {
            (_, Some(Login::RegistryToken(token))) => (format!("Bearer {token}"), None),
            (Self::Basic, Some(Login::Password { user, password })) => {
                (format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))), None)
            }
            (Self::Basic, _) => return Err(Error::LoginNeeded { host: host.into(), detail: String::new() }),
            (Self::Bearer { realm, service }, login) => {
                let mut fields = vec![("scope", scope)];
                fields.extend(service.as_deref().map(|service| ("service", service)));
                let (token, lifetime) = fetch_token(transport, host, realm, fields, login.as_ref()).await?;
                (format!("Bearer {token}"), Some(lifetime))
            }
        };
        let mut header = HeaderValue::try_from(header)
            .map_err(|_| Error::protocol(host, "has a token that cannot be sent in a header"))?;
        header.set_sensitive(true);
        // Early, so that a token does not run out on its way.
        let renew_at = lifetime.map(|lifetime| Instant::now() + lifetime.mul_f64(0.9));
        Ok(Grant { challenge: self, header, anonymous: login.is_none(), renew_at })
    }
}

impl Grant {
    pub fn is_expired(&self) -> bool {
        self.renew_at.is_some_and(|renew_at| Instant::now() >= renew_at)
    }
}

pub(crate) async fn refusal(host: &str, anonymous: bool, response: Response) -> Error {
    let (host, detail) = (host.to_owned(), transport::detail(response).await);
    if anonymous { Error::LoginNeeded { host, detail } } else { Error::LoginRefused { host, detail } }
}

async fn fetch_token<'a>(
    transport: &Transport,
    host: &str,
    realm: &Url,
    mut fields: Vec<(&str, &'a str)>,
    login: Option<&'a Login>,
) -> Result<(String, Duration)> {
    let request = match login {
        Some(Login::IdentityToken(token)) => {
            fields.extend([("grant_type", "refresh_token"), ("client_id", "aenv"), ("refresh_token", token)]);
            // A form is encoded as a query is.
            let mut form = realm.clone();
            form.query_pairs_mut().clear().extend_pairs(fields);
            (transport.request(Method::POST, realm.clone())?)
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                .body(form.query().unwrap_or_default().to_owned())
        }
        Some(Login::Password { user, password }) => {
            fields.push(("account", user));
            transport.request(Method::GET, realm.clone())?.query(&fields).basic_auth(user, Some(password))
        }
        _ => transport.request(Method::GET, realm.clone())?.query(&fields),
    };
    let response = transport.send(request).await?;
    match response.status().as_u16() {
        200..=299 => {}
        // OAuth answers a bad refresh token with 400.
        400 | 401 | 403 => return Err(refusal(host, login.is_none(), response).await),
        _ => return Err(transport::failure(response, "token service").await),
    }
    let body = transport::body(response, MAX_TOKEN_ANSWER).await?.unwrap_or_default();
    let granted = serde_json::from_slice(&body).ok().and_then(|answer: TokenAnswer| {
        let token = answer.token.into_iter().chain(answer.access_token).find(|token| !token.is_empty())?;
        let seconds = answer.expires_in.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_LIFETIME_SECONDS);
        Some((token, Duration::from_secs(seconds.into())))
    });
    granted.ok_or_else(|| Error::protocol(realm.authority(), "answered a login with no token"))
}

/// `name=value` or `name="value"`, with commas between them and perhaps inside the quotes.
fn parameters(mut text: &str) -> HashMap<String, String> {
    let mut parameters = HashMap::new();
    while let Some((name, rest)) = text.split_once('=') {
        let (value, rest) = match rest.trim_start().strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').unwrap_or((quoted, "")),
            None => rest.split_once(',').unwrap_or((rest, "")),
        };
        parameters.entry(name.trim_matches([',', ' ']).to_ascii_lowercase()).or_insert(value.trim().into());
        text = rest;
    }
    parameters
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenges_are_read_in_all_their_spellings() {
        let bearer = |service: Option<&str>| {
            let realm = "https://a.example/t?x=1,2".parse().unwrap();
            Some(Challenge::Bearer { realm, service: service.map(Into::into) })
        };
        for (header, expected) in [
            (
                r#"Bearer scope="r:a:pull,push",realm="https://a.example/t?x=1,2",service="s""#,
                bearer(Some("s")),
            ),
            (r#"bearer Service=s, Realm="https://a.example/t?x=1,2""#, bearer(Some("s"))),
            (r#"Basic realm="r", Bearer realm="https://a.example/t?x=1,2""#, bearer(None)),
            (r#"BASIC realm="r""#, Some(Challenge::Basic)),
            ("Negotiate", None),
        ] {
            let headers = HeaderMap::from_iter([(WWW_AUTHENTICATE, HeaderValue::from_static(header))]);
            assert_eq!(Challenge::find(&headers), expected, "{header}");
        }
    }
}
