//! Connectors without their types, so that the runtime needs no generics.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    Batch, Checklist, Delivery, Destination, Error, Need, Origin, Reader, Result, Resume, Sink,
    Source, Split, SplitId, Start, TransactionalSink,
};

/// A source whose positions are in their stored form.
#[doc(hidden)]
pub type AnySource = Arc<dyn Source<Position = Value>>;

/// A sink of either kind.
#[derive(Clone)]
#[doc(hidden)]
pub enum AnySink {
    /// It holds the checkpoints too.
    Transactional(Arc<dyn TransactionalSink>),
    /// It needs a store beside it.
    Separate(Arc<dyn Sink>),
}

impl AnySink {
    /// What it promises.
    pub fn delivery(&self) -> Delivery {
        match self {
            Self::Transactional(_) => Delivery::ExactlyOnce,
            Self::Separate(sink) => sink.delivery(),
        }
    }

    /// The commit interval of a pipeline that sets none.
    pub fn default_commit_interval(&self) -> Duration {
        match self {
            Self::Transactional(sink) => sink.default_commit_interval(),
            Self::Separate(sink) => sink.default_commit_interval(),
        }
    }
}

struct Erased<T>(T);

/// A source, and whether its pipeline [is only looked at](crate::Context::is_observer).
pub(crate) struct ErasedSource<S>(pub(crate) S, pub(crate) bool);

fn to_json(position: Option<impl Serialize>) -> Result<Option<Value>> {
    let json = position.map(serde_json::to_value).transpose();
    json.map_err(|error| Error::fail(format!("the source's position cannot be stored: {error}")))
}

/// A position that cannot be read is left out here, and reported when its split is opened.
fn typed<P: DeserializeOwned>((split, position): (SplitId, Value)) -> Option<(SplitId, P)> {
    Some((split, serde_json::from_value(position).ok()?))
}

#[async_trait]
impl<S: Source> Source for ErasedSource<S> {
    type Position = Value;

    async fn starts(&self, pinned: &[&str]) -> Result<Vec<Start<Value>>> {
        let erase = |Start { stream, setting, position, oldest, needs_stored }| {
            Ok(Start { stream, setting, position: to_json(position)?, oldest, needs_stored })
        };
        self.0.starts(pinned).await?.into_iter().map(erase).collect()
    }

    fn resumes_from(&self, positions: &mut dyn Iterator<Item = (SplitId, Value)>) {
        self.0.resumes_from(&mut positions.filter_map(typed));
    }

    async fn splits(&self) -> Result<Vec<Split>> {
        self.0.splits().await
    }

    async fn open(&self, split: &SplitId, resume: Resume<Value>) -> Result<Box<dyn Reader<Value>>> {
        let Resume { position, read_through, budget, task, repeats_last } = resume;
        let position = position.map(serde_json::from_value).transpose().map_err(|error| {
            Error::fail(format!(
                "the stored position cannot be read: {error}. Nothing was reset: run the version \
                 that stored it, or store a valid checkpoint"
            ))
        })?;
        let resume = Resume { position, read_through, budget, task, repeats_last };
        let reader = self.0.open(split, resume).await?;
        Ok(Box::new(Erased(reader)))
    }

    fn position_after(&self, origin: &Origin) -> Result<Value> {
        to_json(Some(self.0.position_after(origin)?)).map(Option::unwrap_or_default)
    }

    fn describe(&self, origin: &Origin) -> String {
        self.0.describe(origin)
    }

    async fn committed(&self, positions: Vec<(SplitId, Value)>) -> Result<()> {
        if self.1 {
            return Ok(());
        }
        self.0.committed(positions.into_iter().filter_map(typed).collect()).await
    }

    async fn check_position(&self, split: &SplitId, position: Value) -> Result<()> {
        let position = serde_json::from_value(position).map_err(Error::reject)?;
        self.0.check_position(split, position).await
    }

    async fn max_record_bytes(&self) -> Result<Option<usize>> {
        self.0.max_record_bytes().await
    }

    async fn reads(&self, destination: Destination<'_>) -> Result<bool> {
        self.0.reads(destination).await
    }

    fn task_memory(&self) -> usize {
        self.0.task_memory()
    }

    async fn check(&self, list: &mut Checklist) {
        self.0.check(list).await;
    }

    fn needs(&self) -> Vec<Need> {
        self.0.needs()
    }

    fn end_offset(&self) -> Value {
        self.0.end_offset()
    }

    fn label_names(&self) -> &'static [&'static str] {
        self.0.label_names()
    }

    fn label_values(&self, split: &SplitId) -> Vec<String> {
        self.0.label_values(split)
    }
}

#[async_trait]
impl<P: Serialize + Send> Reader<Value> for Erased<Box<dyn Reader<P>>> {
    async fn next(&mut self) -> Result<Batch<Value>> {
        let Batch { records, rejected, position, read_through, idle_for, end, retained } =
            self.0.next().await?;
        Ok(Batch {
            records,
            rejected,
            position: to_json(position)?,
            read_through,
            idle_for,
            end,
            retained,
        })
    }
}
