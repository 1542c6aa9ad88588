//! Caches the registry's responses, with the time of each request.
//!
//! A cached response may reject a record only if it was requested after the record was read.
//! Otherwise the record's producer could have registered a schema in between. One request serves
//! all records that were read before it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use shardgate_api::schema::Schema;
use shardgate_api::{Error, ErrorKind, Need, Result};
use tokio::sync::Mutex;
use tokio::time::sleep_until;
use tracing::warn;

use super::client::{Client, Kind};
use super::model::{RefusalKind, RegistrySchema, Version};
use crate::codec::frame::{Framing, SchemaId};
use crate::codec::shape::Shape;
use crate::codec::{Codec, CodecOptions, Format, Sources};

/// The pause after a request that returned nothing new. Bad records therefore cause at most 20
/// requests a second.
const PAUSE: Duration = Duration::from_millis(50);

/// A subject's latest version is looked up this often, even if every record matches the cached one.
const REFRESH: Duration = Duration::from_secs(60);

/// How long to wait for a new schema to reach all nodes of the registry.
const GRACE: Duration = Duration::from_secs(1);

const MAX_EARLIER_VERSIONS: usize = 10;

/// If the cache exceeds either limit, the older half of its entries is evicted.
const MAX_ENTRIES: usize = 4000;
const MAX_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lookup {
    /// A schema id, and the subject of the records that use it. Each registry context has its own
    /// ids, and the subject selects the context.
    Id(SchemaId, Option<Arc<str>>),
    /// A subject, to find the schema that its records are encoded with.
    Subject(Arc<str>),
    /// A subject, and the types from which its schema is derived.
    Derived {
        subject: Arc<str>,
        schema: Schema,
        /// Whether one record's values have shaped the schema, so that a refusal is that record's fault.
        is_inferred: bool,
    },
}

/// How a subject's schema is chosen.
pub(crate) enum Choice {
    /// Each record names its own.
    ById,
    Version(Version),
    Derived {
        may_register: bool,
    },
    Given {
        schema: RegistrySchema,
        may_register: bool,
    },
}

#[derive(Clone)]
pub(crate) struct CacheEntry {
    /// The schema's id and codec, or the reason to reject a record that needs this schema.
    pub found: Result<(SchemaId, Arc<dyn Codec>), Arc<str>>,
    /// The earlier versions, newest first. Empty unless [`CodecOptions::tries_earlier`] is set.
    pub earlier: Arc<[(SchemaId, Arc<dyn Codec>)]>,
    asked_at: Instant,
    refresh_at: Option<Instant>,
    bytes: usize,
}

impl CacheEntry {
    /// Whether the registry might now respond differently for a record that was read at `read_at`.
    pub(crate) fn may_be_stale(&self, read_at: Instant) -> bool {
        self.asked_at < read_at && (self.found.is_err() || self.refresh_at.is_some())
    }

    pub(crate) fn is_due(&self, read_at: Instant) -> bool {
        self.refresh_at.is_some_and(|due| due < read_at)
    }
}

pub(crate) struct Cache {
    client: Client,
    format: Option<Format>,
    choice: Choice,
    usage: CodecOptions,
    entries: RwLock<HashMap<Lookup, CacheEntry, foldhash::fast::RandomState>>,
    /// The earliest time of the next request. The lock allows one request at a time.
    next_request_at: Mutex<Instant>,
    /// Whether entries were ever evicted. If so, a cache miss no longer proves that a schema is
    /// new.
    has_evicted: AtomicBool,
}

impl Cache {
    pub(crate) fn new(
        client: Client,
        format: Option<Format>,
        choice: Choice,
        usage: CodecOptions,
    ) -> Self {
        Self {
            client,
            format,
            choice,
            usage,
            entries: RwLock::default(),
            next_request_at: Instant::now().into(),
            has_evicted: false.into(),
        }
    }

    pub(crate) fn framing(&self) -> Framing {
        self.usage.framing
    }

    /// The format of the derived schemas, if schemas are derived.
    pub(crate) fn derived_format(&self) -> Option<Format> {
        self.format.filter(|_| matches!(self.choice, Choice::Derived { .. }))
    }

    fn may_register(&self) -> bool {
        matches!(
            self.choice,
            Choice::Given { may_register: true, .. } | Choice::Derived { may_register: true }
        )
    }

    pub(crate) fn needs(&self) -> Vec<Need> {
        match &self.client.0 {
            Kind::Glue(glue) => {
                glue.needs(!matches!(self.choice, Choice::ById), self.may_register())
            }
            Kind::Confluent(_) => Vec::new(),
        }
    }

    pub(crate) fn get(&self, lookup: &Lookup) -> Option<CacheEntry> {
        self.entries.read().unwrap_or_else(PoisonError::into_inner).get(lookup).cloned()
    }

    /// Ensures that the cache has an entry that is fresh enough for a record read at `read_at`.
    /// Unless `is_needed` is set, the old entry is kept if the registry fails.
    pub(crate) async fn refresh(
        &self,
        lookup: Lookup,
        read_at: Instant,
        is_needed: bool,
    ) -> Result<()> {
        let mut next = self.next_request_at.lock().await;
        let old = self.get(&lookup);
        let is_good = |old: &CacheEntry| {
            if is_needed { !old.may_be_stale(read_at) } else { !old.is_due(read_at) }
        };
        if old.as_ref().is_some_and(is_good) {
            return Ok(());
        }
        sleep_until((*next).into()).await;
        let mut fetched = self.fetch(&lookup, old.as_ref(), &mut next).await;
        let is_early =
            |entry: &CacheEntry| entry.found.is_err() && entry.asked_at < read_at + GRACE;
        if old.is_none() && fetched.as_ref().is_ok_and(is_early) {
            sleep_until((read_at + GRACE).max(*next).into()).await;
            fetched = self.fetch(&lookup, None, &mut next).await;
        }
        match fetched {
            Ok(mut entry) => {
                if let Lookup::Derived { schema, .. } = &lookup {
                    entry.bytes += schema.memory();
                }
                if old.is_none() && entry.found.is_ok() && !self.has_evicted.load(Relaxed) {
                    *next = entry.asked_at;
                }
                self.insert(lookup, entry);
            }
            Err(error) if !is_needed && old.is_some() && error.kind() == ErrorKind::Retry => {
                warn!(%error, "cannot look for newer schemas; keeping the cached ones");
                let mut entries = self.entries.write().unwrap_or_else(PoisonError::into_inner);
                for due in entries.values_mut().flat_map(|entry| &mut entry.refresh_at) {
                    *due = Instant::now() + REFRESH;
                }
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Checks that the registry responds, without registering any schema.
    pub(crate) async fn check(&self, subject: Option<String>) -> Result<()> {
        match subject.filter(|_| !self.may_register()) {
            Some(subject) => {
                let entry =
                    self.fetch(&Lookup::Subject(subject.into()), None, &mut Instant::now()).await?;
                entry.found.map(drop).map_err(Error::fail)
            }
            None => self.client.probe().await,
        }
    }

    async fn fetch(
        &self,
        lookup: &Lookup,
        old: Option<&CacheEntry>,
        next: &mut Instant,
    ) -> Result<CacheEntry> {
        let asked_at = Instant::now();
        *next = asked_at + PAUSE;
        let rejection = |why: String| CacheEntry {
            found: Err(why.into()),
            earlier: Arc::default(),
            asked_at,
            refresh_at: None,
            bytes: 0,
        };
        let (id, given) = match (lookup, &self.choice) {
            (Lookup::Id(id, subject), _) => {
                match self.client.by_id(*id, subject.as_deref()).await? {
                    Some(given) => (*id, given),
                    None => {
                        return Ok(rejection(format!(
                            "has the schema id {id}, which the registry does not know"
                        )));
                    }
                }
            }
            (Lookup::Subject(subject), Choice::Version(version)) => {
                self.client.by_subject(subject, *version).await?
            }
            (Lookup::Subject(subject), Choice::Given { schema, may_register }) => {
                self.client.id_of(subject, schema.clone(), *may_register).await?
            }
            (Lookup::Subject(subject), _) => {
                match self.client.by_subject(subject, Version::Latest).await {
                    Err(refusal) if refusal.kind == RefusalKind::NotFound => {
                        return Ok(rejection(refusal.error.to_string()));
                    }
                    found => found?,
                }
            }
            (Lookup::Derived { subject, schema, is_inferred }, _) => {
                let format = self.format.unwrap_or(Format::Avro);
                let text = match crate::derive::text(schema, format, self.framing()) {
                    Ok(text) => text,
                    Err(why) => return Ok(rejection(why)),
                };
                let sources = Sources { format, text, references: Vec::new() };
                if let Err(why) = sources.compile(&self.usage) {
                    return Ok(rejection(format!("has types that give no valid schema: {why}")));
                }
                let given = RegistrySchema { format, text: sources.text, references: Vec::new() };
                match self.client.id_of(subject, given, self.may_register()).await {
                    Err(refusal) if *is_inferred && refusal.kind == RefusalKind::BadSchema => {
                        return Ok(rejection(format!("needs a new schema, and {}", refusal.error)));
                    }
                    found => found?,
                }
            }
        };
        if let Some(wanted) = self.format.filter(|wanted| *wanted != given.format) {
            let is = format!("is `{}`, and `format` is `{wanted}`", given.format);
            return match lookup {
                Lookup::Id(..) => Ok(rejection(format!("has the schema id {id}, which {is}"))),
                Lookup::Subject(subject) | Lookup::Derived { subject, .. } => {
                    Err(Error::fail(format!("the subject {subject:?} {is}")))
                }
            };
        }
        let can_change = matches!(
            (lookup, &self.choice),
            (Lookup::Subject(_), Choice::Version(Version::Latest) | Choice::Derived { .. })
        );
        let refresh_at = can_change.then(|| asked_at + REFRESH);
        if let Some(old) = old.filter(|old| matches!(old.found, Ok((known, _)) if known == id)) {
            return Ok(CacheEntry { asked_at, refresh_at, ..old.clone() });
        }
        let sources = self.client.complete(given).await?;
        let codec = sources.compile(&self.usage);
        let codec = codec.map_err(|why| {
            Error::fail(format!("the schema with the id {id} cannot be used: {why}"))
        })?;
        let (mut earlier, mut bytes) = (Vec::new(), sources.bytes());
        if let Lookup::Subject(subject) = lookup
            && can_change
            && self.usage.tries_earlier
        {
            for version in
                self.client.versions(subject).await?.into_iter().take(1 + MAX_EARLIER_VERSIONS)
            {
                let (other, given) = match self.client.by_subject(subject, version).await {
                    Err(refusal) if refusal.kind == RefusalKind::NotFound => continue,
                    found => found?,
                };
                if other == id || bytes > MAX_BYTES / 2 {
                    continue;
                }
                let sources = self.client.complete(given).await?;
                let codec = sources.compile(&self.usage).ok();
                let codec = codec.filter(|codec| matches!(codec.shape(), Ok(Shape::Struct(fields)) if !fields.is_empty()));
                earlier.extend(codec.map(|codec| (other, codec.into())));
                bytes += sources.bytes();
            }
        }
        let found = Ok((id, codec.into()));
        Ok(CacheEntry { found, earlier: earlier.into(), asked_at, refresh_at, bytes })
    }

    fn insert(&self, lookup: Lookup, entry: CacheEntry) {
        let mut entries = self.entries.write().unwrap_or_else(PoisonError::into_inner);
        let is_heavy = entries.values().map(|entry| entry.bytes).sum::<usize>() > MAX_BYTES;
        if is_heavy || entries.len() >= MAX_ENTRIES {
            self.has_evicted.store(true, Relaxed);
            // Evict failed lookups first, so that a flood of unknown ids cannot push out real
            // schemas. If the cache is over its byte limit, evict schemas first.
            let rank = |entry: &CacheEntry| (entry.found.is_ok() != is_heavy, entry.asked_at);
            let mut ranks: Vec<_> = entries.values().map(rank).collect();
            ranks.sort();
            entries.retain(|_, entry| rank(entry) > ranks[ranks.len() / 2]);
        }
        if let (Lookup::Derived { subject, .. }, Ok(_)) = (&lookup, &entry.found) {
            // The subject may have a new latest version now.
            entries.remove(&Lookup::Subject(Arc::clone(subject)));
        }
        entries.insert(lookup, entry);
    }
}
