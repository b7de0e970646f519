//! What an operator can change in a topic. Each change is durable by the time that it returns.

use std::time::Duration;

use storage::Search;

use crate::task::Task;
use crate::{Error, LastMessage, Position, Properties, Topic, aging, clock};

impl Topic {
    /// The names of its subscriptions, readers included, in order.
    pub async fn subscriptions(&self) -> Result<Vec<String>, Error> {
        self.ask(|task| Ok(task.subscription_names())).await
    }

    /// Creates a durable subscription.
    pub async fn create_subscription(&self, name: &str, start: Position, properties: Properties) -> Result<(), Error> {
        let (name, start) = (name.to_owned(), self.resolve(start).await?);
        self.change(move |task| task.create_durable_subscription(&name, &start, properties)).await
    }

    /// Deletes a subscription. Unless forced, it is refused while consumers are connected.
    pub async fn delete_subscription(&self, name: &str, force: bool) -> Result<(), Error> {
        let name = name.to_owned();
        self.change(move |task| task.delete_subscription(task.find(&name)?, force)).await
    }

    /// Disconnects a subscription's consumer, whose unacked messages go to the others. If several have the name, the
    /// address says which. Gives the number that were disconnected.
    pub async fn disconnect_consumer(
        &self,
        subscription: &str,
        consumer: &str,
        address: Option<&str>,
    ) -> Result<usize, Error> {
        let (subscription, consumer, address) =
            (subscription.to_owned(), consumer.to_owned(), address.map(str::to_owned));
        self.change(move |task| task.disconnect_named(&subscription, &consumer, address.as_deref())).await
    }

    /// Whether it has no entries, no producers, and no consumers but those that take any schema.
    pub async fn is_unused(&self) -> Result<bool, Error> {
        self.ask(|task| Ok(task.is_unused())).await
    }

    /// A subscription's properties.
    pub async fn subscription_properties(&self, name: &str) -> Result<Properties, Error> {
        let name = name.to_owned();
        self.ask(move |task| Ok(task.subscription(&name)?.properties.clone())).await
    }

    /// Replaces a subscription's properties.
    pub async fn set_subscription_properties(&self, name: &str, properties: Properties) -> Result<(), Error> {
        let name = name.to_owned();
        self.change(move |task| task.find(&name).map(|id| task.set_properties(id, properties))).await
    }

    /// Acks a subscription's next `count` unacked entries.
    pub async fn skip(&self, name: &str, count: u64) -> Result<(), Error> {
        let name = name.to_owned();
        self.change(move |task| task.find(&name).map(|id| task.skip_next(id, count))).await
    }

    /// Acks the whole backlog of one subscription, or of all.
    pub async fn clear_backlog(&self, name: Option<&str>) -> Result<(), Error> {
        let name = name.map(str::to_owned);
        self.change(move |task| {
            task.select(name.as_deref())?.into_iter().for_each(|id| task.skip_next(id, u64::MAX));
            Ok(())
        })
        .await
    }

    /// Expires what is older than `age` in one subscription, or in all. A delayed message ages from when it is due.
    pub async fn expire_older_than(&self, name: Option<&str>, age: Duration) -> Result<(), Error> {
        let name = name.map(str::to_owned);
        let subscriptions = self.ask(move |task| task.select(name.as_deref())).await?;
        aging::expire(self, &subscriptions, 0, clock::now().saturating_sub(clock::millis(age))).await?;
        self.change(|_| Ok(())).await
    }

    /// Expires all of a subscription's entries before `position`.
    pub async fn expire_before(&self, name: &str, position: Position) -> Result<(), Error> {
        let (name, position) = (name.to_owned(), self.resolve(position).await?);
        self.change(move |task| {
            let (id, end) = (task.find(&name)?, task.offset_of(&position, false));
            task.expire(id, std::slice::from_ref(&(0..end)));
            Ok(())
        })
        .await
    }

    /// Moves a subscription, forgets its acks from there on, and disconnects its consumers.
    pub async fn reset(&self, name: &str, position: Position) -> Result<(), Error> {
        let (name, position) = (name.to_owned(), self.resolve(position).await?);
        self.change(move |task| task.find(&name).map(|id| task.seek(id, &position))).await
    }

    /// Takes no more messages, for good, and gives the last one.
    pub async fn terminate(&self) -> Result<LastMessage, Error> {
        self.change(Task::terminate).await?;
        self.last_message().await
    }

    /// Drops every entry, and keeps the subscriptions.
    pub async fn truncate(&self) -> Result<(), Error> {
        self.change(|task| {
            task.truncate();
            Ok(())
        })
        .await
    }

    /// Turns a time into an id, which the task can use without reading.
    pub(crate) async fn resolve(&self, position: Position) -> Result<Position, Error> {
        let Position::Time(time) = position else { return Ok(position) };
        let reader = self.ask(|task| Ok(task.log.reader())).await?;
        let offset = reader.find(Search::PublishTime(time)).await?;
        self.ask(move |task| Ok(Position::At(task.ids().of(offset)))).await
    }
}
