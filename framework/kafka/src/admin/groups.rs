//! Describes consumer groups.

use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode as Code;
use shardgate_api::Result;

use super::{AdminClient, TIMEOUT};
use crate::Connection;
use crate::client::errors::{Acl, classify};
use crate::client::ffi::{self, GroupDescription};

/// How long a cluster that has never had a consumer group may take to create its coordinators.
const COORDINATOR_DEADLINE: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

impl Connection {
    /// Whether the group has members, under either consumer group protocol.
    pub async fn group_has_members(&self, group: &str) -> Result<bool> {
        Ok(self.describe_group(group).await?.has_members)
    }

    /// Describes a group, which need not exist.
    pub(crate) async fn describe_group(&self, group: &str) -> Result<GroupDescription> {
        let name = group.to_owned();
        let call = move |admin: &AdminClient, _: &[i32]| {
            // The first request makes a new cluster create its coordinators. librdkafka does not
            // retry by itself, so that request times out.
            let (deadline, mut timeout) = (Instant::now() + COORDINATOR_DEADLINE, TIMEOUT / 10);
            loop {
                let error = match ffi::describe_group(admin, &name, timeout) {
                    Ok(group) => return Ok(group),
                    Err(error) => error,
                };
                match error.code {
                    Code::GroupIdNotFound => return Ok(GroupDescription::default()),
                    Code::NotCoordinator
                    | Code::CoordinatorNotAvailable
                    | Code::CoordinatorLoadInProgress
                    | Code::OperationTimedOut => {}
                    _ => return Err(error),
                }
                if Instant::now() > deadline {
                    // This error also replaces the admin client, which may still be looking for the
                    // coordinator.
                    return Err(Code::OperationTimedOut.into());
                }
                timeout = TIMEOUT.min(timeout * 2);
                std::thread::sleep(RETRY_PAUSE);
            }
        };
        self.call_admin(call).await?.map_err(|error| {
            classify(
                format_args!("describe the group {group}"),
                &error.into(),
                &[Acl::Group(group)],
            )
        })
    }
}
