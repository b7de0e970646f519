//! Verifies client certificates, those of X.509 version 1 included.
//!
//! rustls takes only version 3. But `openssl x509 -req` writes version 1 unless it is given extensions, and Pulsar takes
//! such certificates. So they are verified here, with rustls's signature algorithms, and all others are left to rustls.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use x509_cert::Version;
use x509_cert::der::asn1::{Any, AnyRef};
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::rfc5280::ID_KP_CLIENT_AUTH;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints};

use crate::certificate::{self, Certificate, Validity};

/// The most certificates that a client may send after one of version 1.
const INTERMEDIATES_MAX: usize = 6;

#[derive(Debug)]
pub(crate) struct ClientVerifier {
    pub(crate) version_3: Arc<dyn ClientCertVerifier>,
    pub(crate) authorities: Vec<Certificate>,
    pub(crate) algorithms: WebPkiSupportedAlgorithms,
}

fn version_1(der: &[u8]) -> Option<Certificate> {
    certificate::parse(der).filter(|parsed| {
        parsed.tbs_certificate().version() == Version::V1 && parsed.tbs_certificate().extensions().is_none()
    })
}

impl ClientVerifier {
    /// Follows the signatures from the client's certificate, through those that it sent, to a trusted authority.
    fn verify_chain(&self, own: &[u8], intermediates: &[CertificateDer<'_>], now: SystemTime) -> Result<(), Error> {
        let mut current = own;
        let intermediates = &intermediates[..intermediates.len().min(INTERMEDIATES_MAX)];
        for authorities_below in 0..=intermediates.len() {
            let parsed = certificate::parse(current).ok_or(CertificateError::BadEncoding)?;
            let validity = Validity::of("", &parsed);
            if !validity.includes(now) {
                let is_early = now < validity.starts;
                return Err(if is_early { CertificateError::NotValidYet } else { CertificateError::Expired }.into());
            }
            let has_signed = |issuer: &Certificate| self.has_signed(issuer, &parsed, current);
            if self.authorities.iter().any(has_signed) {
                return Ok(());
            }
            let is_issuer = |issuer: Certificate| may_sign(&issuer, authorities_below) && has_signed(&issuer);
            let Some(issuer) = intermediates.iter().find(|der| certificate::parse(der).is_some_and(is_issuer)) else {
                break;
            };
            current = issuer;
        }
        Err(CertificateError::UnknownIssuer.into())
    }

    /// Name constraints are not evaluated here, so an authority that has them vouches for nobody.
    fn has_signed(&self, issuer: &Certificate, subject: &Certificate, subject_der: &[u8]) -> bool {
        let is_signed = || {
            let parts = Vec::<AnyRef>::from_der(subject_der).ok()?;
            let [signed, algorithm, _] = parts[..] else { return None };
            let signed = signed.to_der().ok()?;
            let signature = subject.signature().as_bytes()?;
            let mut named = self.algorithms.all.iter().filter(|known| *known.signature_alg_id() == *algorithm.value());
            Some(named.any(|known| verifies(issuer, *known, &signed, signature)))
        };
        issuer.tbs_certificate().subject() == subject.tbs_certificate().issuer()
            && matches!(issuer.tbs_certificate().get_extension::<NameConstraints>(), Ok(None))
            && is_signed() == Some(true)
    }
}

/// Whether a certificate that a client sent is that of an authority, which may have so many others below it.
fn may_sign(issuer: &Certificate, authorities_below: usize) -> bool {
    let issuer = issuer.tbs_certificate();
    let understood = [BasicConstraints::OID, KeyUsage::OID, ExtendedKeyUsage::OID];
    let mut extensions = issuer.extensions().into_iter().flatten();
    let is_authority = |(_, constraints): (bool, BasicConstraints)| {
        constraints.ca && constraints.path_len_constraint.is_none_or(|length| authorities_below <= length.into())
    };
    let signs_certificates = |(_, usage): (bool, KeyUsage)| usage.key_cert_sign();
    let is_for_clients = |(_, usage): (bool, ExtendedKeyUsage)| usage.0.contains(&ID_KP_CLIENT_AUTH);
    extensions.all(|extension| !extension.critical || understood.contains(&extension.extn_id))
        && issuer.get_extension().is_ok_and(|found| found.is_some_and(is_authority))
        && issuer.get_extension().is_ok_and(|found| found.is_none_or(signs_certificates))
        && issuer.get_extension().is_ok_and(|found| found.is_none_or(is_for_clients))
}

/// Whether the key of `signer` is one for this algorithm, and made this signature.
fn verifies(
    signer: &Certificate,
    algorithm: &dyn SignatureVerificationAlgorithm,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = signer.tbs_certificate().subject_public_key_info();
    Any::encode_from(&key.algorithm).is_ok_and(|kind| *kind.value() == *algorithm.public_key_alg_id())
        && algorithm.verify_signature(key.subject_public_key.raw_bytes(), message, signature).is_ok()
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        self.version_3.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.version_3.root_hint_subjects()
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.version_3.supported_verify_schemes()
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        if version_1(own).is_none() {
            return self.version_3.verify_client_cert(own, intermediates, now);
        }
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(now.as_secs());
        self.verify_chain(own, intermediates, now).map(|()| ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(own) = version_1(own) else { return self.version_3.verify_tls12_signature(message, own, signed) };
        let of_scheme = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = of_scheme.flat_map(|(_, algorithms)| *algorithms);
        let is_valid = algorithms.any(|algorithm| verifies(&own, *algorithm, message, signed.signature()));
        is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(own) = version_1(own) else { return self.version_3.verify_tls13_signature(message, own, signed) };
        let key =
            own.tbs_certificate().subject_public_key_info().to_der().map_err(|_| CertificateError::BadEncoding)?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signed, &self.algorithms)
    }
}
