#![doc = include_str!("../README.md")]

use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::FxHashMap;

/// The most credit, and the most debt, that one consumer can have. Anything past it is dropped, so that no
/// sequence of calls can overflow the total.
pub const BALANCE_MAX: i64 = u32::MAX as i64;

/// What one delivery costs, worked out before the delivery is handed on.
///
/// It is a plain value that borrows nothing, so whatever happens to the delivery later cannot change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cost(u32);

impl Cost {
    /// One unbatched message.
    pub const ONE: Self = Self(1);

    /// A batch of `messages`, of which `acked` need not be delivered again. Never less than zero.
    pub const fn of_batch(messages: u32, acked: u32) -> Self {
        Self(messages.saturating_sub(acked))
    }

    /// The number of permits.
    pub const fn get(self) -> u32 {
        self.0
    }
}

/// Each consumer's balance, and the sums over them. Every call but [`iter`](Self::iter) takes constant time.
///
/// Ids go through a fast hash that does not resist chosen collisions: assign them yourself, rather than take them
/// from a peer.
#[derive(Clone, Debug)]
pub struct Permits<Id> {
    balances: FxHashMap<Id, i64>,
    sums: Sums,
}

#[derive(Clone, Copy, Debug, Default)]
struct Sums {
    total: i64,
    available: i64,
}

impl Sums {
    /// The only place where a balance or a sum changes, so they cannot part.
    #[inline]
    fn set(&mut self, balance: &mut i64, wanted: i64) -> i64 {
        let new = wanted.clamp(-BALANCE_MAX, BALANCE_MAX);
        self.total += new - *balance;
        self.available += new.max(0) - (*balance).max(0);
        *balance = new;
        new
    }
}

impl<Id> Default for Permits<Id> {
    fn default() -> Self {
        Self { balances: FxHashMap::default(), sums: Sums::default() }
    }
}

impl<Id: Eq + Hash> Permits<Id> {
    /// Starts with no consumers, and allocates nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a consumer with no credit. Returns `false`, and changes nothing, if it has joined already.
    pub fn join(&mut self, id: Id) -> bool {
        match self.balances.entry(id) {
            Entry::Occupied(_) => false,
            Entry::Vacant(slot) => {
                slot.insert(0);
                true
            }
        }
    }

    /// Removes a consumer, with its credit or debt. Returns its last balance, or `None` for a non-member.
    pub fn leave(&mut self, id: &Id) -> Option<i64> {
        let last = self.balances.remove(id)?;
        self.sums.set(&mut { last }, 0);
        Some(last)
    }

    /// Gives a consumer more credit, which first pays off its debt. Returns its new balance, or `None` for a non-member.
    #[inline]
    pub fn grant(&mut self, id: &Id, permits: u32) -> Option<i64> {
        self.adjust(id, i64::from(permits))
    }

    /// Charges one delivery to a consumer and to the total. Returns its new balance, or `None` for a non-member.
    ///
    /// A batch cannot be split, so the balance may go below zero.
    #[inline]
    pub fn debit(&mut self, id: &Id, cost: Cost) -> Option<i64> {
        self.adjust(id, -i64::from(cost.get()))
    }

    #[inline]
    fn adjust(&mut self, id: &Id, change: i64) -> Option<i64> {
        let balance = self.balances.get_mut(id)?;
        Some(self.sums.set(balance, *balance + change))
    }

    /// A consumer's balance, which is negative while it is overdrawn, or `None` for a non-member.
    #[inline]
    pub fn balance(&self, id: &Id) -> Option<i64> {
        self.balances.get(id).copied()
    }

    /// Whether a consumer may be sent anything now.
    #[inline]
    pub fn has_credit(&self, id: &Id) -> bool {
        self.balance(id).is_some_and(|balance| balance > 0)
    }

    /// The sum of all balances, debts included.
    pub fn total(&self) -> i64 {
        self.sums.total
    }

    /// The sum of the positive balances. Size reads by this: one consumer's debt takes nothing from the others.
    pub fn available(&self) -> u64 {
        self.sums.available.unsigned_abs()
    }

    /// The number of consumers.
    pub fn len(&self) -> usize {
        self.balances.len()
    }

    /// Whether there are no consumers.
    pub fn is_empty(&self) -> bool {
        self.balances.is_empty()
    }

    /// Every consumer with its balance, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (&Id, i64)> {
        self.balances.iter().map(|(id, balance)| (id, *balance))
    }
}
