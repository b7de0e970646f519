//! Schemas and admin bodies that are small on the wire and huge once they are parsed. The broker may take or refuse them.

use anyhow::{Context, Result, ensure};
use client::Connection;
use futures::future::join_all;
use protocol::{Command, command};

use super::rig::Rig;
use super::traffic::topic;

/// The number of Pulsar's `Schema.Type.Avro`.
const AVRO: i32 = 4;
const SCHEMA_DEPTH: usize = 40;
const SCHEMA_BYTES: usize = 490_000;
/// This is just under the admin API's limit.
const BODY_BYTES: usize = (4 << 20) - 1024;
const FLAT_BODIES: usize = 8;

/// A JSON array that repeats `item` until it has about `bytes`.
fn array_of(item: &str, bytes: usize) -> String {
    format!("[{}{item}]", format!("{item},").repeat((bytes / (item.len() + 1)).saturating_sub(1)))
}

/// Makes a producer whose schema is nested records around a long default list, and says what became of it.
pub(super) async fn send_schema(connection: &mut Connection, scale: f64) -> Result<String> {
    let list = array_of("0", (SCHEMA_BYTES as f64 * scale) as usize);
    let mut field_type = format!(r#"{{"type":"array","items":"int"}},"default":{list}"#);
    for depth in 0..SCHEMA_DEPTH {
        field_type = format!(r#"{{"type":"record","name":"r{depth}","fields":[{{"name":"f","type":{field_type}}}]}}"#);
    }
    let schema = command::Schema { name: "nested".into(), data: field_type.into(), kind: AVRO, ..Default::default() };
    let request = command::Producer { topic: schema_topic(), schema: Some(schema), ..Default::default() };
    match connection.call(Command::Producer(request)).await {
        Ok(_) => Ok("taken".into()),
        Err(refusal @ client::Error::Refused { .. }) => Ok(format!("refused: {:.200}", refusal.to_string())),
        Err(error) => Err(error.into()),
    }
}

pub(super) fn schema_topic() -> String {
    topic("schema")
}

/// Sends one body of deeply nested objects, and then several flat ones at once. Gives the status of each reply.
pub(super) async fn send_bodies(rig: &Rig, scale: f64) -> Result<String> {
    let bytes = (BODY_BYTES as f64 * scale) as usize;
    let post = async |item: &str| {
        let body = format!(r#"{{"retentionTimeInMinutes":0,"retentionSizeInMB":0,"extra":{}}}"#, array_of(item, bytes));
        let Err(error) = rig.broker.admin("POST", "namespaces/public/default/retention", &body).await else {
            return Ok("taken".to_owned());
        };
        let text = error.to_string();
        let status = text.split_once("/retention: ").and_then(|(_, reply)| reply.split(' ').next());
        let status = status.with_context(|| format!("a body got no answer: {text}"))?;
        ensure!(status != "500", "{text:.200}");
        Ok(status.to_owned())
    };
    let nested = post(&format!("{}0{}", r#"{"":"#.repeat(100), "}".repeat(100))).await?;
    let flat = join_all((0..FLAT_BODIES).map(|_| post("0"))).await.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(format!("nested: {nested}; flat: {}", flat.join(", ")))
}
