//! Reads and makes the keys for tokens, in the forms that Pulsar's `tokens` tool writes, and signs tokens.

use std::io::Read;
use std::path::Path;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::prelude::BASE64_STANDARD;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header};
use percent_encoding::percent_decode_str;
use pkcs1::{RsaPrivateKeyRef, RsaPublicKeyRef};
use pkcs8::PrivateKeyInfoRef;
use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{self, EcdsaKeyPair, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use x509_cert::der::asn1::BitStringRef;
use x509_cert::der::oid::db::rfc5912::{ID_EC_PUBLIC_KEY, RSA_ENCRYPTION, SECP_256_R_1, SECP_384_R_1};
use x509_cert::der::oid::db::rfc8410::ID_ED_25519;
use x509_cert::der::{Decode, Encode};
use x509_cert::spki::{AlgorithmIdentifierRef, SubjectPublicKeyInfoRef};

use crate::certificate;

/// The largest file of keys, certificates or passwords that is read.
pub const FILE_BYTES_MAX: u64 = 4 << 20;

const SECRET_BYTES_MIN: usize = 32;
const RSA_BITS: std::ops::RangeInclusive<usize> = 2048..=8192;

/// A key that cannot be read, made or used. The text never holds the key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct KeyError(String);

fn problem(text: impl Into<String>) -> KeyError {
    KeyError(text.into())
}

/// The bytes that a `file:` URL, a `data:` URL, a path or plain base64 stands for.
pub fn read(source: &str) -> Result<Vec<u8>, KeyError> {
    if let Some(rest) = source.strip_prefix("file:") {
        let path = rest.strip_prefix("//").unwrap_or(rest);
        let decoded = percent_decode_str(path).decode_utf8_lossy();
        return read_file(Path::new(if Path::new(path).exists() { path } else { &decoded }));
    }
    if let Some((kind, data)) = source.strip_prefix("data:").and_then(|rest| rest.split_once(',')) {
        if !kind.ends_with("base64") {
            return Ok(percent_decode_str(data).collect());
        }
        return base64(data).ok_or_else(|| problem("the data: URL is not valid base64"));
    }
    // A path can be valid base64 too, and the path of a missing file must not become a key that anyone can guess.
    let path = Path::new(source);
    let looks_like_a_path = source.contains('/') && !source.contains(|c: char| c.is_ascii_uppercase());
    if looks_like_a_path || path.ancestors().any(|part| part.file_name().is_some() && part.exists()) {
        return read_file(path);
    }
    base64(source).ok_or_else(|| problem("there is no such file, and it is not a file: URL, a data: URL or base64"))
}

/// Reads a file of up to [`FILE_BYTES_MAX`].
pub fn read_file(path: &Path) -> Result<Vec<u8>, KeyError> {
    let mut bytes = Vec::new();
    let outcome = std::fs::File::open(path).and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes));
    match outcome.map_err(|error| problem(format!("cannot read {}: {error}", path.display())))? as u64 {
        ..=FILE_BYTES_MAX => Ok(bytes),
        _ => Err(problem(format!("{} is larger than {FILE_BYTES_MAX} bytes", path.display()))),
    }
}

/// Decodes either alphabet, with or without padding and line breaks.
fn base64(text: &str) -> Option<Vec<u8>> {
    const CONFIG: GeneralPurposeConfig =
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let compact: String = text.split_whitespace().collect();
    let alphabets = [base64::alphabet::STANDARD, base64::alphabet::URL_SAFE];
    alphabets.iter().find_map(|alphabet| GeneralPurpose::new(alphabet, CONFIG).decode(&compact).ok())
}

/// A key as a value for `tokenSecretKey` or `tokenPublicKey`.
pub fn data_url(key: &[u8]) -> String {
    format!("data:;base64,{}", BASE64_STANDARD.encode(key))
}

/// A new secret key, long enough for HS256, HS384 and HS512.
pub fn new_secret() -> Result<Vec<u8>, KeyError> {
    let mut secret = vec![0; 64];
    SystemRandom::new().fill(&mut secret).map_err(|_| problem("the system gave no random bytes"))?;
    Ok(secret)
}

/// A private key in PKCS #8 and its public key, both in DER.
#[non_exhaustive]
pub struct Pair {
    /// Signs tokens.
    pub private: Vec<u8>,
    /// Verifies them.
    pub public: Vec<u8>,
}

/// A new key pair for ES256.
pub fn new_pair() -> Result<Pair, KeyError> {
    let algorithm = &signature::ECDSA_P256_SHA256_FIXED_SIGNING;
    let random = SystemRandom::new();
    let failed = || problem("the system gave no random bytes");
    let private = EcdsaKeyPair::generate_pkcs8(algorithm, &random).map_err(|_| failed())?;
    let pair = EcdsaKeyPair::from_pkcs8(algorithm, private.as_ref(), &random).map_err(|_| failed())?;
    let algorithm = AlgorithmIdentifierRef { oid: ID_EC_PUBLIC_KEY, parameters: Some((&SECP_256_R_1).into()) };
    let public = BitStringRef::from_bytes(pair.public_key().as_ref())
        .and_then(|subject_public_key| SubjectPublicKeyInfoRef { algorithm, subject_public_key }.to_der())
        .map_err(|error| problem(format!("cannot encode the public key: {error}")))?;
    Ok(Pair { private: private.as_ref().to_vec(), public })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Secret,
    Rsa,
    P256,
    P384,
    Ed25519,
}

impl Family {
    fn of(algorithm: &AlgorithmIdentifierRef<'_>) -> Result<Self, KeyError> {
        match (algorithm.oid, algorithm.parameters_oid()) {
            (RSA_ENCRYPTION, _) => Ok(Self::Rsa),
            (ID_EC_PUBLIC_KEY, Ok(SECP_256_R_1)) => Ok(Self::P256),
            (ID_EC_PUBLIC_KEY, Ok(SECP_384_R_1)) => Ok(Self::P384),
            (ID_ED_25519, _) => Ok(Self::Ed25519),
            _ => Err(problem("this kind of key is not supported; use RSA, P-256, P-384 or Ed25519")),
        }
    }

    /// The algorithms that suit such a key. The first is the usual one.
    pub(crate) fn algorithms(self) -> &'static [Algorithm] {
        use Algorithm::*;
        match self {
            Self::Secret => &[HS256, HS384, HS512],
            Self::Rsa => &[RS256, RS384, RS512, PS256, PS384, PS512],
            Self::P256 => &[ES256],
            Self::P384 => &[ES384],
            Self::Ed25519 => &[EdDSA],
        }
    }

    pub(crate) fn algorithm(self, name: &str) -> Result<Algorithm, KeyError> {
        let suited = self.algorithms();
        let found = suited.iter().find(|algorithm| format!("{algorithm:?}").eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| problem(format!("{name:?} does not suit the key, which is for {suited:?}")))
    }
}

pub(crate) fn check_secret(secret: &[u8]) -> Result<(), KeyError> {
    if secret.len() < SECRET_BYTES_MIN {
        let length = secret.len();
        return Err(problem(format!("a secret key needs at least {SECRET_BYTES_MIN} bytes, and this has {length}")));
    }
    if public(secret).is_ok() {
        return Err(problem("this is a public key, with which anyone could sign; give it as tokenPublicKey"));
    }
    Ok(())
}

/// The DER in a key file, which may also be PEM or bare base64.
fn to_der(bytes: &[u8]) -> Vec<u8> {
    let decoded = str::from_utf8(bytes).ok().and_then(|text| {
        let body = text.split_once("-----BEGIN").and_then(|(_, rest)| rest.split("-----").nth(1));
        base64(body.unwrap_or(text.trim_start_matches('\u{feff}')))
    });
    decoded.unwrap_or_else(|| bytes.to_vec())
}

/// Reads a `SubjectPublicKeyInfo`, a PKCS #1 public key, or the key of a certificate.
pub(crate) fn public(bytes: &[u8]) -> Result<(DecodingKey, Family), KeyError> {
    let bytes = to_der(bytes);
    let certified = certificate::parse(&bytes).map(|found| found.tbs_certificate().subject_public_key_info().to_der());
    let bytes = certified.and_then(Result::ok).unwrap_or(bytes);
    // Some editors add a line break to a binary file too, so whatever follows the key is passed over.
    let (family, key) = if let Ok((info, _)) = SubjectPublicKeyInfoRef::from_der_partial(&bytes) {
        (Family::of(&info.algorithm)?, info.subject_public_key.raw_bytes())
    } else if RsaPublicKeyRef::from_der(&bytes).is_ok() {
        (Family::Rsa, &bytes[..])
    } else if PrivateKeyDer::try_from(&bytes[..]).is_ok() {
        return Err(problem("this is a private key; give the broker its public key"));
    } else {
        return Err(problem("expected a public key in DER or PEM"));
    };
    let key = match family {
        Family::Rsa => {
            let bits = RsaPublicKeyRef::from_der(key).map_or(0, |key| 8 * key.modulus.as_bytes().len());
            if !RSA_BITS.contains(&bits) {
                return Err(problem(format!("an RSA key needs 2048 to 8192 bits, and this has {bits}")));
            }
            DecodingKey::from_rsa_der(key)
        }
        Family::Ed25519 => DecodingKey::from_ed_der(key),
        _ => DecodingKey::from_ec_der(key),
    };
    Ok((key, family))
}

/// Signs tokens with one key.
pub struct Signer {
    key: EncodingKey,
    family: Family,
    algorithm: Algorithm,
}

impl Signer {
    /// Signs with the key that the broker has as `tokenSecretKey`.
    pub fn secret(secret: &[u8]) -> Result<Self, KeyError> {
        check_secret(secret)?;
        Ok(Self::new(EncodingKey::from_secret(secret), Family::Secret))
    }

    /// Signs with a private key in PKCS #8, or PKCS #1 for RSA, as DER or PEM.
    pub fn private(bytes: &[u8]) -> Result<Self, KeyError> {
        let bytes = to_der(bytes);
        if RsaPrivateKeyRef::from_der(&bytes).is_ok() {
            return Ok(Self::new(EncodingKey::from_rsa_der(&bytes), Family::Rsa));
        }
        let (info, _) = PrivateKeyInfoRef::from_der_partial(&bytes).map_err(|_| {
            problem("expected a private key in PKCS #8, not encrypted; `openssl pkcs8 -topk8 -nocrypt` converts one")
        })?;
        Ok(match Family::of(&info.algorithm)? {
            Family::Rsa => Self::new(EncodingKey::from_rsa_der(info.private_key.as_bytes()), Family::Rsa),
            Family::Ed25519 => Self::new(EncodingKey::from_ed_der(&bytes), Family::Ed25519),
            curve => Self::new(EncodingKey::from_ec_der(&bytes), curve),
        })
    }

    fn new(key: EncodingKey, family: Family) -> Self {
        Self { key, family, algorithm: family.algorithms()[0] }
    }

    /// Uses another algorithm that suits the key, such as `HS512` or `PS256`.
    pub fn with_algorithm(self, name: &str) -> Result<Self, KeyError> {
        Ok(Self { algorithm: self.family.algorithm(name)?, ..self })
    }

    /// A token with these claims.
    pub fn sign(&self, claims: &serde_json::Value) -> Result<String, KeyError> {
        let token = jsonwebtoken::encode(&Header::new(self.algorithm), claims, &self.key);
        token.map_err(|error| match error.kind() {
            ErrorKind::InvalidEcdsaKey => problem(
                "the key lacks its public part, as Java's do; `openssl ec -in OLD | openssl pkey -out NEW` adds it",
            ),
            _ => problem(format!("cannot sign with this key: {error}")),
        })
    }
}
