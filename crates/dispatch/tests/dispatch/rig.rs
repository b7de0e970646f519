//! A dispatcher on a log in memory, with a clock that moves only when told.

use std::ops::{Deref, DerefMut, RangeInclusive};

use cursor::Cursor;
use delays::Summaries;
use dispatch::{Actions, Allowance, Config, ConsumerId, Dispatcher, Join, Kind, Read, Status};
use entry::{Chunk, Record};

pub(crate) const START: u64 = 1_000_000;
pub(crate) const LOW: u16 = 100;
pub(crate) const HIGH: u16 = 60_000;

pub(crate) struct Rig {
    dispatcher: Dispatcher,
    log: Vec<Record>,
    /// What the topic knows of its delayed entries, if a test has it know anything.
    pub(crate) summaries: Summaries,
    last_id: u64,
    pub(crate) now: u64,
    /// All actions so far, less the deliveries that were taken.
    pub(crate) actions: Actions,
    pub(crate) reads: Vec<Read>,
    pub(crate) reads_fail: bool,
    /// A read that starts among these fails, and one that starts before them stops short.
    pub(crate) damaged: std::ops::Range<u64>,
    /// The log no longer has these.
    pub(crate) lost: std::ops::Range<u64>,
}

impl Deref for Rig {
    type Target = Dispatcher;

    fn deref(&self) -> &Dispatcher {
        &self.dispatcher
    }
}

impl DerefMut for Rig {
    fn deref_mut(&mut self) -> &mut Dispatcher {
        &mut self.dispatcher
    }
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(|_| {})
    }

    pub(crate) fn with(configure: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config::default();
        configure(&mut config);
        let dispatcher = Dispatcher::new(Cursor::new(0), 0, config);
        let actions = Actions::default();
        Self {
            dispatcher,
            log: Vec::new(),
            summaries: Summaries::default(),
            last_id: 0,
            now: START,
            actions,
            reads: Vec::new(),
            reads_fail: false,
            damaged: 0..0,
            lost: 0..0,
        }
    }

    pub(crate) fn add(&mut self, kind: Kind, permits: u32) -> ConsumerId {
        self.add_with(kind, permits, |_| {})
    }

    pub(crate) fn add_sticky(&mut self, range: RangeInclusive<u16>, permits: u32) -> ConsumerId {
        self.add_with(Kind::KeyShared, permits, |join| join.sticky = Some(vec![range]))
    }

    pub(crate) fn add_with(&mut self, kind: Kind, permits: u32, edit: impl FnOnce(&mut Join)) -> ConsumerId {
        self.last_id += 1;
        let id = ConsumerId(self.last_id);
        let mut join = Join::new(id, kind, format!("c{}", id.0));
        edit(&mut join);
        self.join(join).unwrap();
        self.flow(id, permits);
        id
    }

    pub(crate) fn publish_with(&mut self, edit: impl FnOnce(&mut Record)) -> u64 {
        let mut record = Record::new(self.log.len() as u64);
        record.broker_time = self.now;
        edit(&mut record);
        self.log.push(record);
        self.set_end(record.offset + 1);
        record.offset
    }

    pub(crate) fn publish(&mut self, hashes: impl IntoIterator<Item = u16>) {
        hashes.into_iter().for_each(|hash| _ = self.publish_with(|record| record.key_hash = hash));
    }

    /// Chunks as their message and index, of messages that have three.
    pub(crate) fn publish_chunks(&mut self, chunks: &[(u64, u32)]) {
        for &(message, index) in chunks {
            self.publish_with(|record| {
                (record.key_hash, record.chunk) = (HIGH, Some(Chunk { message, index, count: 3 }))
            });
        }
    }

    /// Polls, and answers reads, until there is no more to do.
    pub(crate) fn settle(&mut self) -> Status {
        loop {
            let more = self.dispatcher.poll(self.now, Allowance::UNLIMITED, &mut self.actions);
            let Some(read) = self.actions.read.take() else {
                if more {
                    continue;
                }
                return self.status(self.now);
            };
            if self.dispatcher.read_from_summaries(read.tag, self.now, &self.summaries) {
                continue;
            }
            self.reads.push(read);
            if self.reads_fail || self.damaged.contains(&read.from) {
                self.dispatcher.read_failed(read.tag, self.now);
            } else {
                let wanted = read.from..read.from + read.count as u64;
                let through = if wanted.contains(&self.damaged.start) && !self.damaged.is_empty() {
                    self.damaged.start
                } else {
                    wanted.end
                };
                let mut records = self.log[read.from as usize..through as usize].to_vec();
                records.retain(|record| !self.lost.contains(&record.offset));
                self.dispatcher.read_done(read.tag, &records, through);
            }
        }
    }

    /// The offsets that a consumer has been sent since it was last asked.
    pub(crate) fn take(&mut self, id: ConsumerId) -> Vec<u64> {
        self.settle();
        self.actions.deliveries.extract_if(.., |delivery| delivery.consumer == id).map(|one| one.offset).collect()
    }

    /// Moves to the next deadline, and returns how long that took.
    pub(crate) fn sleep(&mut self) -> u64 {
        self.settle();
        let slept = self.next_deadline().expect("a deadline is set") - self.now;
        self.now += slept;
        self.settle();
        slept
    }
}
