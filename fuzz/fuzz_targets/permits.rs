//! After any sequence of calls, the sums equal those of the balances, and each balance is what the calls made it.

#![no_main]

use std::collections::BTreeMap;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use permits::{BALANCE_MAX, Cost, Permits};

#[derive(Arbitrary, Debug)]
enum Step {
    Join,
    Leave,
    Grant(u32),
    Deliver { messages: u32, acked: u32 },
}

libfuzzer_sys::fuzz_target!(|steps: Vec<(u8, Step)>| {
    let mut permits = Permits::new();
    let mut model = BTreeMap::<u8, i64>::new();
    for (id, step) in steps {
        let after = |change: i64| Some((model.get(&id)? + change).clamp(-BALANCE_MAX, BALANCE_MAX));
        let expected = match step {
            Step::Join => {
                assert_eq!(permits.join(id), !model.contains_key(&id));
                after(0).or(Some(0))
            }
            Step::Leave => {
                assert_eq!(permits.leave(&id), model.remove(&id));
                None
            }
            Step::Grant(count) => {
                permits.grant(&id, count);
                after(count.into())
            }
            Step::Deliver { messages, acked } => {
                permits.debit(&id, Cost::of_batch(messages, acked));
                after((i64::from(acked) - i64::from(messages)).min(0))
            }
        };
        assert_eq!(permits.balance(&id), expected);
        model.extend(expected.map(|balance| (id, balance)));
        assert_eq!(permits.total(), model.values().sum::<i64>());
        assert_eq!(permits.available(), model.values().map(|&balance| balance.max(0) as u64).sum::<u64>());
    }
});
