//! The topic's entries, and the truth about which message each belongs to.

use cursor::Cursor;
use entry::{Chunk, Flags, Record};

use super::Dice;

/// A producer that leaves this long between two chunks may lose the message.
pub(super) const CHUNK_WAIT_MS: u64 = 600_000;

/// One entry, a batch included, or the chunks of one message.
pub(super) struct Message {
    pub(super) offsets: Vec<u64>,
    /// How many entries it has when it is whole.
    pub(super) count: usize,
    /// Its first entry.
    pub(super) head: Record,
    last_published: u64,
    /// A marker, a stray chunk, or a message whose producer began it again or took too long.
    spoilt: bool,
    /// Another message has chunks that could stand in for its own.
    pub(super) has_twin: bool,
}

impl Message {
    pub(super) fn is_complete(&self) -> bool {
        self.offsets.len() == self.count
    }

    /// Whether it is acked, or the dispatcher is free to ack it.
    pub(super) fn is_doomed(&self, cursor: &Cursor, now: u64) -> bool {
        self.spoilt
            || (!self.is_complete() && now >= self.last_published + CHUNK_WAIT_MS)
            || self.offsets.iter().any(|offset| cursor.is_acked(*offset))
    }
}

pub(super) struct Log {
    first: u64,
    /// Each with the number of its message.
    entries: Vec<(Record, usize)>,
    pub(super) messages: Vec<Message>,
    hashes: Vec<u16>,
    delayed_one_in: u64,
    /// The chunked message that each producer is sending.
    under_way: [Option<usize>; 3],
}

impl Log {
    pub(super) fn new(first: u64, dice: &mut impl Dice) -> Self {
        let hashes = (0..dice.pick(&[2, 8, 8, 60])).map(|_| dice.below(1 << 16) as u16).collect();
        let delayed_one_in = dice.pick(&[8, 8, 8, 1]);
        Self { first, entries: Vec::new(), messages: Vec::new(), hashes, delayed_one_in, under_way: [None; 3] }
    }

    pub(super) fn first(&self) -> u64 {
        self.first
    }

    pub(super) fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    pub(super) fn record(&self, offset: u64) -> &Record {
        &self.entries[(offset - self.first) as usize].0
    }

    pub(super) fn number(&self, offset: u64) -> usize {
        self.entries[(offset - self.first) as usize].1
    }

    pub(super) fn message(&self, offset: u64) -> &Message {
        &self.messages[self.number(offset)]
    }

    pub(super) fn publish(&mut self, now: u64, cursor: &Cursor, dice: &mut impl Dice) {
        let mut record = Record::new(self.end());
        record.size = dice.pick(&[20, 0, 5_000_000]);
        record.key_hash = dice.pick(&self.hashes);
        record.broker_time = now;
        if dice.one_in(self.delayed_one_in) {
            record.deliver_at = now + dice.pick(&[0, 1, 200, 200, 3000, 2 * CHUNK_WAIT_MS]);
        }
        // Now and then a stretch has nothing but delayed entries, so that it gets a summary.
        if self.first > 0 && record.offset < 2048 {
            record.deliver_at = now + dice.pick(&[3000, 2 * CHUNK_WAIT_MS]);
        }
        match dice.below(24) {
            0..14 => {}
            14..18 => record.messages = dice.pick(&[2, 10, 40]),
            18 => record.flags = Flags::MARKER,
            _ => return self.publish_chunk(record, cursor, dice),
        }
        self.begin(record, record.flags.contains(Flags::MARKER));
    }

    fn publish_chunk(&mut self, mut record: Record, cursor: &Cursor, dice: &mut impl Dice) {
        let producer = dice.below(3) as usize;
        let Some(number) = self.under_way[producer].take().filter(|_| !dice.one_in(20)) else {
            let headless = dice.one_in(20);
            record.chunk = Some(Chunk { message: record.offset, index: headless.into(), count: dice.pick(&[2, 3, 5]) });
            let number = self.begin(record, headless);
            self.under_way[producer] = (!headless).then_some(number);
            return;
        };
        let message = &mut self.messages[number];
        let now = record.broker_time;
        let at = |index: usize| {
            let mut chunk = message.head;
            chunk.offset = record.offset;
            chunk.broker_time = now;
            chunk.chunk = chunk.chunk.map(|chunk| Chunk { index: index as u32, ..chunk });
            chunk
        };
        let next = at(message.offsets.len());
        let resent = at(message.offsets.len() - 1);
        if dice.one_in(10) && !message.is_doomed(cursor, now) {
            // The producer has reconnected. If it sends the first chunk again, the message begins again.
            let begins_again = message.offsets.len() == 1;
            message.has_twin = true;
            message.spoilt = message.spoilt || begins_again;
            let twin = self.begin(resent, !begins_again);
            self.messages[twin].has_twin = true;
            self.under_way[producer] = Some(if begins_again { twin } else { number });
        } else {
            message.spoilt |= now >= message.last_published + CHUNK_WAIT_MS;
            message.last_published = now;
            message.offsets.push(next.offset);
            self.under_way[producer] = (!message.is_complete()).then_some(number);
            self.entries.push((next, number));
        }
    }

    fn begin(&mut self, head: Record, spoilt: bool) -> usize {
        let offsets = vec![head.offset];
        let count = head.chunk.map_or(1, |chunk| chunk.count as usize);
        self.entries.push((head, self.messages.len()));
        self.messages.push(Message { offsets, count, head, last_published: head.broker_time, spoilt, has_twin: false });
        self.messages.len() - 1
    }
}
