use std::time::{SystemTime, UNIX_EPOCH};

use auth::keys::{self, Signer};
use auth::{Authenticator, Identity, Peer, Refusal};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::authenticator;

const SECRET: &[u8] = &[7; 64];

fn with_secret(more: &[(&str, &str)]) -> Authenticator {
    authenticator("token", &[&[("tokenSecretKey", &*keys::data_url(SECRET))], more].concat()).unwrap()
}

fn sign(claims: Value) -> String {
    Signer::secret(SECRET).unwrap().sign(&claims).unwrap()
}

async fn login(authenticator: &Authenticator, token: &str) -> Result<Identity, Refusal> {
    authenticator.connect(Some("token"), token.as_bytes(), &Peer::default()).await
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

#[tokio::test]
async fn a_token_gives_its_role_and_its_expiry() {
    let authenticator = with_secret(&[("tokenAuthClaim", "roles")]);
    let expiry = now() + 1000;
    let token = sign(json!({"sub": "other", "roles": ["till", "second"], "exp": expiry, "aud": "unchecked"}));
    let identity = login(&authenticator, &format!("{token}\n")).await.unwrap();
    assert_eq!((&*identity.role, identity.expires), ("till", Some(expiry * 1000)));
    let header = format!("bearer {token}");
    assert_eq!(authenticator.http(Some(header.as_bytes()), &Peer::default()).await, Ok(identity));
}

#[tokio::test]
async fn flawed_claims_are_refused_by_name() {
    let authenticator = with_secret(&[("tokenAudience", "orders"), ("tokenAllowedClockSkewSeconds", "300")]);
    let token = |name: &str, value: Value| {
        let mut claims = json!({"sub": "till", "aud": ["billing", "orders"]});
        claims[name] = value;
        sign(claims)
    };
    for within_skew in [token("exp", json!(now() - 100)), token("nbf", json!(now() + 100))] {
        assert!(login(&authenticator, &within_skew).await.is_ok());
    }
    let cases = [
        (token("exp", json!(now() - 400)), "expired"),
        (token("exp", json!(-1)), "expired"),
        (token("exp", json!("never")), "not a number"),
        (token("nbf", json!(now() + 400)), "not valid yet"),
        (token("aud", json!("order")), "audience"),
        (token("sub", json!(7)), "no role"),
        (token("sub", json!("")), "1 to 1024 bytes"),
        (token("sub", json!("r".repeat(1025))), "1 to 1024 bytes"),
        (token("padding", json!("p".repeat(40_000))), "longer than"),
    ];
    for (token, words) in cases {
        let refusal = login(&authenticator, &token).await.unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[tokio::test]
async fn no_changed_or_shortened_token_passes() {
    let authenticator = with_secret(&[]);
    let token = sign(json!({"sub": "till"}));
    for at in 0..token.len() {
        let other = if &token[at..=at] == "Q" { "g" } else { "Q" };
        assert!(login(&authenticator, &[&token[..at], other, &token[at + 1..]].concat()).await.is_err(), "{at}");
        assert!(login(&authenticator, &token[..at]).await.is_err(), "{at}");
    }
}

#[tokio::test]
async fn only_a_caller_who_brings_nothing_is_anonymous() {
    let open = with_secret(&[("anonymousUserRole", "guest")]);
    let peer = Peer::default();
    assert_eq!(&*open.connect(None, b"", &peer).await.unwrap().role, "guest");
    assert_eq!(&*open.http(None, &peer).await.unwrap().role, "guest");
    assert!(login(&open, "").await.is_err());
    assert_eq!(open.connect(Some("tls"), b"", &peer).await, Err(Refusal::Method));
    assert_eq!(open.http(Some(b"Basic YTpi"), &peer).await, Err(Refusal::Method));
    assert_eq!(with_secret(&[]).connect(Some("none"), b"", &peer).await, Err(Refusal::Missing));
}

#[tokio::test]
async fn a_refresh_keeps_the_role() {
    let authenticator = with_secret(&[("anonymousUserRole", "guest")]);
    let peer = Peer::default();
    let till = sign(json!({"sub": "till"}));
    let root = sign(json!({"sub": "root"}));
    let current = login(&authenticator, &till).await.unwrap();
    assert!(authenticator.refresh(&current, Some("token"), till.as_bytes(), &peer).await.is_ok());
    assert_eq!(authenticator.refresh(&current, Some("token"), root.as_bytes(), &peer).await, Err(Refusal::RoleChanged));
    assert_eq!(authenticator.refresh(&current, None, b"", &peer).await, Err(Refusal::RoleChanged));
}

#[tokio::test]
async fn a_public_key_verifies_its_own_pairs_tokens_in_der_and_pem() {
    let pair = keys::new_pair().unwrap();
    let other = keys::new_pair().unwrap();
    let token = |pair: &keys::Pair| Signer::private(&pair.private).unwrap().sign(&json!({"sub": "till"})).unwrap();
    let pem = format!(
        "-----BEGIN PUBLIC KEY-----\r\n{}\r\n-----END PUBLIC KEY-----\r\n",
        BASE64_STANDARD.encode(&pair.public)
    );
    for key in [&pair.public, pem.as_bytes()] {
        let authenticator = authenticator("token", &[("tokenPublicKey", &keys::data_url(key))]).unwrap();
        assert!(login(&authenticator, &token(&pair)).await.is_ok());
        assert!(login(&authenticator, &token(&other)).await.is_err());
        assert!(login(&authenticator, &sign(json!({"sub": "till"}))).await.is_err());
    }
}

#[test]
fn a_key_is_read_from_each_kind_of_source() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my key").display().to_string();
    std::fs::write(&path, SECRET).unwrap();
    let urls = [format!("file://{}", path.replace(' ', "%20")), format!("file:{path}"), keys::data_url(SECRET)];
    for source in urls.into_iter().chain([path, BASE64_STANDARD.encode(SECRET)]) {
        assert_eq!(keys::read(&source).unwrap(), SECRET, "{source}");
    }
}

#[test]
fn an_unfit_key_stops_the_start_and_is_not_shown() {
    let pair = keys::new_pair().unwrap();
    let public = keys::data_url(&pair.public);
    let private = keys::data_url(&pair.private);
    let cases: [(&[_], _); 8] = [
        (&[("tokenSecretKey", "data:,hunter2")], "at least 32 bytes"),
        (&[("tokenSecretKey", "hunter2!")], "no such file"),
        (&[("tokenSecretKey", "/unmounted/secrets/whose/path/is/valid/base64/too000")], "cannot read"),
        (&[("tokenSecretKey", "/etc/A/missing/file/whose/path/is/valid/base64/too00")], "cannot read"),
        (&[("tokenSecretKey", &*public)], "this is a public key"),
        (&[("tokenPublicKey", &*private)], "this is a private key"),
        (&[("tokenPublicKey", "data:,hunter2")], "expected a public key"),
        (&[("tokenPublicKey", &*public), ("tokenPublicAlg", "RS256")], "does not suit"),
    ];
    for (settings, words) in cases {
        let error = authenticator("token", settings).err().unwrap().to_string();
        assert!(error.contains(words) && !error.contains("hunter2"), "{error}");
    }
    for length in 0..pair.public.len() {
        assert!(authenticator("token", &[("tokenPublicKey", &keys::data_url(&pair.public[..length]))]).is_err());
    }
}
