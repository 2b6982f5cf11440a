//! Who may call, and as which user.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use http::HeaderMap;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::error::{Code, Error, Result};

pub const TOKEN_HEADER: &str = "x-access-token";

pub fn check_token(token: &str, headers: &HeaderMap) -> Result<()> {
    let given = headers.get(TOKEN_HEADER).map_or(&[][..], |value| value.as_bytes());
    if token.is_empty() || !bool::from(given.ct_eq(token.as_bytes())) {
        return Err(Error::new(Code::Unauthenticated, "the access token is missing or wrong"));
    }
    Ok(())
}

/// What a signed URL allows.
pub struct Grant<'a> {
    pub path: &'a str,
    /// `read` or `write`.
    pub operation: &'a str,
    pub username: &'a str,
    pub expiry_unix_seconds: Option<i64>,
}

impl Grant<'_> {
    pub fn check(&self, token: &str, signature: &str) -> Result<()> {
        let mut text = format!("{}:{}:{}:{token}", self.path, self.operation, self.username);
        if let Some(expiry) = self.expiry_unix_seconds {
            text += &format!(":{expiry}");
        }
        let expected = format!("v1_{}", STANDARD_NO_PAD.encode(Sha256::digest(text)));
        // A `+` that the client did not escape arrives as a space.
        let given = signature.replace(' ', "+");
        if token.is_empty() || !bool::from(given.as_bytes().ct_eq(expected.as_bytes())) {
            return Err(Error::new(Code::Unauthenticated, "the signature is wrong"));
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().cast_signed();
        if self.expiry_unix_seconds.is_some_and(|expiry| expiry < now) {
            return Err(Error::new(Code::Unauthenticated, "the signature has expired"));
        }
        Ok(())
    }
}

/// The user that an RPC names. It comes as basic authentication with no password, and may itself hold a colon.
pub fn named_user(headers: &HeaderMap) -> Result<Option<String>> {
    let Some(encoded) =
        headers.get(http::header::AUTHORIZATION).and_then(|v| v.as_bytes().strip_prefix(b"Basic "))
    else {
        return Ok(None);
    };
    let decoded = STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let pair = decoded.ok_or_else(|| Error::new(Code::Unauthenticated, "the user's name is malformed"))?;
    Ok(Some(pair.rsplit_once(':').map_or(&*pair, |(name, _password)| name).to_owned()))
}
