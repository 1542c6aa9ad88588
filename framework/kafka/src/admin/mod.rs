//! Admin requests: describes and creates topics, describes groups, and checks permissions.
//!
//! All requests to one cluster go through one admin client.

mod creation;
mod deletion;
mod groups;
mod preflight;
mod resources;
mod spec;
mod topic_name;
mod topics;

use std::sync::Arc;

use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::producer::Producer;
use rdkafka::types::RDKafkaApiKey as Request;
use shardgate_api::{Error, Result, without_deadline};

pub use self::resources::Use;
pub(crate) use self::spec::Purpose;
pub use self::spec::TopicSpec;
pub use self::topic_name::check_topic_name;
pub(crate) use self::topics::{TopicInfo, TopicSettings};
use crate::Connection;
use crate::client::admin_client::{AdminClient, AdminHandle, PolledAdmin};
use crate::client::blocking::call_blocking;
use crate::client::errors::{no_transactions, unreachable};
use crate::client::ffi::AdminResult;
use crate::client::{AnyClient, TIMEOUT};

impl Connection {
    /// Runs the blocking `call` with the admin client and the ids of the live brokers, of which
    /// there is at least one. The outer error means that the cluster is unreachable.
    pub(crate) async fn call_admin<T: Send + 'static>(
        &self,
        call: impl FnOnce(&AdminClient, &[i32]) -> AdminResult<T> + Send + 'static,
    ) -> Result<AdminResult<T>> {
        let state = &self.pool.admin;
        let admin = self.admin_client().await?;
        let (used, address) = (Arc::clone(&admin), self.brokers().to_owned());
        let run = move || {
            admin.client.renew_token();
            let brokers = admin.brokers();
            admin.serve_callbacks();
            let mut reports = admin.client.context().reports();
            let brokers = brokers.map_err(|error| {
                unreachable(&address, reports.connection_error.as_ref(), error.code)
            })?;
            reports.connection_error = None;
            drop(reports);
            Ok(call(&admin.client, &brokers))
        };
        let response: Result<AdminResult<T>> =
            call_blocking(&state.calls, run).await.and_then(|response| response);
        let has_responded = response.as_ref().is_ok_and(|response| {
            response.as_ref().err().is_none_or(|error| error.code != Code::OperationTimedOut)
        });
        if !has_responded {
            // Replace the client. A new client reloads its certificates and does not reuse a dead
            // connection.
            without_deadline(state.client.lock())
                .await
                .take_if(|current| Arc::ptr_eq(current, &used));
        }
        response
    }

    async fn admin_client(&self) -> Result<AdminHandle> {
        // Report an expired token here, because the client would only time out.
        self.token_supply().await?;
        let mut current = without_deadline(self.pool.admin.client.lock()).await;
        if let Some(client) = &*current {
            return Ok(Arc::clone(client));
        }
        let mut builder = self.client_builder().await?;
        // Only this debug context logs which requests the brokers support.
        builder.add_debug_context("feature");
        let client = PolledAdmin::start(builder.create(false)?)?;
        Ok(Arc::clone(current.insert(client)))
    }

    /// Returns the id of the Kafka cluster, or `None` if the cluster is unreachable or reports no
    /// id.
    pub async fn cluster_id(&self) -> Option<String> {
        let id = self.call_admin(|admin, _| Ok(admin.client().fetch_cluster_id(TIMEOUT))).await;
        id.ok()?.ok()?
    }

    /// Fails if the brokers report that they do not support a request that transactions need.
    pub(crate) async fn require_transactions(&self) -> Result<()> {
        self.require(&[Request::InitProducerId, Request::AddPartitionsToTxn, Request::EndTxn]).await
    }

    /// Fails if the brokers report that they do not support idempotent writes, which transactions
    /// build on.
    pub(crate) async fn require_idempotence(&self) -> Result<()> {
        self.require(&[Request::InitProducerId]).await
    }

    async fn require(&self, requests: &[Request]) -> Result<()> {
        let offered =
            self.call_admin(|admin, _| Ok(admin.context().reports().supported_requests.clone()));
        let offered = offered.await?.unwrap_or_default();
        match requests.iter().find(|request| !offered.contains(&i16::from(**request))) {
            Some(lacking) if !offered.is_empty() => Err(Error::fail(no_transactions(
                self.brokers(),
                format_args!("its brokers do not support the request {lacking:?}"),
            ))),
            _ => Ok(()),
        }
    }
}
