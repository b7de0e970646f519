//! Lists the topics of a namespace or a bundle, within the call's memory.

use names::{BundleName, NamespaceName, TopicName};

use crate::call::Call;
use crate::owner::NAME_OVERHEAD_BYTES;
use crate::refusal::{Refusal, Result};

/// The topics of a namespace, with each partition by itself. One short record can stand for thousands of names, so their
/// memory is reserved before they are made.
pub(super) async fn of_namespace(call: &Call, namespace: &NamespaceName) -> Result<Vec<TopicName>> {
    let infos = call.cluster.topic_infos(namespace).await?.into_iter();
    let sizes = infos.map(|(name, info)| {
        info.partitions as usize * (name.as_str().len() + NAME_OVERHEAD_BYTES) + size_of::<TopicName>()
    });
    let bytes = sizes.sum();
    call.memory.wait_for_room(bytes).await?;
    call.memory.reserve(bytes)?;
    Ok(call.cluster.topics(namespace).await?)
}

/// The topics of a bundle, which must be one of its namespace's.
pub(super) async fn of_bundle(call: &Call, bundle: &BundleName) -> Result<Vec<TopicName>> {
    if !call.cluster.namespace(&bundle.namespace).await?.bundles.has(bundle.range) {
        return Err(Refusal::precondition(format!("Invalid bundle range: {bundle} is not a bundle of the namespace")));
    }
    let mut topics = of_namespace(call, &bundle.namespace).await?;
    topics.retain(|topic| bundle.contains(topic));
    Ok(topics)
}
