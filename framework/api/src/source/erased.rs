//! A type-erased source, whose positions are JSON, so that the runtime needs no generics.

use std::sync::Arc;

use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::EndSetting;
use crate::{
    Batch, Checklist, Destination, EndPoint, Error, Need, OffsetFormat, Origin, Reader, Record,
    Result, Resume, Source, Split, SplitId, Start,
};

/// A source whose positions are JSON, which is their stored form.
#[doc(hidden)]
pub type AnySource = Arc<dyn Source<Position = Value>>;

struct ErasedReader<T>(T);

/// Converts a source's positions to and from JSON.
pub(crate) struct ErasedSource<S> {
    pub(crate) source: S,
    /// See [`Context::is_observer`](crate::Context::is_observer).
    pub(crate) is_observer: bool,
}

fn to_json(position: Option<impl Serialize>) -> Result<Option<Value>> {
    let json = position.map(serde_json::to_value).transpose();
    json.map_err(|error| Error::fail(format!("the source's position cannot be stored: {error}")))
}

/// Parses a stored position. An invalid position is skipped here, and reported when its split is
/// opened.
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
        self.source.starts(pinned).await?.into_iter().map(erase).collect()
    }

    fn end(&self) -> Option<EndSetting> {
        self.source.end()
    }

    async fn resolve_end(&self, end: EndSetting) -> Result<EndPoint> {
        self.source.resolve_end(end).await
    }

    fn resumes_from(&self, positions: &mut dyn Iterator<Item = (SplitId, Value)>) {
        self.source.resumes_from(&mut positions.filter_map(typed));
    }

    async fn splits(&self) -> Result<Vec<Split>> {
        self.source.splits().await
    }

    async fn open(&self, split: &SplitId, resume: Resume<Value>) -> Result<Box<dyn Reader<Value>>> {
        let Resume { position, read_through, budget, task, repeats_last, end } = resume;
        let position = position.map(serde_json::from_value).transpose().map_err(|error| {
            Error::fail(format!(
                "the stored position cannot be read: {error}. Nothing was reset: run the version \
                 that stored it, or store a valid checkpoint"
            ))
        })?;
        let resume = Resume { position, read_through, budget, task, repeats_last, end };
        let reader = self.source.open(split, resume).await?;
        Ok(Box::new(ErasedReader(reader)))
    }

    fn position_after(&self, origin: &Origin) -> Result<Value> {
        to_json(Some(self.source.position_after(origin)?)).map(Option::unwrap_or_default)
    }

    fn is_before(&self, split: &SplitId, record: &Record, position: &Value) -> Option<bool> {
        self.source.is_before(split, record, &serde_json::from_value(position.clone()).ok()?)
    }

    async fn may_have_expired(&self, split: &SplitId) -> Result<bool> {
        self.source.may_have_expired(split).await
    }

    fn describe(&self, origin: &Origin) -> String {
        self.source.describe(origin)
    }

    async fn committed(&self, positions: Vec<(SplitId, Value)>) -> Result<()> {
        if self.is_observer {
            return Ok(());
        }
        self.source.committed(positions.into_iter().filter_map(typed).collect()).await
    }

    async fn check_position(&self, split: &SplitId, position: Value) -> Result<()> {
        let position = serde_json::from_value(position).map_err(Error::reject)?;
        self.source.check_position(split, position).await
    }

    async fn max_record_bytes(&self) -> Result<Option<usize>> {
        self.source.max_record_bytes().await
    }

    async fn reads(&self, destination: Destination<'_>) -> Result<bool> {
        self.source.reads(destination).await
    }

    fn task_memory(&self) -> usize {
        self.source.task_memory()
    }

    async fn check(&self, list: &mut Checklist) {
        self.source.check(list).await;
    }

    fn needs(&self) -> Vec<Need> {
        self.source.needs()
    }

    fn offset_format(&self) -> Option<&dyn OffsetFormat> {
        self.source.offset_format()
    }

    fn end_offset(&self) -> Value {
        self.source.end_offset()
    }

    fn label_names(&self) -> &'static [&'static str] {
        self.source.label_names()
    }

    fn label_values(&self, split: &SplitId) -> Vec<String> {
        self.source.label_values(split)
    }
}

#[async_trait]
impl<P: Serialize + Send> Reader<Value> for ErasedReader<Box<dyn Reader<P>>> {
    async fn next(&mut self) -> Result<Batch<Value>> {
        let batch = self.0.next().await?;
        Ok(Batch {
            records: batch.records,
            rejected: batch.rejected,
            position: to_json(batch.position)?,
            read_through: batch.read_through,
            idle_for: batch.idle_for,
            end: batch.end,
            reaches_end_point: batch.reaches_end_point,
            share_done: batch.share_done,
            retained: batch.retained,
        })
    }
}
