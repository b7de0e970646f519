//! What the broker reads from an X.509 certificate.

use std::time::SystemTime;

use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::asn1::BmpString;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Decode, Tag, Tagged};

/// A parsed certificate. The raw profile takes the overlong serial numbers that some authorities write.
pub(crate) type Certificate = CertificateInner<Raw>;

pub(crate) fn parse(der: &[u8]) -> Option<Certificate> {
    Certificate::from_der(der).ok()
}

/// The subject's common name. Of several, the last counts, as it does in Pulsar.
pub(crate) fn common_name(certificate: &Certificate) -> Option<String> {
    let attributes = certificate.tbs_certificate().subject().iter();
    let name = &attributes.filter(|attribute| attribute.oid == COMMON_NAME).last()?.value;
    match name.tag() {
        Tag::BmpString => name.decode_as::<BmpString>().ok().map(|text| text.to_string()),
        _ => String::from_utf8(name.value().to_vec()).ok(),
    }
}

/// The time in which the certificates of one file can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Validity {
    /// The setting that names the file.
    pub key: &'static str,
    /// When they become valid.
    pub starts: SystemTime,
    /// When they expire.
    pub expires: SystemTime,
}

impl Validity {
    pub(crate) fn of(key: &'static str, certificate: &Certificate) -> Self {
        let validity = certificate.tbs_certificate().validity();
        Self { key, starts: validity.not_before.to_system_time(), expires: validity.not_after.to_system_time() }
    }

    pub(crate) fn includes(&self, time: SystemTime) -> bool {
        (self.starts..=self.expires).contains(&time)
    }
}
