//! Parses and validates the names and ARNs of streams and consumers.

/// Identifies an enhanced fan-out consumer.
#[derive(Clone, Debug)]
pub(crate) enum ConsumerId {
    /// The consumer is registered if it does not exist.
    Name(String),
    Arn(String),
}

/// The parts of a stream's ARN.
#[derive(Default)]
pub(crate) struct Arn<'a> {
    pub region: &'a str,
    pub account: &'a str,
    pub name: &'a str,
}

impl<'a> Arn<'a> {
    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        match text.split(':').collect::<Vec<_>>()[..] {
            ["arn", _, "kinesis", region, account, resource] if is_name(account) => {
                Some(Self { region, account, name: resource.strip_prefix("stream/")? })
            }
            _ => None,
        }
    }
}

/// Whether `consumer_arn` names a consumer of `stream`, which is a name or an ARN.
pub(crate) fn is_consumer_of(consumer_arn: &str, stream: &str) -> bool {
    consumer_arn.split_once("/consumer/").is_some_and(|(owner, consumer)| {
        (owner == stream || Arn::parse(owner).is_some_and(|arn| arn.name == stream))
            && consumer.split_once(':').is_some_and(|(name, n)| is_name(name) && is_name(n))
    })
}

/// Whether `text` is a valid name for a stream or a consumer.
pub(crate) fn is_name(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}
