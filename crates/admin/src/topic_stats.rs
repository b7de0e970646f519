//! One topic's stats, as both the routes and `/metrics` show them.

use topic::Topic;
use topic::stats::TopicStats;

/// The age of the backlog takes a read, so it is looked up only where a quota makes it matter.
pub(crate) async fn of(topic: &Topic) -> Result<TopicStats, topic::Error> {
    let stats = topic.stats().await?;
    let is_aging = stats.backlog_quota_limit_time > 0 && stats.backlog_size > 0;
    if is_aging { topic.stats_with_backlog_times().await } else { Ok(stats) }
}
