//! Gives running clients a new SASL user name and password after a rotation.

use std::ffi::CString;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rdkafka::ClientContext;
use rdkafka::bindings::{rd_kafka_error_destroy, rd_kafka_sasl_set_credentials};
use rdkafka::client::Client;

use super::Settings;

/// librdkafka reports a repeated error only every 30 s, so a failure counts for longer than that.
const FAILURE_COUNTS_FOR: Duration = Duration::from_secs(90);

/// The login that all clients with the same settings share.
#[derive(Default)]
pub(crate) struct Login {
    /// The user name and the password that have replaced those in the settings.
    replacement: Mutex<Option<[CString; 2]>>,
    /// How often they were replaced.
    version: AtomicU64,
    failed_at: Mutex<Option<Instant>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Login {
    /// Takes the user name and the password of `settings`, if it has them.
    pub(crate) fn replace(&self, settings: &Settings) {
        let setting = |wanted| {
            let (_, value) = settings.iter().find(|(name, _)| *name == wanted)?;
            CString::new(value.as_str()).ok()
        };
        if let [Some(name), Some(password)] = ["sasl.username", "sasl.password"].map(setting) {
            *lock(&self.replacement) = Some([name, password]);
            self.version.fetch_add(1, Ordering::Release);
        }
    }

    pub(crate) fn has_failed_recently(&self) -> bool {
        lock(&self.failed_at).is_some_and(|at| at.elapsed() < FAILURE_COUNTS_FOR)
    }
}

/// One client's view of a [`Login`].
#[derive(Default)]
pub(crate) struct ClientLogin {
    shared: Arc<Login>,
    applied_version: AtomicU64,
}

impl ClientLogin {
    pub(crate) fn new(shared: &Arc<Login>) -> Self {
        Self { shared: Arc::clone(shared), applied_version: AtomicU64::new(0) }
    }

    pub(crate) fn note_failure(&self) {
        *lock(&self.shared.failed_at) = Some(Instant::now());
    }

    /// Gives `client` the newest password for its next connections. It is cheap if there is none.
    #[allow(unsafe_code)]
    pub(crate) fn apply(&self, client: &Client<impl ClientContext>) {
        let version = self.shared.version.load(Ordering::Acquire);
        if self.applied_version.swap(version, Ordering::Relaxed) == version {
            return;
        }
        let Some([name, password]) = lock(&self.shared.replacement).clone() else { return };
        // SAFETY: the client is alive while it is borrowed, and librdkafka copies both strings. The
        // call fails only for a null string, and destroying a null error does nothing.
        unsafe {
            let client = client.native_ptr();
            rd_kafka_error_destroy(rd_kafka_sasl_set_credentials(
                client,
                name.as_ptr(),
                password.as_ptr(),
            ));
        }
    }
}
