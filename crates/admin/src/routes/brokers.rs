//! Brokers: probes, members, owned bundles and settings.

use std::collections::BTreeMap;

use serde_json::json;
use settings::Settings;

use crate::access::Rule::{Anyone, Metrics, Open, SuperUser};
use crate::call::Call;
use crate::prometheus;
use crate::refusal::Refusal;
use crate::reply::{Reply, Result, done};
use crate::table::Table;

pub(super) fn add(table: &mut Table) {
    table.under(&[""]).get("/metrics", Metrics, prometheus::scrape).get("/status.html", Open, status);
    table
        .under(&["/admin/v2/brokers"])
        .get("", SuperUser, list)
        .get("/{cluster}", SuperUser, list)
        .get("/leaderBroker", SuperUser, leader)
        .get("/{cluster}/{broker}/ownedNamespaces", SuperUser, owned_bundles)
        .get("/ready", Anyone, ready)
        .get("/health", SuperUser, health)
        .get("/version", Anyone, |_| async { Reply::text(env!("CARGO_PKG_VERSION")) })
        .get("/internal-configuration", SuperUser, stores)
        .get("/configuration", SuperUser, dynamic_keys)
        .get("/configuration/values", SuperUser, overrides)
        .get("/configuration/runtime", SuperUser, in_force)
        .post("/configuration/{key}/{value}", SuperUser, change)
        .delete("/configuration/{key}", SuperUser, change)
        // Quotas are checked as messages come and go, so a check is always just done.
        .get("/backlog-quota-check", SuperUser, |_| async { Ok(Reply::Empty) });
}

/// For load balancers and Pulsar's Helm chart, which bring no credentials and are told no more than yes or no.
async fn status(call: Call) -> Result {
    call.cluster.ready().map_err(|_| Refusal::unavailable("The broker is not ready"))?;
    Reply::text("OK")
}

async fn ready(call: Call) -> Result {
    call.cluster.ready().map_err(Refusal::unavailable)?;
    Reply::text("ok")
}

async fn health(call: Call) -> Result {
    if let Some(id) = call.query::<String>("brokerId")? {
        require_broker(&call, &id).await?;
    }
    call.cluster.ready().map_err(Refusal::unavailable)?;
    // This one goes to the metadata store, where readiness only looks at what the broker last knew.
    call.cluster.clusters().await?;
    Reply::text("ok")
}

async fn list(call: Call) -> Result {
    require_own_cluster(&call).await?;
    call.reply(call.cluster.brokers().await?.into_iter().map(|broker| broker.id).collect::<Vec<_>>())
}

async fn leader(call: Call) -> Result {
    let leader = call.cluster.leader().await?;
    call.reply(json!({"brokerId": leader.id, "serviceUrl": leader.addresses.web_url.or(leader.addresses.web_url_tls)}))
}

async fn owned_bundles(call: Call) -> Result {
    require_own_cluster(&call).await?;
    require_broker(&call, &call.param("broker")?).await?;
    let status = json!({"broker_assignment": "shared", "is_controlled": false, "is_active": true});
    call.reply(
        call.cluster.owned_bundles().iter().map(|bundle| (bundle.to_string(), &status)).collect::<BTreeMap<_, _>>(),
    )
}

async fn require_own_cluster(call: &Call) -> Result<()> {
    if call.has("cluster") && call.param("cluster")? != call.cluster.settings().cluster_name {
        call.cluster.cluster(&call.param("cluster")?).await?;
        return Err(Refusal::unsupported("calls on another cluster"));
    }
    Ok(())
}

/// Redirects to the broker with this id, unless it is this one.
async fn require_broker(call: &Call, id: &str) -> Result<()> {
    if id == call.cluster.broker().id {
        return Ok(());
    }
    let found = call.cluster.brokers().await?.into_iter().find(|broker| broker.id == id);
    let broker = found.ok_or_else(|| Refusal::not_found(format!("Broker {id:?} not found")))?;
    Err(Refusal::elsewhere(broker.addresses, "That is another broker"))
}

async fn stores(call: Call) -> Result {
    let url = &call.cluster.settings().metadata_store_url;
    call.reply(json!({
        "metadataStoreUrl": url, "configurationMetadataStoreUrl": url, "zookeeperServers": url, "configurationStoreServers": url,
    }))
}

async fn dynamic_keys(call: Call) -> Result {
    call.reply(Settings::describe().iter().filter(|row| row.dynamic).map(|row| row.key).collect::<Vec<_>>())
}

async fn overrides(call: Call) -> Result {
    call.reply(call.cluster.dynamic_settings().await?)
}

async fn in_force(call: Call) -> Result {
    call.reply(call.cluster.settings().list().collect::<BTreeMap<_, _>>())
}

async fn change(call: Call) -> Result {
    let key = call.param("key")?;
    let row = Settings::find(&key).filter(|row| row.dynamic);
    let row = row.ok_or_else(|| Refusal::precondition(format!("Can't update non-dynamic configuration: {key:?}")))?;
    let value = call.has("value").then(|| call.param("value")).transpose()?;
    done(call.cluster.set_dynamic_setting(row.key, value.as_deref()).await)
}
