//! A producer that keeps each message until it has its receipt.

use std::collections::VecDeque;

use protocol::view::Receipt;
use protocol::{Command, Kind, MessageMetadata, command, request};

use crate::attachment::Attachment;
use crate::{Client, Error, Result};

/// A producer on one topic or partition, with a connection of its own.
///
/// After a lost connection it attaches again under the same name, and sends what has no receipt again, in order. It
/// takes whatever it is given, so the caller bounds [`pending_bytes`](Self::pending_bytes).
pub struct Producer {
    attachment: Attachment,
    request: command::Producer,
    last_sequence_id: i64,
    message_bytes_max: usize,
    /// The sequence id and the size of each frame in `pending_frames`.
    pending: VecDeque<(u64, usize)>,
    pending_frames: VecDeque<u8>,
    /// Where a frame is put together.
    frame: Vec<u8>,
}

impl Producer {
    /// Looks the topic up and attaches. If the request has no name, the broker chooses one.
    pub async fn open(client: &Client, mut request: command::Producer) -> Result<Self> {
        request.user_provided_producer_name.get_or_insert(request.producer_name.is_some());
        let mut producer = Self {
            attachment: Attachment::new(client, &request.topic, Command::Producer(request.clone())),
            request,
            last_sequence_id: -1,
            message_bytes_max: 0,
            pending: VecDeque::new(),
            pending_frames: VecDeque::new(),
            frame: Vec::new(),
        };
        while producer.attachment.connection().is_none() {
            if let Err(error) = producer.advance().await {
                producer.retry(error)?;
            }
        }
        Ok(producer)
    }

    /// Its name, which belongs in the metadata of its own messages.
    pub fn name(&self) -> &str {
        self.request.producer_name()
    }

    /// The last sequence id that the topic had stored under this name when the producer last attached, or -1. A topic
    /// knows it only with deduplication.
    pub fn last_sequence_id(&self) -> i64 {
        self.last_sequence_id
    }

    /// How many entries have no receipt yet.
    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    /// The size of those entries' frames.
    pub fn pending_bytes(&self) -> usize {
        self.pending_frames.len()
    }

    /// Queues an entry, which leaves while [`receipt`](Self::receipt) waits. The metadata is sent as it is, so the
    /// caller gives it a rising sequence id. One that is too large is refused, and the producer stays usable.
    pub fn send(&mut self, metadata: &MessageMetadata, payload: &[u8]) -> Result<()> {
        let bytes_max = self.message_bytes_max;
        let too_large = |bytes| Error::Invalid(format!("it has {bytes} bytes, and maxMessageSize is {bytes_max}"));
        if payload.len() > bytes_max {
            return Err(too_large(payload.len()));
        }
        self.frame.clear();
        request::send(&mut self.frame, self.request.producer_id, metadata, payload);
        if self.frame.len() > bytes_max + protocol::FRAME_PADDING_BYTES {
            return Err(too_large(self.frame.len()));
        }
        self.pending.push_back((metadata.sequence_id, self.frame.len()));
        self.pending_frames.extend(&self.frame);
        if let Some(connection) = self.attachment.connection() {
            connection.output().extend_from_slice(&self.frame);
        }
        Ok(())
    }

    /// Waits for the receipt of the oldest pending entry. With none pending, it keeps the producer attached for as long
    /// as it is awaited. It is safe to cancel, and an error is final.
    pub async fn receipt(&mut self) -> Result<Receipt> {
        loop {
            let outcome = match self.take_receipt() {
                Ok(Some(receipt)) => return Ok(receipt),
                Ok(None) => self.advance().await,
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                self.retry(error)?;
            }
        }
    }

    fn take_receipt(&mut self) -> Result<Option<Receipt>> {
        let Some(connection) = self.attachment.connection() else { return Ok(None) };
        let Some(frame) = connection.next_frame()? else { return Ok(None) };
        if frame.kind() != Some(Kind::SendReceipt) {
            return Err(Error::unexpected(frame.command()?.kind()));
        }
        let receipt = Receipt::read(frame.body)?;
        let Some((_, bytes)) = self.pending.pop_front_if(|(oldest, _)| *oldest == receipt.sequence_id) else {
            return Err(Error::Protocol(format!("the receipt for {} came out of order", receipt.sequence_id)));
        };
        self.pending_frames.drain(..bytes);
        self.attachment.note_progress();
        Ok(Some(receipt))
    }

    async fn advance(&mut self) -> Result<()> {
        let success = match self.attachment.advance().await? {
            None => return Ok(()),
            Some(Command::ProducerSuccess(success)) => success,
            Some(other) => return Err(Error::unexpected(other.kind())),
        };
        self.last_sequence_id = success.last_sequence_id();
        self.request.topic_epoch = success.topic_epoch;
        self.request.producer_name = Some(success.producer_name);
        if let Some(connection) = self.attachment.connection() {
            self.message_bytes_max = connection.message_bytes_max();
            connection.output().extend_from_slice(self.pending_frames.make_contiguous());
        }
        // A broker that takes the producer and then none of its messages has made no progress.
        if self.pending.is_empty() {
            self.attachment.note_progress();
        }
        Ok(())
    }

    fn retry(&mut self, error: Error) -> Result<()> {
        // A higher epoch lets the new connection replace an old one that the broker still believes in.
        self.request.epoch = Some(self.request.epoch() + 1);
        self.attachment.retry(error, Command::Producer(self.request.clone()))
    }
}
