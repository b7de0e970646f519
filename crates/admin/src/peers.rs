//! Sends part of a call on to the broker that owns that part.
//!
//! The caller's `Authorization` header goes with it, so that the other broker checks the same role. A caller that has none, as
//! with a client certificate, is stood in for by `brokerClientAuthenticationParameters`. The query names the caller's role,
//! so that the reply shows no more than that role may see. Files are read for each call that needs them, so renewed ones are
//! picked up.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::http::header::{AUTHORIZATION, LOCATION};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cluster::Addresses;
use percent_encoding::percent_decode_str;
use reqwest::{Client, Response, redirect};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use serde::Deserialize;
use settings::Settings;
use tokio::sync::OnceCell;

use crate::body::Body;
use crate::head::{Head, encode};
use crate::memory::ReplyMemory;
use crate::refusal::{Refusal, Result};

/// The query parameter that names the role for which a call is sent on.
pub(crate) const ON_BEHALF_OF: &str = "onBehalfOf";

const REDIRECTS_MAX: usize = 5;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_TIMEOUT: Duration = Duration::from_secs(50);

/// One call's connections to other brokers.
#[derive(Default)]
pub(crate) struct Peers(OnceCell<Client>);

/// The certificate that the broker shows to other brokers.
struct Identity {
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

/// Checks that the files for calling other brokers can be used.
pub(crate) fn check(settings: &Settings) -> io::Result<()> {
    own_credentials(settings)?;
    authorities(settings).map(drop)
}

impl Peers {
    /// Sends a request to `path` on `owner`, follows its redirects, and gives the response if that is a success.
    pub(crate) async fn send(
        &self,
        settings: Arc<Settings>,
        head: &Head,
        role: &str,
        body: &Body,
        owner: &Addresses,
        path: &str,
    ) -> Result<Response> {
        // The client would resolve such a segment, and so call a route that the caller was never checked for.
        if path.split('/').any(|segment| matches!(&*percent_decode_str(segment).collect::<Vec<_>>(), b"." | b"..")) {
            return Err(Refusal::not_allowed(
                "The names \".\" and \"..\" cannot be passed on to another broker; call each partition or bundle by itself",
            ));
        }
        let client = self.0.get_or_try_init(|| client_for(settings, head)).await?;
        let mut url = format!("{}&{ON_BEHALF_OF}={}", head.url_on(owner, path)?, encode(role));
        for _ in 0..REDIRECTS_MAX {
            let request = client.request(head.parts.method.clone(), &url).body(body.bytes());
            let response = request.send().await.map_err(unreachable)?;
            let status = response.status();
            let location = response.headers().get(LOCATION).and_then(|location| location.to_str().ok());
            match location.filter(|_| status == StatusCode::TEMPORARY_REDIRECT) {
                Some(location) => location.clone_into(&mut url),
                None if status.is_success() => return Ok(response),
                None => return Err(refusal_of(response).await),
            }
        }
        Err(Refusal::unavailable("Its ownership is moving; try again"))
    }
}

/// Reads another broker's reply, which is reserved by its stated length before it is held.
pub(crate) async fn read_body(mut response: Response, memory: &ReplyMemory) -> Result<Vec<u8>> {
    let stated = response.content_length().unwrap_or(0).try_into().unwrap_or(usize::MAX);
    memory.reserve(stated)?;
    let mut bytes = Vec::with_capacity(stated);
    while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
        memory.reserve((bytes.len() + chunk.len()).saturating_sub(stated.max(bytes.len())))?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

async fn refusal_of(response: Response) -> Refusal {
    #[derive(Deserialize)]
    struct Explanation {
        reason: String,
    }
    let status = response.status();
    let explanation = response.json::<Explanation>().await;
    let reason = explanation.as_ref().map_or("Another broker refused it", |explanation| &explanation.reason);
    match status {
        StatusCode::UNAUTHORIZED => Refusal::internal(format!(
            "Another broker did not let this one in; see brokerClientAuthenticationParameters: {reason}"
        )),
        _ => Refusal::new(status, reason),
    }
}

fn unreachable(error: reqwest::Error) -> Refusal {
    let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let causes = chain.map(ToString::to_string).collect::<Vec<_>>().join(": ");
    Refusal::unavailable(format!("Cannot reach the broker that owns part of it: {causes}"))
}

async fn client_for(settings: Arc<Settings>, head: &Head) -> Result<Client> {
    let header = head.parts.headers.get(AUTHORIZATION).cloned();
    let built = tokio::task::spawn_blocking(move || client(&settings, header)).await;
    built.map_err(Refusal::unavailable)?.map_err(Refusal::internal)
}

fn client(settings: &Settings, header: Option<HeaderValue>) -> io::Result<Client> {
    let (own_header, identity) = own_credentials(settings)?;
    let headers: HeaderMap = header.or(own_header).map(|value| (AUTHORIZATION, value)).into_iter().collect();
    let tls = tls_config(settings, identity, authorities(settings)?).map_err(io::Error::other)?;
    let builder = Client::builder().no_proxy().redirect(redirect::Policy::none()).default_headers(headers);
    let builder = builder.connect_timeout(CONNECT_TIMEOUT).timeout(REPLY_TIMEOUT);
    builder.tls_backend_preconfigured(tls).build().map_err(io::Error::other)
}

/// reqwest can build this too, but it would refuse an identity of X.509 version 1, which other brokers accept.
fn tls_config(
    settings: &Settings,
    identity: Option<Identity>,
    authorities: Vec<CertificateDer<'static>>,
) -> std::result::Result<ClientConfig, rustls::Error> {
    let provider = Arc::new(auth::crypto_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
    let mut roots = RootCertStore::empty();
    authorities.into_iter().try_for_each(|authority| roots.add(authority))?;
    let trusts_system = roots.is_empty() && settings.web_service_port_tls.is_some();
    let by_system = trusts_system.then(|| builder.clone().with_platform_verifier().ok());
    let builder = by_system.flatten().unwrap_or_else(|| builder.with_root_certificates(roots));
    let Some(Identity { chain, key }) = identity else { return Ok(builder.with_no_client_auth()) };
    let certified = CertifiedKey::new(chain, provider.key_provider.load_private_key(key)?);
    Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(certified))))
}

/// Gives `None` unless the text holds at least one certificate, and none that is damaged.
fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let found: Option<Vec<_>> = CertificateDer::pem_slice_iter(pem).map(|certificate| certificate.ok()).collect();
    found.filter(|found| !found.is_empty())
}

fn authorities(settings: &Settings) -> io::Result<Vec<CertificateDer<'static>>> {
    let (key, path) = match (&settings.broker_client_trust_certs_file_path, &settings.tls_trust_certs_file_path) {
        _ if settings.web_service_port_tls.is_none() => return Ok(Vec::new()),
        (Some(path), _) => ("brokerClientTrustCertsFilePath", path),
        (None, Some(path)) => ("tlsTrustCertsFilePath", path),
        (None, None) => return Ok(Vec::new()),
    };
    let found = certificates(&read(key, path)?);
    found.ok_or_else(|| io::Error::other(format!("{key}: expected certificates in PEM")))
}

fn own_credentials(settings: &Settings) -> io::Result<(Option<HeaderValue>, Option<Identity>)> {
    const KEY: &str = "brokerClientAuthenticationParameters";
    let Some(text) = &settings.broker_client_authentication_parameters else { return Ok((None, None)) };
    let fields = parameters(text.expose());
    let field = |name: &str| fields.get(name).map(|value| value.trim());
    let file = |path: &str| read(KEY, Path::new(path.trim_start_matches("file:").strip_prefix("//").unwrap_or(path)));
    let header = match (field("token"), field("file"), field("userId").zip(field("password"))) {
        (Some(token), ..) => Some(format!("Bearer {token}")),
        (_, Some(path), _) => Some(format!("Bearer {}", String::from_utf8_lossy(&file(path)?).trim())),
        (.., Some((user, password))) => Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))),
        _ => None,
    };
    let invalid = |what| io::Error::other(format!("{KEY}: {what}"));
    let header =
        header.map(HeaderValue::try_from).transpose().map_err(|_| invalid("the token is not one line of text"))?;
    let Some((certificate, key)) = field("tlsCertFile").zip(field("tlsKeyFile")) else { return Ok((header, None)) };
    let pem = [file(certificate)?, file(key)?].join(&b'\n');
    let found = certificates(&pem).zip(PrivateKeyDer::from_pem_slice(&pem).ok());
    let (chain, key) = found.ok_or_else(|| invalid("expected a certificate and a private key in PEM"))?;
    Ok((header, Some(Identity { chain, key })))
}

/// The forms that Pulsar's plugins take: a JSON object, `name:value,name:value`, or a bare token.
fn parameters(text: &str) -> BTreeMap<String, String> {
    if text.starts_with('{') {
        return serde_json::from_str(text).unwrap_or_default();
    }
    let pairs = text.split(',').map(|pair| pair.split_once(':').unwrap_or(("token", pair)));
    pairs.map(|(name, value)| (name.trim().to_owned(), value.to_owned())).collect()
}

fn read(key: &str, path: &Path) -> io::Result<Vec<u8>> {
    let bytes =
        std::fs::read(path).map_err(|error| io::Error::other(format!("{key}: cannot read {path:?}: {error}")))?;
    Ok(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes).to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(parameters: &str) -> io::Result<Option<HeaderValue>> {
        let mut settings = Settings::default();
        settings.set("brokerClientAuthenticationParameters", parameters).unwrap();
        own_credentials(&settings).map(|(header, _)| header)
    }

    #[test]
    fn the_brokers_own_credentials_come_in_pulsars_forms() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("token");
        std::fs::write(&path, "a.b.c\r\n").unwrap();
        let files = [format!("file://{}", path.display()), format!("file:{}", path.display())];
        for form in ["token:a.b.c", "a.b.c", r#"{"token": "a.b.c"}"#, &files[0], &files[1]] {
            assert_eq!(header(form).unwrap().unwrap(), "Bearer a.b.c", "{form}");
        }
        assert_eq!(header(r#"{"userId": "a", "password": "b"}"#).unwrap().unwrap(), "Basic YTpi");
        let error = header(&format!("{}-missing", files[0])).unwrap_err().to_string();
        assert!(error.starts_with("brokerClientAuthenticationParameters"), "{error}");
    }
}
