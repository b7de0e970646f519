//! Whatever the limits and the clock do, a reader that must wait has a deadline, no further off than the longest delay.

#![no_main]

use std::time::Duration;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use read_backoff::ReadBackoff;

#[derive(Arbitrary, Debug)]
enum Step {
    Pass(i16),
    Jump(u64),
    Limits(Duration, Duration),
    BackOff,
    Wake,
    Reset,
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let mut backoff = ReadBackoff::default();
    let mut now = 0_u64;
    let mut max = Duration::from_secs(5);
    for step in steps {
        match step {
            Step::Pass(time) => now = now.saturating_add_signed(time.into()),
            Step::Jump(time) => now = time,
            Step::Limits(initial, longest) => {
                let before = backoff.deadline();
                backoff.set_limits(initial, longest);
                max = longest.max(Duration::from_millis(1));
                assert!(backoff.deadline() <= before);
            }
            Step::BackOff => {
                let before = backoff.delay();
                assert_eq!(Some(backoff.back_off(now)), backoff.deadline());
                assert!(backoff.delay() >= before && (now == u64::MAX || !backoff.is_ready(now)));
            }
            Step::Wake => {
                backoff.wake();
                assert!(backoff.is_ready(now));
            }
            Step::Reset => {
                backoff.reset();
                assert!(backoff.is_ready(now) && backoff.delay().is_none());
            }
        }
        if !backoff.is_ready(now) {
            let deadline = backoff.deadline().expect("a wait has a deadline");
            assert!(deadline > now && Duration::from_millis(deadline - now) <= max && backoff.is_ready(deadline));
        }
    }
});
