//! Decides which of Kafka's errors need a person.

use std::fmt::Display;

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use shardgate_api::Error;

/// Classes `error`, met while trying to do `action`. Anything not known to be permanent is retried,
/// being fenced included: a transaction's timeout looks the same.
pub(crate) fn classify(action: impl Display, error: &KafkaError) -> Error {
    let code = match error {
        KafkaError::AdminOp(code) => Some(*code),
        other => other.rdkafka_error_code(),
    };
    let advice = match code {
        Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) => {
            "Raise the topic's `max.message.bytes`, or set `sink.max_message_bytes` to its value"
        }
        Some(
            Code::TopicAuthorizationFailed
            | Code::ClusterAuthorizationFailed
            | Code::TransactionalIdAuthorizationFailed,
        ) => "Grant the missing permission",
        Some(Code::InvalidTransactionTimeout) => {
            "Shorten `commit.interval`, or raise the brokers' `transaction.max.timeout.ms`"
        }
        Some(Code::InvalidRecord | Code::InvalidTimestamp) => {
            "Check the topic's settings: records keep their arrival time, which \
             `message.timestamp.before.max.ms` must allow, and a compacted topic needs keys"
        }
        Some(
            Code::InvalidConfig
            | Code::InvalidPartitions
            | Code::InvalidReplicationFactor
            | Code::InvalidTopic
            | Code::PolicyViolation,
        ) => "Check `partitions`, `replication_factor`, and the keys and values of `topic_config`",
        _ if matches!(error, KafkaError::ClientConfig(..) | KafkaError::ClientCreation(_)) => {
            "Check `sink.properties`"
        }
        Some(Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch) => {
            let cause =
                "fenced, by another worker with this pipeline or because a transaction timed out";
            return Error::retry(format!("cannot {action}: {cause}"));
        }
        _ => return Error::retry(format!("cannot {action}: {error}")),
    };
    Error::fail(format!("cannot {action}: {error}. {advice}"))
}

pub(crate) fn no_thread(error: std::io::Error) -> Error {
    Error::retry(format!("cannot start a thread for a Kafka client: {error}"))
}
