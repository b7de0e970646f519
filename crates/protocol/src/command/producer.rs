//! Producers and publishing.

use super::{KeyValue, MessageIdData, Schema, ServerError};

enumerations! {
    /// Whether a producer shares its topic.
    ProducerAccessMode {
        Shared = 0,
        Exclusive = 1,
        WaitForExclusive = 2,
        ExclusiveWithFencing = 3,
    }
}

messages! {
    /// Attaches a producer.
    Producer {
        topic: String = 1 (string, required),
        producer_id: u64 = 2 (uint64, required),
        request_id: u64 = 3 (uint64, required),
        producer_name: Option<String> = 4 (string, optional),
        encrypted: Option<bool> = 5 (bool, optional),
        metadata: Vec<KeyValue> = 6 (message, repeated),
        schema: Option<Schema> = 7 (message, optional),
        epoch: Option<u64> = 8 (uint64, optional),
        user_provided_producer_name: Option<bool> = 9 (bool, optional, default = "true"),
        producer_access_mode: Option<i32> = 10 (enumeration = "ProducerAccessMode", optional),
        topic_epoch: Option<u64> = 11 (uint64, optional),
        txn_enabled: Option<bool> = 12 (bool, optional),
        initial_subscription_name: Option<String> = 13 (string, optional),
    }

    /// A producer is attached, or waits for exclusive access.
    ProducerSuccess {
        request_id: u64 = 1 (uint64, required),
        producer_name: String = 2 (string, required),
        last_sequence_id: Option<i64> = 3 (int64, optional, default = "-1"),
        schema_version: Option<Vec<u8>> = 4 (bytes = "vec", optional),
        topic_epoch: Option<u64> = 5 (uint64, optional),
        producer_ready: Option<bool> = 6 (bool, optional, default = "true"),
    }

    /// Publishes the entry that follows it in the frame.
    Send {
        producer_id: u64 = 1 (uint64, required),
        sequence_id: u64 = 2 (uint64, required),
        num_messages: Option<i32> = 3 (int32, optional, default = "1"),
        txnid_least_bits: Option<u64> = 4 (uint64, optional),
        txnid_most_bits: Option<u64> = 5 (uint64, optional),
        highest_sequence_id: Option<u64> = 6 (uint64, optional),
        is_chunk: Option<bool> = 7 (bool, optional),
        marker: Option<bool> = 8 (bool, optional),
    }

    /// An entry is stored.
    SendReceipt {
        producer_id: u64 = 1 (uint64, required),
        sequence_id: u64 = 2 (uint64, required),
        message_id: Option<MessageIdData> = 3 (message, optional),
        highest_sequence_id: Option<u64> = 4 (uint64, optional),
    }

    /// An entry was refused.
    SendError {
        producer_id: u64 = 1 (uint64, required),
        sequence_id: u64 = 2 (uint64, required),
        error: i32 = 3 (enumeration = "ServerError", required),
        message: String = 4 (string, required),
    }

    /// From a client, detaches a producer. From a broker, tells it to look its topic up again.
    CloseProducer {
        producer_id: u64 = 1 (uint64, required),
        request_id: u64 = 2 (uint64, required),
    }
}
