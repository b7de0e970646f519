//! Finds and changes the catalog's record of the namespace or the topic that a call names.

use cluster::{Namespace, TopicInfo};
use names::TopicName;

use crate::call::Call;
use crate::refusal::Refusal;
use crate::reply::{Result, done};

/// Checks that the topic or else the namespace in the path exists.
pub(super) async fn require(call: &Call) -> Result<()> {
    call.cluster.namespace(&call.namespace()?).await?;
    if call.has("topic") {
        call.cluster.topic_info(&call.topic_name()?).await?;
    }
    Ok(())
}

/// The call's topic, for something that all partitions of a partitioned topic share.
pub(super) fn whole_topic(call: &Call, what: &str) -> Result<TopicName> {
    let name = call.topic_name()?;
    match name.partition_index() {
        Some(_) => Err(Refusal::precondition(format!(
            "Not allowed to set/get topic {what} for a partition; use {}",
            name.base()
        ))),
        None => Ok(name),
    }
}

pub(super) async fn update_namespace(call: &Call, mut change: impl FnMut(&mut Namespace) + Send) -> Result {
    let change = |namespace: &mut Namespace| {
        change(namespace);
        Ok(())
    };
    done(call.cluster.update_namespace(&call.namespace()?, change).await)
}

/// `what` names the part of the record in the refusal for a partition.
pub(super) async fn update_topic(call: &Call, what: &str, mut change: impl FnMut(&mut TopicInfo) + Send) -> Result {
    let change = |info: &mut TopicInfo| {
        change(info);
        Ok(())
    };
    done(call.cluster.update_topic(&whole_topic(call, what)?, change).await)
}
