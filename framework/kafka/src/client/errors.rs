//! Turns Kafka errors into Shardgate errors, with advice and a decision whether to retry.

use std::fmt::{self, Display};

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use shardgate_api::Error;

/// An ACL that an action needs. [`classify`] names it when access is denied.
#[derive(Clone, Copy)]
pub enum Acl<'a> {
    /// An operation, such as `"Read"`, on a topic.
    Topic(&'static str, &'a str),
    /// `Write` on the prefix of this transactional id, up to its last dot.
    TransactionalId(&'a str),
    /// `Read` on this consumer group.
    Group(&'a str),
}

impl Display for Acl<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(operation, topic) => write!(f, "{operation} on Topic {topic}"),
            Self::Group(group) => write!(f, "Read on Group {group}"),
            // A pipeline's ids differ only after the last dot, and the pipeline needs all of them.
            Self::TransactionalId(id) => {
                let prefix = id.trim_end_matches(|c| c != '.');
                write!(f, "Write on TransactionalId {prefix} (as a prefix)")
            }
        }
    }
}

/// Converts `error` into an error that reads "cannot `action`: ...". `needs` lists the ACLs that
/// the action requires.
///
/// The result is retryable unless the error is known to be permanent. Being fenced is retryable,
/// because a transaction timeout looks the same. Being denied is retryable, because a new ACL takes
/// effect without a restart.
pub fn classify(action: impl Display, error: &KafkaError, needs: &[Acl<'_>]) -> Error {
    let code = match error {
        KafkaError::AdminOp(code) => Some(*code),
        other => other.rdkafka_error_code(),
    };
    let is_denied = |acl: &&Acl<'_>| match acl {
        Acl::Topic(..) => code == Some(Code::TopicAuthorizationFailed),
        Acl::Group(_) => code == Some(Code::GroupAuthorizationFailed),
        Acl::TransactionalId(_) => code == Some(Code::TransactionalIdAuthorizationFailed),
    };
    let mut denied: Vec<_> = needs.iter().filter(is_denied).map(Acl::to_string).collect();
    if code == Some(Code::ClusterAuthorizationFailed) {
        // Brokers before 2.8 require this ACL of every idempotent producer.
        denied.push("IdempotentWrite on Cluster".into());
    }
    if !denied.is_empty() {
        let advice = if denied.len() == 1 { "Grant the ACL" } else { "Grant the missing one of:" };
        return Error::retry(format!("cannot {action}: denied. {advice} {}", denied.join(", ")));
    }
    let advice = match code {
        Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) => {
            "Raise the topic's `max.message.bytes`, or set `sink.max_message_bytes` to its value"
        }
        Some(Code::InvalidTransactionTimeout) => {
            "Shorten `commit.interval`, or raise the brokers' `transaction.max.timeout.ms`"
        }
        Some(Code::InvalidRecord | Code::InvalidTimestamp) => {
            "Check the topic's settings: records keep their arrival time, which \
             `message.timestamp.before.max.ms` must allow, and a compacted topic needs keys"
        }
        Some(Code::InvalidSessionTimeout) => {
            "`session_timeout` must be between the brokers' `group.min.session.timeout.ms` and `group.max.session.timeout.ms`"
        }
        Some(Code::InvalidTopic) => {
            let cause =
                "Kafka refuses a name that differs from another topic's only in `.` and `_`";
            return Error::reject(format!("cannot {action}: {cause}"));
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

/// Whether a consumer can ignore this error from `poll`, because librdkafka reconnects by itself.
pub fn is_transient(error: &KafkaError) -> bool {
    matches!(
        error,
        KafkaError::MessageConsumption(
            Code::BrokerTransportFailure
                | Code::AllBrokersDown
                | Code::Resolve
                | Code::SSL
                | Code::Authentication
                | Code::OperationTimedOut
                // A reader joins no group, but librdkafka still looks for the group's coordinator.
                | Code::GroupAuthorizationFailed
        )
    )
}

/// The error for a thread that cannot be started.
pub(crate) fn thread_spawn_error(error: std::io::Error) -> Error {
    Error::retry(format!("cannot start a thread for a Kafka client: {error}"))
}

/// The error for a cluster that returned no metadata. `cause` is why a connection last failed.
pub(crate) fn unreachable(
    brokers: &str,
    cause: Option<&ConnectionFailure>,
    error: impl Display,
) -> Error {
    // librdkafka treats a disconnect by the broker as an idle timeout, and reports nothing.
    let cause = cause.map_or_else(
        || format!("it hangs up or does not answer ({error}). {WRONG_PORT}. {TOO_FAST}"),
        |cause| cause.to_string(),
    );
    Error::retry(format!("cannot reach Kafka at {brokers}: {cause}"))
}

/// The message for a cluster that does not support transactions. `evidence` says how that was
/// detected.
pub(crate) fn no_transactions(brokers: &str, evidence: impl Display) -> String {
    format!(
        "the Kafka cluster at {brokers} does not support transactions: {evidence}. Shardgate needs \
         them, so set `brokers` to a cluster that has them. Confluent Freight and Event Hubs below \
         Premium do not"
    )
}

const TOO_FAST: &str =
    "If the broker limits new connections, lower the worker file's `kafka_connections_per_second`";
const WRONG_PORT: &str = "Check that `tls` and `auth` are what this port expects";

/// Why a connection to a broker failed, and what to check.
pub(crate) struct ConnectionFailure {
    reason: String,
    advice: &'static str,
}

impl ConnectionFailure {
    /// Returns `None` for an error that only summarizes other errors, or is not about the
    /// connection.
    pub(crate) fn new(error: &KafkaError, reason: &str) -> Option<Self> {
        let advice = match error.rdkafka_error_code() {
            Some(
                Code::AllBrokersDown
                | Code::GroupAuthorizationFailed
                | Code::PartitionEOF
                | Code::TopicAuthorizationFailed,
            ) => return None,
            // The connection closed during a login, possibly because librdkafka itself closed it.
            _ if reason.contains("in state DOWN") => return None,
            _ if reason.contains("Cannot change principals") => {
                "The credentials were renewed under another session name, and the worker connects again. With MSK, set `auth.assume_role` to keep one name"
            }
            // MSK with IAM refuses a login for this reason.
            _ if reason.contains("Too many connects") => TOO_FAST,
            Some(Code::Authentication) => "Check `auth`",
            _ if reason.contains("certificate verify failed") => {
                "The broker's certificate is not trusted, or not for this name: check `tls.ca_file`"
            }
            _ if reason.contains("alert") && reason.contains("certificate") => {
                "The broker wants a client certificate that it trusts and that has not expired: check `tls.cert_file`"
            }
            Some(Code::SSL) => "Check `tls`, and that this port uses TLS",
            _ if ["security.protocol", "SASL", "SSL"].iter().any(|word| reason.contains(word)) => {
                WRONG_PORT
            }
            _ => "",
        };
        // Keep only the broker's name and OpenSSL's reason. The text between them is source
        // locations, and the text after them is librdkafka's advice.
        let reason = match (reason.split_once(": "), reason.rsplit_once("SSL routines::")) {
            (Some((broker, _)), Some((_, verdict))) => {
                format!("{broker}: {}", verdict.split(':').next().unwrap_or(verdict))
            }
            _ => reason.to_owned(),
        };
        Some(Self { reason, advice })
    }

    /// Whether the broker was reached, and either side then rejected the other.
    pub(crate) fn is_refusal(&self) -> bool {
        !self.advice.is_empty()
    }
}

impl Display for ConnectionFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.reason, if self.is_refusal() { ". " } else { "" }, self.advice)
    }
}
