//! Changes to topics' heads. All waiting swaps share one transaction, which also checks that this journal is open.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use futures::future::try_join_all;
use metadata::{TRANSACTION_BYTES_MAX, Transaction, Version};
use rustc_hash::FxHashSet;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use crate::error::{Error, Result};
use crate::format::records::{Head, open_key};
use crate::journal::record::commit;
use crate::session::Session;

pub(crate) struct Swap {
    pub(crate) key: String,
    pub(crate) expected: Option<Version>,
    /// `None` deletes the head.
    pub(crate) head: Option<Head>,
    /// After an error the head is unchanged, unless the journal has failed too.
    pub(crate) reply: oneshot::Sender<Result<Swapped>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Swapped {
    Done(Option<Version>),
    /// Somebody else changed the head, while this journal was open.
    Lost,
}

pub(crate) async fn run(session: Arc<Session>, mut requests: mpsc::UnboundedReceiver<Swap>) {
    let mut waiting = VecDeque::new();
    let mut arrived = Vec::new();
    while !waiting.is_empty() || requests.recv_many(&mut arrived, usize::MAX).await > 0 {
        waiting.extend(arrived.drain(..).chain(std::iter::from_fn(|| requests.try_recv().ok())));
        let mut transaction = begin(&session);
        let mut keys = FxHashSet::default();
        let mut batch = Vec::new();
        while transaction.bytes() < TRANSACTION_BYTES_MAX * 9 / 10
            && let Some(swap) = waiting.pop_front_if(|swap| keys.insert(swap.key.clone()))
        {
            add(&mut transaction, &swap);
            batch.push(swap);
        }
        if let Err(error) = commit_swaps(&session, transaction, &mut batch).await {
            // The journal fails before any caller hears of it, so that none deletes a file that a head may refer to.
            return session.fail(error);
        }
    }
}

fn begin(session: &Session) -> Transaction {
    let mut transaction = Transaction::new();
    transaction.check(open_key(session.id), Some(session.record.open_version));
    transaction
}

fn add(transaction: &mut Transaction, swap: &Swap) {
    match (swap.head, swap.expected) {
        (Some(head), expected) => transaction.put(&swap.key, head.encode(), expected),
        (None, Some(expected)) => transaction.delete(&swap.key, expected),
        (None, None) => transaction.check(&swap.key, None),
    };
}

/// Answers every swap. An error means that the journal is closed, or that an outcome stays unknown.
async fn commit_swaps(session: &Session, mut transaction: Transaction, batch: &mut Vec<Swap>) -> Result<()> {
    let engine = &session.engine;
    let started = Instant::now();
    let mut in_doubt = false;
    while !batch.is_empty() {
        let outcome = match commit(engine, transaction).await {
            Ok(versions) => {
                for (swap, version) in batch.drain(..).zip(versions.into_iter().skip(1)) {
                    _ = swap.reply.send(Ok(Swapped::Done(version)));
                }
                Ok(())
            }
            Err(metadata::Error::Conflict { index: 0, .. }) => return Err(Error::Fenced),
            Err(metadata::Error::Conflict { .. }) => read_back(session, batch).await,
            Err(error) => {
                in_doubt |= matches!(error, metadata::Error::Unknown(_));
                Err(error.into())
            }
        };
        match outcome {
            Ok(()) => session.metadata_error.clear(),
            Err(error) if error.is_fenced() || (in_doubt && started.elapsed() >= engine.tuning.retry_time) => {
                return Err(error);
            }
            Err(error) if in_doubt => {
                session.metadata_error.report(&error);
                session.check_room().await;
                sleep(engine.tuning.retry_time / 600).await;
            }
            Err(error) => batch.drain(..).for_each(|swap| _ = swap.reply.send(Err(error.clone()))),
        }
        transaction = begin(session);
        batch.iter().for_each(|swap| add(&mut transaction, swap));
    }
    Ok(())
}

/// Answers the swaps whose heads have changed, by an earlier try of ours or by somebody else.
async fn read_back(session: &Session, batch: &mut Vec<Swap>) -> Result<()> {
    let metadata = &session.engine.metadata;
    let stored = try_join_all(batch.iter().map(|swap| metadata.get(&swap.key))).await?;
    metadata.get(&open_key(session.id)).await?.ok_or(Error::Fenced)?;
    for (swap, stored) in std::mem::take(batch).into_iter().zip(stored) {
        let (version, value) = stored.map(|stored| (stored.version, stored.value)).unzip();
        if version == swap.expected {
            batch.push(swap);
        } else {
            let ours = value == swap.head.map(|head| head.encode());
            _ = swap.reply.send(Ok(if ours { Swapped::Done(version) } else { Swapped::Lost }));
        }
    }
    Ok(())
}
