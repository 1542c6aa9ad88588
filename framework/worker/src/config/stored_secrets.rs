//! Supplies the values of `${secretsmanager:...}` and `${ssm:...}`, or stand-ins for them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::Value;
use shardgate_api::Error;
use shardgate_aws::SecretStore;

use super::Diagnostic;
use super::expand::{Reference, expand};
use crate::cluster::lock;
use crate::offsets::with_retries;

/// A value or an error is reused for this long, because one build looks a reference up several times.
const FRESH_FOR: Duration = Duration::from_secs(10);

/// Without a connection, a key gets the first of these that it accepts.
const STAND_INS: [&str; 9] = [
    "unread-secret",
    "1",
    "https://unread-secret",
    "postgres://unread-secret/unread-secret",
    "s3://unread-secret",
    "arn:aws:iam::000000000000:role/unread-secret",
    "1s",
    "64MiB",
    "true",
];

type Cache = BTreeMap<(SecretStore, String), (Instant, Result<String, String>)>;

static CACHE: Mutex<Cache> = Mutex::new(BTreeMap::new());

/// A file, and the path of a key in it.
type Key = (PathBuf, Vec<String>);

thread_local! {
    /// Set inside [`without_secrets`]: the index of each key's stand-in.
    static OFFLINE: RefCell<Option<BTreeMap<Key, usize>>> = const { RefCell::new(None) };
}

/// Blocks while it calls AWS.
pub(super) fn read(store: SecretStore, id: &str) -> Result<String, String> {
    let mut cache = lock(&CACHE);
    cache.retain(|_, (at, _)| at.elapsed() < FRESH_FOR);
    let fetch = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map_err(Error::fail)?.block_on(with_retries(|| store.read(id)))
    };
    let (_, value) = cache.entry((store, id.to_owned())).or_insert_with(|| {
        // The caller's thread may belong to a runtime, which cannot start another.
        let fetched = std::thread::scope(|scope| scope.spawn(fetch).join());
        let fetched = fetched.unwrap_or_else(|_| Err(Error::fail("a bug caused a panic")));
        (Instant::now(), fetched.map_err(|error| error.to_string()))
    });
    value.clone()
}

/// Inside [`without_secrets`]: the text for a stored secret under this key.
pub(super) fn stand_in(file: &Path, key: &[String]) -> Option<&'static str> {
    OFFLINE.with_borrow_mut(|offline| {
        let index = offline.as_mut()?.entry((file.to_owned(), key.to_vec())).or_default();
        Some(STAND_INS[*index])
    })
}

/// Runs `load` without calling AWS. It is repeated until each key has a stand-in that it accepts.
pub(crate) fn without_secrets<T>(
    load: impl Fn() -> Result<T, Vec<Diagnostic>>,
) -> Result<T, Vec<Diagnostic>> {
    OFFLINE.set(Some(BTreeMap::new()));
    loop {
        let mut loaded = load();
        let mut stand_ins = OFFLINE.take().unwrap_or_default();
        let mut refused = BTreeSet::new();
        for diagnostic in loaded.as_mut().err().into_iter().flatten() {
            let key = (diagnostic.file.clone(), diagnostic.keys.clone());
            match stand_ins.get(&key) {
                Some(index) if index + 1 < STAND_INS.len() => drop(refused.insert(key)),
                Some(_) => {
                    diagnostic.message +=
                        " (the key's secret was not read; `shardgate check` reads it)"
                }
                None => {}
            }
        }
        if refused.is_empty() {
            return loaded;
        }
        for key in refused {
            *stand_ins.entry(key).or_default() += 1;
        }
        OFFLINE.set(Some(stand_ins));
    }
}

/// The stored secrets that the unexpanded `trees` refer to.
pub(crate) fn named_in<'a>(
    trees: impl IntoIterator<Item = &'a Value>,
) -> BTreeSet<(SecretStore, String)> {
    let mut named = BTreeSet::new();
    for tree in trees {
        expand(&mut tree.clone(), &mut |_, reference| {
            if let Reference::Stored(store, id, _) = Reference::parse(reference)? {
                named.insert((store, id.to_owned()));
            }
            Ok(String::new())
        });
    }
    named
}
