//! Waits on all of a load's connections at once, with a timer that is finer than tokio's millisecond.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use anyhow::Result;
use client::Connection;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::unix::pipe::Receiver;

pub(super) struct Waiter {
    /// A timerfd, which is read as a pipe is.
    timer: Receiver,
}

impl Waiter {
    pub(super) fn new() -> Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        Ok(Self { timer: Receiver::from_owned_fd_unchecked(timer)? })
    }

    /// Lets every connection write and read. Returns once one has done either, or after at most `timeout`.
    pub(super) async fn exchange(&mut self, connections: &mut [Connection], timeout: Duration) -> Result<()> {
        let mut is_timer_set = false;
        let mut has_waited = false;
        poll_fn(|context| -> Poll<Result<()>> {
            let mut has_moved = false;
            for connection in &mut *connections {
                has_moved |= connection.poll_exchange(context)?.is_ready();
            }
            if has_moved || timeout.is_zero() {
                return Poll::Ready(Ok(()));
            }
            has_waited = true;
            if !std::mem::replace(&mut is_timer_set, true) {
                let once = Itimerspec { it_interval: Timespec::default(), it_value: Timespec::try_from(timeout)? };
                timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
            }
            Pin::new(&mut self.timer).poll_read(context, &mut ReadBuf::new(&mut [0; 8])).map_err(Into::into)
        })
        .await?;
        // The runtime learns which sockets are ready only while this task is not running.
        if !has_waited {
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}
