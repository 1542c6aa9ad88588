//! What the registry has answered, and when it was asked.
//!
//! G6: an answer may reject a record only if it was asked for after the record was read. Otherwise
//! the record's writer could have registered a schema since. One request serves all records read before it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use shardgate_api::{Error, ErrorKind, Result};
use tokio::sync::Mutex;
use tokio::time::sleep_until;
use tracing::warn;

use super::{Connection, Given};
use crate::codec::{Codec, Format, Usage};
use crate::shape::Shape;

/// Follows each request that has brought nothing new, so that bad records cause 20 a second at most.
const PAUSE: Duration = Duration::from_millis(50);

/// A subject's latest version is looked up this often, even if every record fits.
const REFRESH: Duration = Duration::from_secs(60);

/// A registry's other nodes learn of a new schema a moment after the one that took it.
const GRACE: Duration = Duration::from_secs(1);

const MOST_EARLIER: usize = 10;

/// Past either, the older half of the answers is forgotten.
const MOST_ANSWERS: usize = 4000;
const MOST_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Question {
    /// A schema's id, and the subject of the records that have it. Each context of a registry has ids of
    /// its own, and the subject tells which is meant.
    Id(u32, Option<Arc<str>>),
    /// The schema to write a subject's records with.
    Subject(Arc<str>),
}

/// How a subject's schema is chosen.
pub(crate) enum Choice {
    Version(super::Version),
    Given { schema: Given, may_register: bool },
}

#[derive(Clone)]
pub(crate) struct Answer {
    /// The schema's id and codec, or why a record that needs it is rejected.
    pub found: Result<(u32, Arc<dyn Codec>), Arc<str>>,
    /// The versions before it, the newest first, if [`Usage::tries_earlier`].
    pub earlier: Arc<[(u32, Arc<dyn Codec>)]>,
    asked_at: Instant,
    refresh_at: Option<Instant>,
    bytes: usize,
}

impl Answer {
    /// Whether the registry could say something else by now, of a record that was read at this time.
    pub(crate) fn may_be_stale(&self, read_at: Instant) -> bool {
        self.asked_at < read_at && (self.found.is_err() || self.refresh_at.is_some())
    }

    pub(crate) fn is_due(&self, read_at: Instant) -> bool {
        self.refresh_at.is_some_and(|due| due < read_at)
    }
}

pub(crate) struct Cache {
    connection: Connection,
    format: Option<Format>,
    choice: Choice,
    usage: Usage,
    answers: RwLock<HashMap<Question, Answer, foldhash::fast::RandomState>>,
    /// One question is asked at a time, and not before this.
    turn: Mutex<Instant>,
    /// From then on, an answer that seems new may not be.
    has_forgotten: AtomicBool,
}

impl Cache {
    pub(crate) fn new(
        connection: Connection,
        format: Option<Format>,
        choice: Choice,
        usage: Usage,
    ) -> Self {
        Self {
            connection,
            format,
            choice,
            usage,
            answers: RwLock::default(),
            turn: Instant::now().into(),
            has_forgotten: false.into(),
        }
    }

    pub(crate) fn get(&self, question: &Question) -> Option<Answer> {
        self.answers.read().unwrap_or_else(PoisonError::into_inner).get(question).cloned()
    }

    /// Makes sure of an answer that is good for a record read at this time. Without `is_needed`, an
    /// old answer will do if the registry fails.
    pub(crate) async fn ask(
        &self,
        question: Question,
        read_at: Instant,
        is_needed: bool,
    ) -> Result<()> {
        let mut next = self.turn.lock().await;
        let old = self.get(&question);
        let is_good = |old: &Answer| {
            if is_needed { !old.may_be_stale(read_at) } else { !old.is_due(read_at) }
        };
        if old.as_ref().is_some_and(is_good) {
            return Ok(());
        }
        sleep_until((*next).into()).await;
        let mut fetched = self.fetch(&question, old.as_ref(), &mut next).await;
        let is_early = |answer: &Answer| answer.found.is_err() && answer.asked_at < read_at + GRACE;
        if old.is_none() && fetched.as_ref().is_ok_and(is_early) {
            sleep_until((read_at + GRACE).max(*next).into()).await;
            fetched = self.fetch(&question, None, &mut next).await;
        }
        match fetched {
            Ok(answer) => {
                if old.is_none() && answer.found.is_ok() && !self.has_forgotten.load(Relaxed) {
                    *next = answer.asked_at;
                }
                self.keep(question, answer);
            }
            Err(error) if !is_needed && old.is_some() && error.kind() == ErrorKind::Retry => {
                warn!(%error, "cannot look for newer schemas; keeping the last");
                let mut answers = self.answers.write().unwrap_or_else(PoisonError::into_inner);
                for due in answers.values_mut().flat_map(|answer| &mut answer.refresh_at) {
                    *due = Instant::now() + REFRESH;
                }
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Registers nothing.
    pub(crate) async fn check(&self, subject: Option<String>) -> Result<()> {
        match subject.filter(|_| !matches!(self.choice, Choice::Given { may_register: true, .. })) {
            Some(subject) => {
                let answer = self
                    .fetch(&Question::Subject(subject.into()), None, &mut Instant::now())
                    .await?;
                answer.found.map(drop).map_err(Error::fail)
            }
            None => self.connection.by_id(1, None).await.map(drop),
        }
    }

    async fn fetch(
        &self,
        question: &Question,
        old: Option<&Answer>,
        next: &mut Instant,
    ) -> Result<Answer> {
        let asked_at = Instant::now();
        *next = asked_at + PAUSE;
        let rejection = |why: String| Answer {
            found: Err(why.into()),
            earlier: Arc::default(),
            asked_at,
            refresh_at: None,
            bytes: 0,
        };
        let (id, given) = match (question, &self.choice) {
            (Question::Id(id, subject), _) => {
                match self.connection.by_id(*id, subject.as_deref()).await? {
                    Some(given) => (*id, given),
                    None => {
                        return Ok(rejection(format!(
                            "has the schema id {id}, which the registry does not know"
                        )));
                    }
                }
            }
            (Question::Subject(subject), Choice::Version(version)) => {
                self.connection.by_subject(subject, *version).await?
            }
            (Question::Subject(subject), Choice::Given { schema, may_register }) => {
                let id = self.connection.id_of(subject, schema, *may_register).await?;
                (id, schema.clone().in_context_of(subject))
            }
        };
        if let Some(wanted) = self.format.filter(|wanted| *wanted != given.format) {
            let is = format!("is `{}`, and `format` is `{wanted}`", given.format);
            return match question {
                Question::Id(..) => Ok(rejection(format!("has the schema id {id}, which {is}"))),
                Question::Subject(subject) => {
                    Err(Error::fail(format!("the subject {subject:?} {is}")))
                }
            };
        }
        let can_change = matches!(
            (question, &self.choice),
            (Question::Subject(_), Choice::Version(super::Version::Latest))
        );
        let refresh_at = can_change.then(|| asked_at + REFRESH);
        if let Some(old) = old.filter(|old| matches!(old.found, Ok((known, _)) if known == id)) {
            return Ok(Answer { asked_at, refresh_at, ..old.clone() });
        }
        let sources = self.connection.complete(given).await?;
        let codec = sources.compile(&self.usage);
        let codec = codec.map_err(|why| {
            Error::fail(format!("the schema with the id {id} cannot be used: {why}"))
        })?;
        let (mut earlier, mut bytes) = (Vec::new(), sources.bytes());
        if let Question::Subject(subject) = question
            && can_change
            && self.usage.tries_earlier
        {
            for version in
                self.connection.versions(subject).await?.into_iter().take(1 + MOST_EARLIER)
            {
                let (other, given) = self.connection.by_subject(subject, version).await?;
                if other == id || bytes > MOST_BYTES / 2 {
                    continue;
                }
                let sources = self.connection.complete(given).await?;
                let codec = sources.compile(&self.usage).ok();
                let codec = codec.filter(|codec| matches!(codec.shape(), Ok(Shape::Struct(_))));
                earlier.extend(codec.map(|codec| (other, codec.into())));
                bytes += sources.bytes();
            }
        }
        let found = Ok((id, codec.into()));
        Ok(Answer { found, earlier: earlier.into(), asked_at, refresh_at, bytes })
    }

    fn keep(&self, question: Question, answer: Answer) {
        let mut answers = self.answers.write().unwrap_or_else(PoisonError::into_inner);
        let is_heavy = answers.values().map(|answer| answer.bytes).sum::<usize>() > MOST_BYTES;
        if is_heavy || answers.len() >= MOST_ANSWERS {
            self.has_forgotten.store(true, Relaxed);
            // A flood of unknown ids pushes out its own kind first.
            let rank = |answer: &Answer| (answer.found.is_ok() != is_heavy, answer.asked_at);
            let mut ranks: Vec<_> = answers.values().map(rank).collect();
            ranks.sort();
            answers.retain(|_, answer| rank(answer) > ranks[ranks.len() / 2]);
        }
        answers.insert(question, answer);
    }
}
