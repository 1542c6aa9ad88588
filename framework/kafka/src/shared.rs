//! What all connections of this process to one Kafka cluster share.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::admin::SharedAdmin;
use crate::log::LogConsumers;
use crate::pacing::Pacer;
use crate::security::Settings;
use crate::{Auth, Properties};

/// Connections share clients only if they agree in all of this. Other credentials have other rights.
#[derive(PartialEq)]
pub(crate) struct Identity {
    /// The bootstrap addresses, sorted.
    pub brokers: Vec<String>,
    pub security: Settings,
    pub auth: Option<Auth>,
    pub properties: Properties,
}

pub(crate) struct SharedClients {
    identity: Identity,
    /// Also shared with connections that reach the same addresses under other settings.
    pub pacer: Arc<Pacer>,
    pub admin: SharedAdmin,
    pub log_consumers: LogConsumers,
}

static IN_USE: Mutex<Vec<Weak<SharedClients>>> = Mutex::new(Vec::new());

impl SharedClients {
    /// Connects to nothing. The clients are closed when the last connection to them is dropped.
    pub(crate) fn of(identity: Identity) -> Arc<Self> {
        let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.retain(|clients| clients.strong_count() > 0);
        let mut pacer = None;
        for other in in_use.iter().filter_map(Weak::upgrade) {
            if other.identity == identity {
                return other;
            }
            if other.identity.brokers.iter().any(|address| identity.brokers.contains(address)) {
                pacer.get_or_insert_with(|| Arc::clone(&other.pacer));
            }
        }
        let clients = Arc::new(Self {
            identity,
            pacer: pacer.unwrap_or_default(),
            admin: SharedAdmin::default(),
            log_consumers: LogConsumers::default(),
        });
        in_use.push(Arc::downgrade(&clients));
        clients
    }
}
