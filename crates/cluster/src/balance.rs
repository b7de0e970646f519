//! Which broker gets an unowned bundle, and which bundle a busy broker gives away. It has no I/O or clock.
//!
//! Load is traffic: messages and kibibytes a second, in and out, added up.

use serde::{Deserialize, Serialize};

/// A smaller difference in load is noise, whatever the load.
const NOISE: u64 = 1000;

/// A broker's total load, and how many bundles it owns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct BrokerLoad {
    pub(crate) load: u64,
    pub(crate) bundles: usize,
}

/// One of this broker's bundles.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub(crate) load: u64,
    /// It was not moved here lately.
    pub(crate) settled: bool,
}

/// Whether `load` is above `other` by more than noise and a fifth.
fn clearly_above(load: u64, other: u64) -> bool {
    load.saturating_sub(other) > NOISE.max(load / 5)
}

/// Whether a report has fallen far enough behind to be written again.
pub(crate) fn differs(reported: BrokerLoad, now: BrokerLoad) -> bool {
    reported.bundles != now.bundles || reported.load.abs_diff(now.load) > (NOISE / 4).max(reported.load / 20)
}

/// The least loaded broker, and among those about as loaded, the one with the fewest bundles.
///
/// `salt` breaks a full tie, so that brokers with the same view choose alike for one bundle and spread different ones.
pub(crate) fn least_loaded(brokers: &[BrokerLoad], salt: usize) -> Option<usize> {
    let least = brokers.iter().map(|broker| broker.load).min()?;
    let tied = || (0..brokers.len()).filter(|&index| !clearly_above(brokers[index].load, least));
    let fewest = tied().map(|index| brokers[index].bundles).min()?;
    let best: Vec<usize> = tied().filter(|&index| brokers[index].bundles == fewest).collect();
    Some(best[salt % best.len()])
}

/// The moves, as (bundle, broker), by which broker `own` evens things out. `brokers[own]` must describe `bundles`.
///
/// A move for load narrows the gap between the two brokers by at least half of what counts as a gap. A move for count
/// narrows the gap in bundles and opens none in load. So moves come to an end while the traffic is steady.
pub(crate) fn shed(brokers: &[BrokerLoad], own: usize, bundles: &[Candidate], moves_max: usize) -> Vec<(usize, usize)> {
    let mut brokers = brokers.to_vec();
    let mut moves = Vec::new();
    let mut kept: Vec<usize> = (0..bundles.len()).collect();
    while moves.len() < moves_max {
        let Some((bundle, to)) = next_move(&brokers, own, bundles, &kept) else { break };
        let load = bundles[bundle].load;
        brokers[own] = BrokerLoad { load: brokers[own].load.saturating_sub(load), bundles: brokers[own].bundles - 1 };
        brokers[to] = BrokerLoad { load: brokers[to].load.saturating_add(load), bundles: brokers[to].bundles + 1 };
        kept.retain(|&index| index != bundle);
        moves.push((bundle, to));
    }
    moves
}

fn next_move(brokers: &[BrokerLoad], own: usize, bundles: &[Candidate], kept: &[usize]) -> Option<(usize, usize)> {
    let mine = brokers[own];
    let others = || (0..brokers.len()).filter(|&index| index != own);
    let mean = brokers.iter().map(|broker| broker.load / brokers.len() as u64).sum();

    let idlest = others().min_by_key(|&index| (brokers[index].load, brokers[index].bundles))?;
    if mine.load > mean && clearly_above(mine.load, brokers[idlest].load) {
        let gap = mine.load - brokers[idlest].load;
        let margin = NOISE.max(mine.load / 5) / 4;
        let helps = |&index: &usize| bundles[index].settled && (margin..=gap - margin).contains(&bundles[index].load);
        if let Some(bundle) = kept.iter().copied().filter(helps).min_by_key(|&at| bundles[at].load.abs_diff(gap / 2)) {
            return Some((bundle, idlest));
        }
    }

    let total: usize = brokers.iter().map(|broker| broker.bundles).sum();
    let bundle = kept.iter().copied().min_by_key(|&index| bundles[index].load)?;
    let load = bundles[bundle].load;
    let has_room = |&index: &usize| {
        let other = brokers[index];
        other.bundles + 2 <= mine.bundles
            && !clearly_above(other.load.saturating_add(load), mine.load.saturating_sub(load))
    };
    let to = others().filter(has_room).min_by_key(|&index| brokers[index].bundles)?;
    (mine.bundles * brokers.len() > total).then_some((bundle, to))
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn total(loads: &[u64]) -> BrokerLoad {
        BrokerLoad { load: loads.iter().sum(), bundles: loads.len() }
    }

    /// Lets the brokers shed in turn until none wants to, and gives the number of moves.
    fn settle(brokers: &mut [Vec<u64>]) -> usize {
        let mut count = 0;
        loop {
            let before = count;
            for own in 0..brokers.len() {
                let totals: Vec<_> = brokers.iter().map(|loads| total(loads)).collect();
                let bundles: Vec<_> = brokers[own].iter().map(|&load| Candidate { load, settled: true }).collect();
                let mut moves = shed(&totals, own, &bundles, 4);
                moves.sort_unstable();
                for (bundle, to) in moves.into_iter().rev() {
                    let load = brokers[own].remove(bundle);
                    brokers[to].push(load);
                    count += 1;
                }
            }
            assert!(count < 500, "the bundles keep moving: {brokers:?}");
            if count == before {
                return count;
            }
        }
    }

    #[test]
    fn load_decides_and_the_count_breaks_a_tie() {
        let pick = |brokers: &[(u64, usize)]| {
            least_loaded(&brokers.iter().map(|&(load, bundles)| BrokerLoad { load, bundles }).collect::<Vec<_>>(), 0)
        };
        assert_eq!(pick(&[(50_000, 1), (100, 9)]), Some(1));
        assert_eq!(pick(&[(0, 3), (400, 2), (90_000, 0)]), Some(1));
        assert_eq!(pick(&[]), None);
    }

    #[test]
    fn a_new_broker_gets_its_share_of_idle_bundles_in_the_fewest_moves() {
        let mut brokers = [vec![0; 9], vec![0; 9], vec![]];
        assert_eq!(settle(&mut brokers), 6);
        assert_eq!(brokers.map(|loads| loads.len()), [6, 6, 6]);
    }

    #[test]
    fn busy_bundles_are_parted_and_a_lone_one_stays() {
        let mut brokers = [vec![50_000, 50_000], vec![0, 0]];
        settle(&mut brokers);
        assert_eq!(brokers.map(|loads| total(&loads).load), [50_000, 50_000]);
        assert_eq!(settle(&mut [vec![90_000], vec![]]), 0);
    }

    #[test]
    fn a_bundle_that_just_came_is_not_moved_for_its_load() {
        let brokers = [total(&[50_000, 50_000]), total(&[0, 0])];
        assert_eq!(shed(&brokers, 0, &[Candidate { load: 50_000, settled: false }; 2], 4), []);
    }

    #[test]
    fn moves_come_to_an_end_from_any_start() {
        let mut generator = StdRng::seed_from_u64(1);
        let mut random = |below: u64| generator.random_range(0..below);
        for _ in 0..3000 {
            let mut brokers = vec![Vec::new(); 2 + random(4) as usize];
            for _ in 0..random(40) {
                let owner = random(2) as usize;
                let scale = 10u64.pow(random(6) as u32);
                brokers[owner].push(random(scale));
            }
            settle(&mut brokers);
        }
    }
}
