//! One page of acks, as a plain bitmap and in the packed form that old pages have.

use std::sync::Arc;

pub(crate) const WORDS: usize = 32;
/// The number of offsets in a page.
pub(crate) const PAGE: u64 = 64 * WORDS as u64;

/// A set bit is an acked offset.
pub(crate) type Bits = [u64; WORDS];
pub(crate) const NONE: Bits = [0; WORDS];
pub(crate) const ALL: Bits = [u64::MAX; WORDS];

/// A list of this many places takes half the room of a bitmap.
const LISTED_MAX: u32 = 64;

/// The word and the bit of an offset within its page.
#[inline]
pub(crate) fn place(offset: u64) -> (usize, u64) {
    ((offset % PAGE / 64) as usize, 1 << (offset % 64))
}

/// A page in whichever form is smallest. Copies of a cursor share it until one of them changes it.
#[derive(Clone, Debug)]
pub(crate) enum Packed {
    /// The places of the acked offsets, in order.
    FewAcked(Arc<[u16]>),
    /// The places of the unacked offsets, in order.
    FewUnacked(Arc<[u16]>),
    Bitmap(Arc<Bits>),
}

fn count_acked(bits: &Bits) -> u32 {
    bits.iter().map(|word| word.count_ones()).sum()
}

fn places_of_set_bits(bits: Bits) -> Arc<[u16]> {
    let mut places = Vec::with_capacity(LISTED_MAX as usize);
    for (mut word, start) in bits.into_iter().zip((0..).step_by(64)) {
        while word != 0 {
            places.push(start + word.trailing_zeros() as u16);
            word &= word - 1;
        }
    }
    places.into()
}

impl Packed {
    pub(crate) fn new(bits: &Bits) -> Self {
        match count_acked(bits) {
            ..=LISTED_MAX => Self::FewAcked(places_of_set_bits(*bits)),
            acked if PAGE as u32 - acked <= LISTED_MAX => Self::FewUnacked(places_of_set_bits(bits.map(|word| !word))),
            _ => Self::Bitmap(Arc::new(*bits)),
        }
    }

    pub(crate) fn bits(&self) -> Bits {
        let (mut bits, places) = match self {
            Self::FewAcked(places) => (NONE, places),
            Self::FewUnacked(places) => (ALL, places),
            Self::Bitmap(bits) => return **bits,
        };
        for (word, bit) in places.iter().map(|offset| place(u64::from(*offset))) {
            bits[word] ^= bit;
        }
        bits
    }

    pub(crate) fn contains(&self, offset: u64) -> bool {
        let (word, bit) = place(offset);
        match self {
            Self::FewAcked(places) => places.binary_search(&((offset % PAGE) as u16)).is_ok(),
            Self::FewUnacked(places) => places.binary_search(&((offset % PAGE) as u16)).is_err(),
            Self::Bitmap(bits) => bits[word] & bit != 0,
        }
    }

    pub(crate) fn insert(&mut self, offset: u64) {
        let (word, bit) = place(offset);
        if let Self::Bitmap(bits) = self
            && PAGE as u32 - count_acked(bits) > LISTED_MAX + 1
        {
            Arc::make_mut(bits)[word] |= bit;
        } else {
            let mut bits = self.bits();
            bits[word] |= bit;
            *self = Self::new(&bits);
        }
    }

    /// Whether every offset is acked.
    pub(crate) fn is_full(&self) -> bool {
        matches!(self, Self::FewUnacked(places) if places.is_empty())
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        let reference_counts = 2 * size_of::<usize>();
        match self {
            Self::FewAcked(places) | Self::FewUnacked(places) => reference_counts + size_of_val(&**places),
            Self::Bitmap(_) => reference_counts + size_of::<Bits>(),
        }
    }
}
