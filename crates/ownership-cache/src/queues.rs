//! One queue of jobs for each key, run one after another by a loop, so that depth costs no stack.
//!
//! Unlike waiters on a lock, the jobs take their places at the call, and all run even if nobody waits for them.
//! A queue's loop is a shared future. A spawned task polls it; if the runtime drops that task, the callers take over.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use crate::{Error, Key};

/// The result of a job, which it may give before it ends.
pub(crate) type Outcome<T> = BoxFuture<'static, Result<T, Error>>;
pub(crate) type Reply<T> = oneshot::Sender<Result<T, Error>>;

type Map<K, T> = Mutex<HashMap<K, Queue<T>>>;

pub(crate) struct JobQueues<K, T> {
    runtime: Handle,
    queues: Arc<Map<K, T>>,
}

struct Queue<T> {
    jobs: VecDeque<BoxFuture<'static, ()>>,
    driver: Driver,
    /// The outcome of the last job, if others may share it, and whether it is too late for that.
    joinable: Option<(Shared<Outcome<T>>, Arc<AtomicBool>)>,
}

#[derive(Clone)]
struct Driver {
    run: Shared<BoxFuture<'static, ()>>,
    /// Closes when the task ends or is dropped.
    task: watch::Receiver<()>,
}

impl<K: Key, T: Clone + Send + Sync + 'static> JobQueues<K, T> {
    pub(crate) fn new(runtime: Handle) -> Self {
        Self { runtime, queues: Arc::default() }
    }

    pub(crate) fn keys(&self) -> Vec<K> {
        self.queues.lock().keys().cloned().collect()
    }

    /// Queues a job.
    pub(crate) fn push<R: Send + 'static>(
        &self,
        key: &K,
        job: impl FnOnce(Reply<R>) -> BoxFuture<'static, ()>,
    ) -> Outcome<R> {
        self.with_queue(key, |queue| queue.push(job))
    }

    /// Queues a job, unless the last one was queued this way too and has no outcome yet: then that one stands for both.
    pub(crate) fn push_or_join(&self, key: &K, job: impl FnOnce() -> Outcome<T>) -> Shared<Outcome<T>> {
        self.with_queue(key, |queue| match &queue.joinable {
            Some((outcome, decided)) if !decided.load(Ordering::SeqCst) => outcome.clone(),
            _ => {
                let decided = Arc::new(AtomicBool::new(false));
                let flag = decided.clone();
                let outcome = queue.push(|reply| {
                    let job = job();
                    Box::pin(async move {
                        let outcome = job.await;
                        flag.store(true, Ordering::SeqCst);
                        let _ = reply.send(outcome);
                    })
                });
                queue.joinable.insert((outcome.shared(), decided)).0.clone()
            }
        })
    }

    fn with_queue<R>(&self, key: &K, act: impl FnOnce(&mut Queue<T>) -> R) -> R {
        let mut queues = self.queues.lock();
        let vacant = match queues.entry(key.clone()) {
            Entry::Occupied(queue) => return act(queue.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        let (alive, task) = watch::channel(());
        let run = drain(self.queues.clone(), key.clone()).boxed().shared();
        let driver = Driver { run: run.clone(), task };
        let result = act(vacant.insert(Queue { jobs: VecDeque::new(), driver, joinable: None }));
        drop(queues);
        self.runtime.spawn(async move {
            run.await;
            drop(alive);
        });
        result
    }
}

impl<T> Queue<T> {
    fn push<R: Send + 'static>(&mut self, job: impl FnOnce(Reply<R>) -> BoxFuture<'static, ()>) -> Outcome<R> {
        let (reply, mut outcome) = oneshot::channel();
        self.jobs.push_back(job(reply));
        self.joinable = None;
        let Driver { run, mut task } = self.driver.clone();
        let take_over = async move {
            let _ = task.changed().await;
            run.await;
        };
        Box::pin(async move {
            let outcome = tokio::select! {
                biased;
                outcome = &mut outcome => outcome,
                () = take_over => outcome.await,
            };
            outcome.unwrap_or(Err(Error::Panicked))
        })
    }
}

async fn drain<K: Key, T>(queues: Arc<Map<K, T>>, key: K) {
    loop {
        let job = {
            let mut queues = queues.lock();
            match queues.get_mut(&key).and_then(|queue| queue.jobs.pop_front()) {
                Some(job) => job,
                None => return drop(queues.remove(&key)),
            }
        };
        // The caller learns of a panic from the dropped reply.
        let _ = AssertUnwindSafe(job).catch_unwind().await;
        tokio::task::coop::consume_budget().await;
    }
}
