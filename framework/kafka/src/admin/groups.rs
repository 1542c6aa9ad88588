//! Asks about consumer groups.

use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode as Code;
use shardgate_api::Result;

use super::{AdminClient, TIMEOUT};
use crate::Connection;
use crate::errors::{Acl, classify};
use crate::native::{self, GroupDescription};

/// How long a cluster that has never had a consumer group may take to create its coordinators.
const COORDINATOR_DEADLINE: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

impl Connection {
    /// Whether the group has members, of either protocol.
    pub async fn group_has_members(&self, group: &str) -> Result<bool> {
        Ok(self.describe_group(group).await?.has_members)
    }

    /// The group need not exist.
    pub(crate) async fn describe_group(&self, group: &str) -> Result<GroupDescription> {
        let name = group.to_owned();
        let ask = move |admin: &AdminClient, _: &[i32]| {
            // The first question makes a new cluster create its coordinators. librdkafka does not
            // ask again by itself, so that question times out.
            let (deadline, mut timeout) = (Instant::now() + COORDINATOR_DEADLINE, TIMEOUT / 10);
            loop {
                let refusal = match native::describe_group(admin, &name, timeout) {
                    Ok(group) => return Ok(group),
                    Err(refusal) => refusal,
                };
                match refusal.code {
                    Code::GroupIdNotFound => return Ok(GroupDescription::default()),
                    Code::NotCoordinator
                    | Code::CoordinatorNotAvailable
                    | Code::CoordinatorLoadInProgress
                    | Code::OperationTimedOut => {}
                    _ => return Err(refusal),
                }
                if Instant::now() > deadline {
                    // This also has the admin client replaced, which may still be looking for the coordinator.
                    return Err(Code::OperationTimedOut.into());
                }
                timeout = TIMEOUT.min(timeout * 2);
                std::thread::sleep(RETRY_PAUSE);
            }
        };
        self.ask(ask).await?.map_err(|refusal| {
            classify(
                format_args!("describe the group {group}"),
                &refusal.into(),
                &[Acl::Group(group)],
            )
        })
    }
}
