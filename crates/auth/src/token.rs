//! Verifies JSON Web Tokens. The key decides which algorithms count, never the token.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jsonwebtoken::{Algorithm, DecodingKey};
use serde_json::{Map, Value};
use settings::{Error, Settings};

use crate::Refusal;
use crate::keys::{self, Family};

const MALFORMED: Refusal = Refusal::Invalid("the token is malformed");

pub(crate) struct Verifier {
    key: DecodingKey,
    algorithms: &'static [Algorithm],
    /// Whether the secret key is text with a line break at its end, which is usually a mistake.
    pub(crate) ends_with_line_break: bool,
    role_claim: String,
    /// The claim, and the value that it must hold.
    audience: Option<(String, String)>,
    skew_seconds: f64,
}

impl Verifier {
    pub(crate) fn new(settings: &Settings) -> Result<Self, Error> {
        let mut ends_with_line_break = false;
        let (key, algorithms) = match (&settings.token_secret_key, &settings.token_public_key) {
            (Some(source), None) => {
                let secret =
                    keys::read(source.expose()).and_then(|secret| keys::check_secret(&secret).map(|()| secret));
                let secret = secret.map_err(|error| Error::of("tokenSecretKey", error.to_string()))?;
                ends_with_line_break = secret.is_ascii() && secret.ends_with(b"\n");
                (DecodingKey::from_secret(&secret), Family::Secret.algorithms())
            }
            (None, Some(source)) => {
                let public = keys::read(source.expose()).and_then(|bytes| keys::public(&bytes));
                let (key, family) = public.map_err(|error| Error::of("tokenPublicKey", error.to_string()))?;
                // As in Pulsar, this names the kind of key: RS256 here admits RS512 tokens too.
                if let Some(name) = &settings.token_public_alg {
                    family.algorithm(name).map_err(|error| Error::of("tokenPublicAlg", error.to_string()))?;
                }
                (key, family.algorithms())
            }
            _ => return Err(Error::of("tokenSecretKey", "tokens need either this or tokenPublicKey")),
        };
        let audience_claim = settings.token_audience_claim.clone().unwrap_or_else(|| "aud".into());
        Ok(Self {
            key,
            algorithms,
            ends_with_line_break,
            role_claim: settings.token_auth_claim.clone(),
            audience: settings.token_audience.clone().map(|audience| (audience_claim, audience)),
            skew_seconds: settings.token_allowed_clock_skew_seconds as f64,
        })
    }

    /// The role, and when the token expires.
    pub(crate) fn verify(&self, token: &str) -> Result<(String, Option<u64>), Refusal> {
        let (signed, signature) = token.rsplit_once('.').ok_or(MALFORMED)?;
        let (header, claims) = signed.split_once('.').ok_or(MALFORMED)?;
        let header = object(header)?;
        let algorithm = header.get("alg").and_then(Value::as_str).and_then(|name| name.parse().ok());
        let algorithm = (algorithm.filter(|algorithm| self.algorithms.contains(algorithm)))
            .ok_or(Refusal::Invalid("the token's algorithm does not suit the broker's key"))?;
        if jsonwebtoken::crypto::verify(signature, signed.as_bytes(), &self.key, algorithm) != Ok(true) {
            return Err(Refusal::Invalid("the token's signature is wrong"));
        }
        if header.contains_key("crit") || header.contains_key("zip") {
            return Err(Refusal::Invalid("the token needs a JWT extension that is not supported"));
        }

        let claims = object(claims)?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let expires = time(&claims, "exp")?.map(|seconds| seconds + self.skew_seconds);
        if expires.is_some_and(|expires| expires <= now) {
            return Err(Refusal::Invalid("the token has expired"));
        }
        if time(&claims, "nbf")?.is_some_and(|start| start - self.skew_seconds > now) {
            return Err(Refusal::Invalid("the token is not valid yet"));
        }
        if let Some((claim, audience)) = &self.audience
            && !texts(&claims, claim).any(|named| named == audience)
        {
            return Err(Refusal::Invalid("the token is not for this broker's audience"));
        }
        let role = texts(&claims, &self.role_claim).next().ok_or(Refusal::Invalid("the token names no role"))?;
        Ok((role.to_owned(), expires.map(|seconds| (seconds * 1000.0).ceil() as u64)))
    }
}

fn object(part: &str) -> Result<Map<String, Value>, Refusal> {
    let json = BASE64_URL_SAFE_NO_PAD.decode(part).map_err(|_| MALFORMED)?;
    serde_json::from_slice(&json).map_err(|_| MALFORMED)
}

/// A time that cannot be read must not pass for a token without one.
fn time(claims: &Map<String, Value>, name: &str) -> Result<Option<f64>, Refusal> {
    let claim = claims.get(name).filter(|value| !value.is_null());
    claim.map(|value| value.as_f64().ok_or(Refusal::Invalid("a time in the token is not a number"))).transpose()
}

/// A claim that is a string or a list of them.
fn texts<'a>(claims: &'a Map<String, Value>, name: &str) -> impl Iterator<Item = &'a str> {
    let values = match claims.get(name) {
        Some(Value::Array(values)) => values.as_slice(),
        other => other.map_or(&[][..], std::slice::from_ref),
    };
    values.iter().filter_map(Value::as_str)
}
