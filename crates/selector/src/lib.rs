#![doc = include_str!("../README.md")]

mod awake;

use std::hash::Hash;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::awake::Awake;

/// Consumers in the order in which they are offered work. A lower priority value is better.
///
/// Priorities are compared only when a consumer is inserted. Selecting reads none, and allocates nothing. An insertion
/// takes time in proportion to the consumers of a worse priority, and a removal takes constant time on average.
///
/// Ids go through a fast hash that does not resist chosen collisions: assign them yourself, rather than take them
/// from a peer.
#[derive(Clone, Debug)]
pub struct Selector<Id, Priority = i32> {
    /// The members are sorted by priority, and by when they joined within a priority.
    members: Vec<Id>,
    /// Says which of `members` have been removed. They stay in place, parked, until they are the majority.
    removed: Vec<bool>,
    /// The groups cover `members` in order, and none is empty.
    groups: Vec<Group<Priority>>,
    positions: FxHashMap<Id, usize>,
    awake: Awake,
}

/// The members of one priority.
#[derive(Clone, Debug)]
struct Group<Priority> {
    priority: Priority,
    start: usize,
    end: usize,
    /// The member after the one served last: in `start..=end`. Each group keeps its own, so that serving a better
    /// group in between does not cost this one its place.
    turn: usize,
}

impl<Priority> Group<Priority> {
    /// Offers the members from the turn to the end and then the rest, and moves the turn past the one that accepts.
    #[inline]
    fn offer(&mut self, mut find: impl FnMut(Range<usize>) -> Option<usize>) -> Option<usize> {
        let chosen = find(self.turn..self.end).or_else(|| find(self.start..self.turn))?;
        self.turn = chosen + 1;
        Some(chosen)
    }
}

impl<Id, Priority> Default for Selector<Id, Priority> {
    fn default() -> Self {
        Self {
            members: Vec::new(),
            removed: Vec::new(),
            groups: Vec::new(),
            positions: FxHashMap::default(),
            awake: Awake::default(),
        }
    }
}

impl<Id: Clone + Eq + Hash, Priority: Ord> Selector<Id, Priority> {
    /// Starts with no consumers, and allocates nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a consumer, not parked, after the others of its priority. Returns `false`, and changes nothing, if an
    /// equal id is a member already.
    pub fn insert(&mut self, id: Id, priority: Priority) -> bool {
        if self.positions.contains_key(&id) {
            return false;
        }
        let group = self.groups.binary_search_by(|group| group.priority.cmp(&priority)).unwrap_or_else(|group| {
            let start = self.groups.get(group).map_or(self.members.len(), |worse| worse.start);
            self.groups.insert(group, Group { priority, start, end: start, turn: start });
            group
        });
        let position = self.groups[group].end;
        self.groups[group].end += 1;
        for worse in &mut self.groups[group + 1..] {
            worse.start += 1;
            worse.end += 1;
            worse.turn += 1;
        }
        self.members.insert(position, id);
        self.removed.insert(position, false);
        self.awake.insert(position);
        self.renumber(position);
        true
    }

    /// Removes a consumer; the others keep their turns. Returns whether it was a member.
    pub fn remove(&mut self, id: &Id) -> bool {
        let Some(position) = self.positions.remove(id) else { return false };
        self.removed[position] = true;
        self.awake.set(position, false);
        if self.members.len() > 2 * self.positions.len() {
            self.retain(|_| true);
        }
        true
    }

    /// Removes, in one pass, every consumer for which `keep` is false; the others keep their turns.
    pub fn retain(&mut self, mut keep: impl FnMut(&Id) -> bool) {
        let leaves = |position: &usize| self.removed[*position] || !keep(&self.members[*position]);
        let leaving: Vec<usize> = (0..self.members.len()).filter(leaves).collect();
        self.remove_at(&leaving);
    }

    /// `leaving` is in rising order, and includes the positions of all removed members.
    fn remove_at(&mut self, leaving: &[usize]) {
        let Some(&first) = leaving.first() else { return };
        for &position in leaving.iter().filter(|position| !self.removed[**position]) {
            self.positions.remove(&self.members[position]);
        }
        let mut kept = first;
        for position in (first..self.members.len()).filter(|position| leaving.binary_search(position).is_err()) {
            self.members.swap(kept, position);
            self.awake.set(kept, self.awake.get(position));
            kept += 1;
        }
        self.members.truncate(kept);
        self.removed = vec![false; kept];
        self.awake.truncate(kept);
        let shifted = |position: usize| position - leaving.partition_point(|&gone| gone < position);
        self.groups.retain_mut(|group| {
            group.start = shifted(group.start);
            group.end = shifted(group.end);
            group.turn = shifted(group.turn);
            group.start < group.end
        });
        self.renumber(first);
    }

    fn renumber(&mut self, from: usize) {
        for (position, id) in
            self.members.iter().enumerate().skip(from).filter(|(position, _)| !self.removed[*position])
        {
            match self.positions.get_mut(id) {
                Some(known) => *known = position,
                None => drop(self.positions.insert(id.clone(), position)),
            }
        }
    }

    /// Parks a consumer, or brings it back, in constant time. Returns whether it is a member.
    ///
    /// [`select`](Self::select) passes over parked consumers, 64 at a step, without asking about them. They keep
    /// their place in the round. Park those that have no credit, and a selection stays quick when few have any.
    #[inline]
    pub fn set_parked(&mut self, id: &Id, parked: bool) -> bool {
        self.positions.get(id).map(|&position| self.awake.set(position, !parked)).is_some()
    }

    /// The next consumer that is `available`: from the best priority that has one, and in turn within it.
    ///
    /// Asks about each consumer that is not parked at most once, in the order in which it would choose them, and
    /// stops at the first yes. If there is none, no turn moves.
    #[inline]
    pub fn select(&mut self, mut available: impl FnMut(&Id) -> bool) -> Option<&Id> {
        let members = self.members.as_slice();
        let chosen = if self.awake.count() == members.len() {
            self.groups.iter_mut().find_map(|group| {
                group.offer(|range| members[range.clone()].iter().position(&mut available).map(|at| range.start + at))
            })
        } else {
            select_awake(&mut self.groups, &self.awake, |position| available(&members[position]))
        };
        members.get(chosen?)
    }

    /// Whether any consumer is not parked.
    pub fn any_awake(&self) -> bool {
        self.awake.count() > 0
    }

    /// The number of consumers, parked or not.
    pub fn len(&self) -> usize {
        self.positions.len()
    }

    /// Whether there are no consumers.
    pub fn is_empty(&self) -> bool {
        self.positions.is_empty()
    }

    /// Every consumer with its priority: best first, and in order of joining within a priority.
    pub fn iter(&self) -> impl Iterator<Item = (&Id, &Priority)> {
        self.groups.iter().flat_map(|group| {
            let present = (group.start..group.end).filter(|position| !self.removed[*position]);
            present.map(|position| (&self.members[position], &group.priority))
        })
    }
}

/// Goes straight to the groups that have a member awake, so that many priorities cost no more than one.
#[inline]
fn select_awake<Priority>(
    groups: &mut [Group<Priority>],
    awake: &Awake,
    mut available: impl FnMut(usize) -> bool,
) -> Option<usize> {
    if let [only] = groups {
        return only.offer(|range| awake.find(range, &mut available));
    }
    let mut from = 0;
    let end = groups.last()?.end;
    loop {
        let first = awake.find(from..end, |_| true)?;
        let group = &mut groups[groups.partition_point(|group| group.end <= first)];
        if let Some(chosen) = group.offer(|range| awake.find(range, &mut available)) {
            return Some(chosen);
        }
        from = group.end;
    }
}
