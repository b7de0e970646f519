//! How large the catalog may grow. Every broker holds all of it in memory.

use crate::catalog::key::{Key, Value};
use crate::error::Error;
use crate::records::TopicInfo;

/// The most that one record may take as JSON: its policies, properties, grants and bundles together.
pub const RECORD_BYTES_MAX: usize = 256 * 1024;

/// The most clusters, tenants, namespaces, topics and partitions together.
pub(crate) const ENTRIES_MAX: usize = 1_000_000;

/// The most that all records together may take as JSON.
const BYTES_MAX: usize = 128 << 20;

/// What a record, or the whole catalog, counts for against the limits.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Size {
    entries: usize,
    bytes: usize,
}

impl Size {
    pub(super) fn of(json: &[u8], value: &Value) -> Self {
        let partitions = value.downcast_ref::<TopicInfo>().map_or(0, |info| info.partitions as usize);
        Self { entries: partitions.max(1), bytes: json.len() }
    }

    /// This total, after a record has gone from the size `old` to the size `new`.
    pub(super) fn replace(self, old: Self, new: Self) -> Self {
        Self {
            entries: (self.entries + new.entries).saturating_sub(old.entries),
            bytes: (self.bytes + new.bytes).saturating_sub(old.bytes),
        }
    }

    /// Refuses a change to a record that would take it, or this total, past a limit. A record may always shrink.
    pub(super) fn check_change(self, key: &Key, old: Self, new: Self) -> Result<(), Error> {
        let total = self.replace(old, new);
        let reason = if new.bytes > old.bytes && new.bytes > RECORD_BYTES_MAX {
            format!("it would take {} bytes, and the limit is {RECORD_BYTES_MAX}", new.bytes)
        } else if new.bytes > old.bytes && total.bytes > BYTES_MAX {
            format!("the policies, properties and grants of a cluster are limited to {BYTES_MAX} bytes in all")
        } else if new.entries > old.entries && total.entries > ENTRIES_MAX {
            format!("a cluster is limited to {ENTRIES_MAX} tenants, namespaces, topics and partitions in all")
        } else {
            return Ok(());
        };
        Err(Error::precondition(format!("{:?} cannot be stored: {reason}", key.path())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_catalog_that_is_full_of_bytes_takes_no_more_but_may_shrink() {
        let record = |bytes| Size { entries: 1, bytes };
        let total = Size { entries: 600, bytes: BYTES_MAX - 1 };
        assert!(total.check_change(&Key::Overrides, record(10), record(11)).is_ok());
        let refusal = total.check_change(&Key::Overrides, record(10), record(12)).unwrap_err();
        assert!(refusal.to_string().contains("134217728 bytes"), "{refusal}");
        let overfull = Size { entries: 2 * ENTRIES_MAX, bytes: 2 * BYTES_MAX };
        assert!(overfull.check_change(&Key::Overrides, record(10), record(9)).is_ok());
    }
}
