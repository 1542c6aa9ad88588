//! Says what Kafka's errors mean, and decides which need a person.

use std::fmt::{self, Display};

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use shardgate_api::Error;

/// The permission that an action needs.
#[derive(Clone, Copy)]
pub enum Acl<'a> {
    /// An operation, and the topic.
    Topic(&'static str, &'a str),
    TransactionalId(&'a str),
    Group(&'a str),
}

impl Display for Acl<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(operation, topic) => write!(f, "{operation} on Topic {topic}"),
            Self::Group(group) => write!(f, "Read on Group {group}"),
            // The pipeline's ids differ only after the last dot, and it needs them all.
            Self::TransactionalId(id) => {
                let prefix = id.trim_end_matches(|c| c != '.');
                write!(f, "Write on TransactionalId {prefix} (as a prefix)")
            }
        }
    }
}

/// Classes `error`, met while trying to do `action`, which `needs` these permissions. Anything not
/// known to be permanent is retried: being fenced, since a transaction's timeout looks the same,
/// and being denied, since an ACL takes effect without a restart.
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
        // Brokers before 2.8 ask this of every idempotent producer.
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
            "`session_timeout` must lie between the brokers' `group.min.session.timeout.ms` and `group.max.session.timeout.ms`"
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

/// Whether a consumer's error is about a connection, which librdkafka makes again.
pub fn heals_by_itself(error: &KafkaError) -> bool {
    matches!(
        error,
        KafkaError::MessageConsumption(
            Code::BrokerTransportFailure
                | Code::AllBrokersDown
                | Code::Resolve
                | Code::SSL
                | Code::Authentication
                | Code::OperationTimedOut
                // A reader joins no group, but librdkafka looks for its coordinator all the same.
                | Code::GroupAuthorizationFailed
        )
    )
}

/// The error for a thread that cannot be started.
pub fn no_thread(error: std::io::Error) -> Error {
    Error::retry(format!("cannot start a thread for a Kafka client: {error}"))
}

/// The error for a cluster that gave no metadata. `cause` is why a connection last failed.
pub(crate) fn unreachable(
    brokers: &str,
    cause: Option<&ConnectionFailure>,
    error: impl Display,
) -> Error {
    // librdkafka takes a broker that hangs up for an idle timeout, and reports nothing.
    let cause = cause.map_or_else(
        || format!("it hangs up or does not answer ({error}). {WRONG_PORT}. {TOO_FAST}"),
        |cause| cause.to_string(),
    );
    Error::retry(format!("cannot reach Kafka at {brokers}: {cause}"))
}

/// Says that a cluster has no transactions, and how that shows.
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
    /// `None` for an error that only sums up others, or is not about the connection.
    pub(crate) fn new(error: &KafkaError, reason: &str) -> Option<Self> {
        let advice = match error.rdkafka_error_code() {
            Some(
                Code::AllBrokersDown
                | Code::GroupAuthorizationFailed
                | Code::PartitionEOF
                | Code::TopicAuthorizationFailed,
            ) => return None,
            // A login that was under way when its connection closed, perhaps at librdkafka's own wish.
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
            Some(Code::SSL) => "Check `tls`, and that this port speaks it",
            _ if ["security.protocol", "SASL", "SSL"].iter().any(|word| reason.contains(word)) => {
                WRONG_PORT
            }
            _ => "",
        };
        // Between the broker and OpenSSL's verdict lie source lines, and after it librdkafka's advice.
        let reason = match (reason.split_once(": "), reason.rsplit_once("SSL routines::")) {
            (Some((broker, _)), Some((_, verdict))) => {
                format!("{broker}: {}", verdict.split(':').next().unwrap_or(verdict))
            }
            _ => reason.to_owned(),
        };
        Some(Self { reason, advice })
    }

    /// Whether the broker answered, and we or it turned the other down.
    pub(crate) fn is_refusal(&self) -> bool {
        !self.advice.is_empty()
    }
}

impl Display for ConnectionFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.reason, if self.is_refusal() { ". " } else { "" }, self.advice)
    }
}
