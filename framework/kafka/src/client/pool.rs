//! The clients that all connections of this process to one Kafka cluster share.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::client::admin_client::AdminState;
use crate::client::consumer_pool::ConsumerPool;
use crate::client::rate_limit::RateLimiter;
use crate::client::security::{Login, Settings};
use crate::{Auth, Properties};

/// Connections share clients only if all of these fields are equal, because other credentials have
/// other permissions.
#[derive(PartialEq)]
pub(crate) struct PoolKey {
    /// The bootstrap addresses, sorted.
    pub brokers: Vec<String>,
    pub security: Settings,
    pub auth: Option<Auth>,
    pub properties: Properties,
}

pub(crate) struct ClientPool {
    key: PoolKey,
    /// Also shared with connections that have a bootstrap address in common but other settings.
    pub rate_limiter: Arc<RateLimiter>,
    pub login: Arc<Login>,
    pub admin: AdminState,
    pub log_consumers: ConsumerPool,
}

static IN_USE: Mutex<Vec<Weak<ClientPool>>> = Mutex::new(Vec::new());

impl ClientPool {
    /// Returns the pool for `key`, without connecting. Its clients are closed when the last
    /// connection that uses the pool is dropped.
    pub(crate) fn of(key: PoolKey) -> Arc<Self> {
        let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.retain(|clients| clients.strong_count() > 0);
        let mut rate_limiter = None;
        for other in in_use.iter().filter_map(Weak::upgrade) {
            if other.key == key {
                return other;
            }
            if other.key.brokers.iter().any(|address| key.brokers.contains(address)) {
                rate_limiter.get_or_insert_with(|| Arc::clone(&other.rate_limiter));
            }
        }
        let clients = Arc::new(Self {
            key,
            rate_limiter: rate_limiter.unwrap_or_default(),
            login: Arc::default(),
            admin: AdminState::default(),
            log_consumers: ConsumerPool::default(),
        });
        in_use.push(Arc::downgrade(&clients));
        clients
    }
}
