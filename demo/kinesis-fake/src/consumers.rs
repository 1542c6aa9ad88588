//! Registers and tracks a stream's enhanced fan-out consumers.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::stream::Stream;
use crate::wire::{Answer, Exception, Request, invalid, not_found, refuse};

const QUOTA: usize = 20;
const CREATING_FOR: Duration = Duration::from_millis(300);

pub(crate) struct Consumer {
    name: String,
    pub arn: String,
    registered: Instant,
    gone_at: Option<Instant>,
    /// When each shard was last subscribed to, by the service's clock.
    pub subscribed: BTreeMap<usize, Duration>,
}

impl Consumer {
    pub(crate) fn status(&self) -> &'static str {
        match self.gone_at {
            Some(_) => "DELETING",
            None if self.registered.elapsed() < CREATING_FOR => "CREATING",
            None => "ACTIVE",
        }
    }

    fn describe(&self) -> Value {
        json!({
            "ConsumerName": self.name,
            "ConsumerARN": self.arn,
            "ConsumerStatus": self.status(),
            "ConsumerCreationTimestamp": 0,
        })
    }
}

impl Stream {
    /// Registers a consumer, and returns its ARN. Each registration gets a new ARN.
    pub fn register(&mut self, name: &str) -> String {
        let number = self.take_serial();
        let arn = format!("{}/consumer/{name}:{number}", self.arn());
        self.consumers.push(Consumer {
            name: name.to_owned(),
            arn: arn.clone(),
            registered: Instant::now(),
            gone_at: None,
            subscribed: BTreeMap::new(),
        });
        arn
    }

    /// Sets a consumer's status to DELETING. The consumer disappears once `after` has passed.
    pub fn deregister(&mut self, name: &str, after: Duration) {
        for consumer in self.consumers.iter_mut().filter(|consumer| consumer.name == name) {
            consumer.gone_at = Some(Instant::now() + after);
        }
    }

    /// The ARNs of the consumers that exist.
    pub fn consumer_arns(&mut self) -> Vec<String> {
        self.live_consumers().iter().map(|consumer| consumer.arn.clone()).collect()
    }

    pub(crate) fn live_consumers(&mut self) -> &mut [Consumer] {
        self.consumers.retain(|consumer| consumer.gone_at.is_none_or(|gone| gone > Instant::now()));
        &mut self.consumers
    }

    pub(crate) fn describe_consumer(&mut self, request: &Request) -> Result<Answer, Exception> {
        let (name, arn) = (request.consumer_name.as_ref(), request.consumer_arn.as_ref());
        let is_it =
            |consumer: &&Consumer| Some(&consumer.name) == name || Some(&consumer.arn) == arn;
        match self.live_consumers().iter().find(is_it) {
            Some(consumer) => Ok(json!({ "ConsumerDescription": consumer.describe() }).into()),
            None => not_found("Consumer not found"),
        }
    }

    pub(crate) fn register_consumer(&mut self, request: &Request) -> Result<Answer, Exception> {
        let (Some(name), Some(_)) = (&request.consumer_name, &request.stream_arn) else {
            return invalid("ConsumerName and StreamARN are required");
        };
        if self.live_consumers().iter().any(|consumer| consumer.name == *name) {
            return refuse("ResourceInUseException", "The consumer already exists");
        }
        if self.consumers.len() >= QUOTA {
            return refuse(
                "LimitExceededException",
                "The stream has reached its limit of consumers",
            );
        }
        self.register(name);
        Ok(json!({ "Consumer": self.consumers.last().map(Consumer::describe) }).into())
    }
}
