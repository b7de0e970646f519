//! Topic names: their short and full forms, domains and partitions.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::error::excerpt;
use crate::{NameError, NamespaceName};

/// The longest local name of a topic, not counting a partition's suffix.
pub const LOCAL_NAME_BYTES_MAX: usize = 1024;

/// What stands between a partitioned topic's name and a partition's index.
pub const PARTITION_MARK: &str = "-partition-";

/// Whether a topic stores its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Domain {
    /// `persistent://`
    Persistent,
    /// `non-persistent://`
    NonPersistent,
}

impl Domain {
    /// Reads `persistent` or `non-persistent`.
    pub fn parse(text: &str) -> Option<Self> {
        [Self::Persistent, Self::NonPersistent].into_iter().find(|domain| domain.as_str() == text)
    }

    /// The text before `://`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Persistent => "persistent",
            Self::NonPersistent => "non-persistent",
        }
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A topic or one partition of it, such as `persistent://public/default/orders`. Names sort as their full text does.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct TopicName(Arc<Parts>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Parts {
    full: Box<str>,
    domain: Domain,
    namespace: NamespaceName,
    partition: Option<u32>,
    hash_code: u32,
}

impl TopicName {
    /// Reads `topic`, `tenant/namespace/topic` or `domain://tenant/namespace/topic`.
    pub fn parse(name: &str) -> Result<Self, NameError> {
        let invalid = |rule| NameError::invalid("Topic", name, rule);
        let (domain, path) = match name.split_once("://") {
            Some(("topic" | "segment", _)) => return Err(NameError::Scalable(excerpt(name))),
            Some((domain, path)) => {
                let rule = "must start with persistent:// or non-persistent://";
                (Domain::parse(domain).ok_or_else(|| invalid(rule))?, path)
            }
            None if name.contains('/') => (Domain::Persistent, name),
            None => return Self::new(Domain::Persistent, &NamespaceName::public_default(), name),
        };
        let mut parts = path.split('/');
        match (parts.next(), parts.next(), parts.next(), parts.next()) {
            (Some(tenant), Some(namespace), Some(local_name), None) => {
                Self::new(domain, &NamespaceName::new(tenant, namespace)?, local_name)
            }
            _ => Err(invalid("must have the form <topic> or [<domain>://]<tenant>/<namespace>/<topic>")),
        }
    }

    /// Joins the parts. A local name is any text that is not blank, has no slash and fits [`LOCAL_NAME_BYTES_MAX`].
    pub fn new(domain: Domain, namespace: &NamespaceName, local_name: &str) -> Result<Self, NameError> {
        let base = split_partition(local_name).map_or(local_name, |(base, _)| base);
        NameError::check_length("Topic", base, LOCAL_NAME_BYTES_MAX)?;
        if local_name.trim().is_empty() {
            Err(NameError::invalid("Topic", local_name, "must not be blank"))
        } else if local_name.contains('/') {
            Err(NameError::invalid("Topic", local_name, "must not hold a slash"))
        } else {
            Ok(Self::join(domain, namespace, local_name))
        }
    }

    fn join(domain: Domain, namespace: &NamespaceName, local_name: &str) -> Self {
        let full: Box<str> = [domain.as_str(), "://", namespace.as_str(), "/", local_name].concat().into();
        let hash_code = crc32fast::hash(full.as_bytes());
        let partition = split_partition(local_name).map(|(_, n)| n);
        Self(Arc::new(Parts { full, domain, namespace: namespace.clone(), partition, hash_code }))
    }

    /// Checks the further rule for a new topic: no white space at either end, since clients trim it off.
    pub fn check_for_creation(&self) -> Result<(), NameError> {
        let name = self.local_name();
        if name.trim() == name {
            Ok(())
        } else {
            Err(NameError::invalid("Topic", name, "must not have leading or trailing whitespace"))
        }
    }

    /// The full name.
    pub fn as_str(&self) -> &str {
        &self.0.full
    }

    /// The domain.
    pub fn domain(&self) -> Domain {
        self.0.domain
    }

    /// Whether the domain is [`Domain::Persistent`].
    pub fn is_persistent(&self) -> bool {
        self.0.domain == Domain::Persistent
    }

    /// The namespace.
    pub fn namespace(&self) -> &NamespaceName {
        &self.0.namespace
    }

    /// The part after the namespace, with any partition suffix.
    pub fn local_name(&self) -> &str {
        &self.0.full[self.0.domain.as_str().len() + "://".len() + self.0.namespace.as_str().len() + 1..]
    }

    /// The `N` of a name that ends in `-partition-N`.
    pub fn partition_index(&self) -> Option<u32> {
        self.0.partition
    }

    /// The partitioned topic that this is a partition of, or else this name. Schemas, policies and grants go by it.
    pub fn base(&self) -> Self {
        match split_partition(self.local_name()) {
            Some((base, _)) => Self::join(self.domain(), self.namespace(), base),
            None => self.clone(),
        }
    }

    /// Partition `index` of [`base`](Self::base).
    pub fn partition(&self, index: u32) -> Self {
        let base = split_partition(self.local_name()).map_or(self.local_name(), |(base, _)| base);
        Self::join(self.domain(), self.namespace(), &format!("{base}{PARTITION_MARK}{index}"))
    }

    /// The hash that places the topic in a bundle: as in Pulsar, the CRC-32 of the full name.
    pub fn hash_code(&self) -> u32 {
        self.0.hash_code
    }
}

/// An index counts only in the form that a client would write: a Java `int` with no sign or leading zero.
fn split_partition(local_name: &str) -> Option<(&str, u32)> {
    let (base, digits) = local_name.rsplit_once(PARTITION_MARK)?;
    let plain = digits.bytes().all(|byte| byte.is_ascii_digit()) && (digits == "0" || !digits.starts_with('0'));
    let index = digits.parse::<i32>().ok().filter(|_| plain && !base.trim().is_empty())?;
    Some((base, index.unsigned_abs()))
}

impl Hash for TopicName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // Not the CRC: a client could choose names that collide in it.
        self.0.full.hash(state);
    }
}

impl fmt::Display for TopicName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

text_conversions!(TopicName);
