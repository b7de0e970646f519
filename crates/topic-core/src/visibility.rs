//! Which entries subscriptions may see.

use entry::Record;

/// The visible end is never past the durable one, and never falls.
#[derive(Debug)]
pub(crate) struct Visibility {
    end: u64,
    last: Option<Record>,
}

impl Visibility {
    pub(crate) fn new((end, last): (u64, Option<Record>)) -> Self {
        Self { end, last }
    }

    /// One past the last visible entry.
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.end
    }

    /// The last visible entry, even if it is trimmed.
    pub(crate) fn last(&self) -> Option<Record> {
        self.last
    }

    /// Follows the durable end. True if that shows new entries.
    pub(crate) fn follow(&mut self, (durable_end, last): (u64, Option<Record>)) -> bool {
        assert!(durable_end >= self.end, "nothing is visible before it is durable");
        self.last = last;
        std::mem::replace(&mut self.end, durable_end) < durable_end
    }
}
