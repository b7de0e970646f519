//! A request's body, which is reserved before it is read and measured before it is parsed.

use std::time::Duration;

use axum::body::HttpBody;
use axum::http::StatusCode;
use bytes::Bytes;
use futures::StreamExt;
use serde::de::DeserializeOwned;
use settings::Settings;
use tokio::time::timeout;

use crate::json::{self, Json};
use crate::memory::Pools;
use crate::pool::{Lease, Pool, SMALL_BYTES_MAX, TINY_BYTES_MAX};
use crate::refusal::{Refusal, Result};

#[derive(Default)]
pub(crate) struct Body {
    bytes: Bytes,
    /// Why it cannot be read as JSON. Only a handler that asks for the JSON is refused.
    fault: Option<Refusal>,
    _leases: Vec<Lease>,
}

impl Body {
    /// Reads a body within the size limit and the idle timeout, and reserves the memory for parsing it.
    pub(crate) async fn receive(incoming: axum::body::Body, settings: &Settings, pools: &Pools) -> Result<Self> {
        let time_limit = Duration::from_millis(settings.http_server_idle_timeout);
        let receiving = collect(incoming, settings.http_max_request_size, &pools.bodies, time_limit);
        let (bytes, lease) = receiving.await?;
        let mut leases = vec![lease];
        let fault = match parsing_cost(&bytes, &pools.parsed) {
            Ok(cost) => {
                leases.push(pools.parsed.lease(cost).await?);
                None
            }
            Err(refusal) => Some(refusal),
        };
        Ok(Self { bytes, fault, _leases: leases })
    }

    /// The body as it was sent.
    pub(crate) fn bytes(&self) -> Bytes {
        self.bytes.clone()
    }

    /// The body's JSON, which is null if there is no body.
    pub(crate) fn json(&self) -> Result<Json<'_>> {
        match &self.fault {
            Some(refusal) => Err(refusal.clone()),
            None => text_of(&self.bytes).map(Json::trusted),
        }
    }

    pub(crate) fn required_json(&self) -> Result<Json<'_>> {
        let json = self.json()?;
        if json.is_null() { Err(Refusal::bad_request("The request entity cannot be empty")) } else { Ok(json) }
    }

    /// Reads the body, if there is one.
    pub(crate) fn optional<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.json()?.read("the body")
    }

    pub(crate) fn required<T: DeserializeOwned>(&self) -> Result<T> {
        self.required_json()?.read("the body")
    }
}

/// A body's text, without a byte order mark or space around it.
pub(crate) fn text_of(bytes: &[u8]) -> Result<&str> {
    match bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes).trim_ascii() {
        [] => Ok("null"),
        text => str::from_utf8(text).map_err(|error| Refusal::bad_request(format!("The body is not JSON: {error}"))),
    }
}

fn parsing_cost(bytes: &[u8], pool: &Pool) -> Result<usize> {
    let cost = json::measure(text_of(bytes)?)?;
    if cost > pool.capacity() {
        let reason =
            format!("Reading the body would take {cost} bytes, which is more than an eighth of memoryBudgetMB");
        return Err(Refusal::too_large(reason));
    }
    Ok(cost)
}

async fn collect(
    incoming: axum::body::Body,
    limit: usize,
    pool: &Pool,
    time_limit: Duration,
) -> Result<(Bytes, Lease)> {
    let check_size = |size: usize| {
        if size > limit {
            Err(Refusal::too_large(format!(
                "The request body is larger than httpMaxRequestSize, which is {limit} bytes"
            )))
        } else if size > pool.capacity() {
            Err(Refusal::too_large("The request body is larger than an eighth of memoryBudgetMB"))
        } else {
            Ok(size)
        }
    };
    let declared = check_size(incoming.size_hint().lower().try_into().unwrap_or(usize::MAX))?;
    let mut lease = pool.lease(declared).await?;
    let reading = async {
        let mut chunks = incoming.into_data_stream();
        let mut bytes = Vec::with_capacity(declared);
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| Refusal::bad_request(format!("The body could not be read: {error}")))?;
            let size = check_size(bytes.len() + chunk.len())?;
            if size > lease.bytes() {
                // A body of unknown length takes the most of each queue, so that it never waits twice in the same one.
                let step = [TINY_BYTES_MAX, SMALL_BYTES_MAX].into_iter().find(|step| size <= *step);
                lease = pool.lease(step.unwrap_or(limit.min(pool.capacity()))).await?;
                bytes.reserve_exact(lease.bytes() - bytes.len());
            }
            bytes.extend_from_slice(&chunk);
        }
        bytes.shrink_to_fit();
        lease.shrink(bytes.len());
        Ok((bytes.into(), lease))
    };
    let late = |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "The body did not come within httpServerIdleTimeout");
    timeout(time_limit, reading).await.map_err(late)?
}
