//! The result of a verification, as text and as JSON.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use shardgate_api::Timestamp;

use crate::terminal::one_line;

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    Exact,
    Different,
    #[default]
    Unknown,
}

#[derive(Serialize)]
pub(super) struct SourcePlace {
    pub stream: String,
    pub split: String,
    /// In the form that `offsets skip --record` takes.
    pub record: String,
    #[serde(skip)]
    pub description: String,
}

#[derive(Serialize)]
pub(super) struct TopicPlace {
    pub topic: String,
    pub partition: usize,
    pub offset: u64,
}

#[derive(Serialize)]
pub(super) struct Example {
    pub kind: &'static str,
    pub source: Option<SourcePlace>,
    pub sink: Option<TopicPlace>,
    pub is_dead_letter: bool,
}

#[derive(Default, Serialize)]
pub(crate) struct Report {
    pub pipeline: String,
    pub verdict: Verdict,
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    /// The records that are both expected and in a topic.
    pub records: u64,
    pub dead_letters: u64,
    /// The number of differences of each kind.
    pub(super) counts: BTreeMap<&'static str, u64>,
    /// The first differences of each kind.
    pub(super) differences: Vec<Example>,
    /// Why the copy cannot be judged, or not all of it.
    pub doubts: Vec<String>,
    pub notes: Vec<String>,
}

impl fmt::Display for Example {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject = if self.is_dead_letter { "the dead letter of " } else { "" };
        let source = self.source.as_ref().map(|place| format!("{subject}{}", place.description));
        let sink = self.sink.as_ref().map(|TopicPlace { topic, partition, offset }| {
            format!("offset {offset} in partition {partition} of {topic}")
        });
        let places = Vec::from_iter(source.into_iter().chain(sink));
        write!(f, "{:<10} {}", self.kind, one_line(places.join(", copied to ")))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.differences.iter().try_for_each(|example| writeln!(f, "{example}"))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "note: {}", one_line(note)))?;
        self.doubts
            .iter()
            .try_for_each(|doubt| writeln!(f, "cannot judge: {}", one_line(doubt)))?;
        let from = self.from.map(|from| format!(" from {from}")).unwrap_or_default();
        let to = self.to.map(|to| format!(" before {to}")).unwrap_or_default();
        let (name, matched) = (
            format!("{}{from}{to}", self.pipeline),
            format!(
                "{} records and {} dead letters match the source",
                self.records, self.dead_letters
            ),
        );
        match self.verdict {
            Verdict::Exact => write!(f, "EXACT: {name}: {matched}"),
            Verdict::Unknown => write!(f, "UNKNOWN: {name} is not proven to be an exact copy"),
            Verdict::Different => {
                let counts = self.counts.iter().filter(|(_, count)| **count > 0);
                let counts: Vec<_> =
                    counts.map(|(kind, count)| format!("{count} {kind}")).collect();
                write!(f, "DIFFERENT: {name}: {}; {matched}", counts.join(", "))
            }
        }
    }
}
