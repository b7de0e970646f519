//! No bytes pass as a token without the key. Any claims that are signed with it give a role or a refusal, and any bytes
//! given as a key are used or refused.

#![no_main]

use std::sync::LazyLock;

use auth::keys::{self, Signer};
use auth::{Authenticator, Peer, ROLE_BYTES_MAX};
use futures::executor::block_on;
use libfuzzer_sys::fuzz_target;
use settings::Settings;

const SECRET: [u8; 32] = [7; 32];

static WITH_SECRET: LazyLock<Authenticator> = LazyLock::new(|| authenticator("tokenSecretKey", &SECRET).unwrap());

fn authenticator(setting: &str, key: &[u8]) -> Result<Authenticator, settings::Error> {
    let mut settings = Settings::default();
    settings.set("authenticationEnabled", "true")?;
    settings.set("authenticationProviders", "token")?;
    settings.set(setting, &keys::data_url(key))?;
    Authenticator::new(&settings)
}

fuzz_target!(|bytes: &[u8]| {
    let peer = Peer::default();
    assert!(block_on(WITH_SECRET.connect(Some("token"), bytes, &peer)).is_err());
    assert!(block_on(WITH_SECRET.http(Some(bytes), &peer)).is_err());

    if let Ok(claims) = serde_json::from_slice::<serde_json::Value>(bytes) {
        let token = Signer::secret(&SECRET).unwrap().sign(&claims).unwrap();
        if let Ok(identity) = block_on(WITH_SECRET.connect(Some("token"), token.as_bytes(), &peer)) {
            assert!((1..=ROLE_BYTES_MAX).contains(&identity.role.len()));
            assert!(claims["sub"] == *identity.role || claims["sub"].is_array());
        }
    }

    if let Ok(with_public_key) = authenticator("tokenPublicKey", bytes) {
        assert!(block_on(with_public_key.connect(Some("token"), bytes, &peer)).is_err());
    }
    let _ = Signer::private(bytes).and_then(|signer| signer.sign(&serde_json::Value::Null));
});
