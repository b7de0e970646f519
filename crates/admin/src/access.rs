//! Who is calling, and whether a route's rule lets them.

use std::sync::Arc;

use auth::{Authenticator, Operation, Peer};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use cluster::Cluster;

use crate::head::Head;
use crate::refusal::{Refusal, Result};

/// Who may use a route. A super-user may use all, and a tenant's admin all that name the tenant, but for `SuperUser` ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    /// No credentials are asked for.
    Open,
    /// `Open`, unless `authenticateMetricsEndpoint` makes it `Anyone`.
    Metrics,
    /// Any authenticated role.
    Anyone,
    SuperUser,
    TenantAdmin,
    /// Either grant on the topic, or if the route names none, on the namespace.
    Lookup,
    /// The consume grant on the topic, or else on the namespace, and any grant that the named subscription needs.
    Consume,
}

pub(crate) struct Access {
    cluster: Cluster,
    authenticator: Authenticator,
}

impl Access {
    pub(crate) fn new(cluster: Cluster, authenticator: Authenticator) -> Self {
        Self { cluster, authenticator }
    }

    /// The `WWW-Authenticate` header of a 401.
    pub(crate) fn challenge(&self) -> HeaderValue {
        HeaderValue::from_static(self.authenticator.http_challenge())
    }

    /// Gives the caller's role.
    pub(crate) async fn authenticate(&self, headers: &HeaderMap, peer: &Peer) -> Result<Arc<str>> {
        let identity = self.authenticator.http(headers.get(AUTHORIZATION).map(HeaderValue::as_bytes), peer).await;
        let role = identity.map_err(|refusal| Refusal::new(StatusCode::UNAUTHORIZED, refusal))?.role;
        // Ignoring this header would give a proxy's every client the proxy's own rights.
        if self.authenticator.is_enabled() && headers.contains_key("x-original-principal") {
            return Err(Refusal::forbidden("Acting for another role, as a proxy does, is not supported"));
        }
        Ok(role)
    }

    /// Looks only at names and grants, so that a refusal says nothing of what exists.
    /// Gives the caller's role, unless the route is open to callers who have none.
    pub(crate) async fn check(&self, rule: Rule, head: &Head) -> Result<Option<Arc<str>>> {
        if rule == Rule::Open || (rule == Rule::Metrics && !self.cluster.settings().authenticate_metrics_endpoint) {
            return Ok(None);
        }
        let role = self.authenticate(&head.parts.headers, &head.connection.peer).await?;
        let outcome = match rule {
            Rule::Open | Rule::Metrics | Rule::Anyone => self.require(&role, Operation::Anyone).await,
            Rule::SuperUser => self.require(&role, Operation::SuperUser).await,
            Rule::TenantAdmin => self.require(&role, Operation::Administer(&head.tenant()?)).await,
            Rule::Lookup if head.has("topic") => self.require(&role, Operation::Lookup(&head.topic_name()?)).await,
            Rule::Lookup => self.require(&role, Operation::ListTopics(&head.namespace()?)).await,
            Rule::Consume => self.check_consumer(&role, head).await,
        };
        outcome.map(|()| Some(role))
    }

    async fn check_consumer(&self, role: &str, head: &Head) -> Result<()> {
        self.require_subscription(role, head, head.optional_subscription()?.as_deref()).await?;
        // A change to all subscriptions at once includes those that are reserved for certain roles.
        if head.parts.method == Method::POST && !head.has("subscription") {
            for name in self.cluster.namespace(&head.namespace()?).await?.grants.subscriptions.keys() {
                self.require_subscription(role, head, Some(name)).await?;
            }
        }
        Ok(())
    }

    async fn require_subscription(&self, role: &str, head: &Head, subscription: Option<&str>) -> Result<()> {
        if head.has("topic") {
            self.require(role, Operation::Consume(&head.topic_name()?, subscription)).await
        } else {
            self.require(role, Operation::ConsumeNamespace(&head.namespace()?, subscription)).await
        }
    }

    async fn require(&self, role: &str, operation: Operation<'_>) -> Result<()> {
        Ok(self.cluster.authorize(role, operation).await?)
    }
}
