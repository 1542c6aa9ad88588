//! Polls the pipeline files for changes.
//!
//! It compares the files' contents, because modification times and file events are unreliable
//! behind a ConfigMap's symlinks. A change counts only after two polls in a row have seen the same
//! contents, so that a half-written file is not loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use shardgate_api::Registry;

use super::document::Document;
use super::{Diagnostic, PipelineFile, WorkerFile, files_at, same_name, text};

/// Each file's text, or the reason why it cannot be read.
type Texts = BTreeMap<PathBuf, Result<String, String>>;

pub(crate) struct Watch {
    /// The watched paths, each with whether it is a folder.
    paths: Vec<(PathBuf, bool)>,
    seen: Texts,
    /// The last good version of each file: its text, if known, and the names of its pipelines.
    good: BTreeMap<PathBuf, (Option<String>, BTreeSet<String>)>,
}

/// The result of one poll.
#[derive(Default)]
pub(crate) struct PollResult {
    /// The pipelines of the files that have changed.
    pub changed: Vec<PipelineFile>,
    /// The names of all pipelines. If the latest edit of a pipeline's file was refused, the value
    /// is its first error.
    pub present: BTreeMap<String, Option<String>>,
    pub diagnostics: Vec<Diagnostic>,
}

impl Watch {
    pub(crate) fn new(paths: &[PathBuf], loaded: &[PipelineFile]) -> Self {
        let mut good = BTreeMap::<_, (_, BTreeSet<_>)>::new();
        for file in loaded {
            good.entry(file.path.clone()).or_default().1.insert(file.pipeline.name.clone());
        }
        let paths = paths.iter().map(|path| (path.clone(), path.is_dir())).collect();
        Self { paths, seen: Texts::new(), good }
    }

    /// Returns `None` while the files are still changing.
    pub(crate) fn poll(&mut self, worker: &WorkerFile, registry: &Registry) -> Option<PollResult> {
        let (texts, mut findings) = (self.read(worker), PollResult::default());
        if std::mem::replace(&mut self.seen, texts) != self.seen {
            return None;
        }
        let seen = &self.seen;
        let is_unreadable =
            |file: &PathBuf| file.parent().is_some_and(|folder| seen.contains_key(folder));
        self.good.retain(|file, _| seen.contains_key(file) || is_unreadable(file));
        for (file, text) in seen {
            let built = match text {
                Ok(text)
                    if self.good.get(file).is_some_and(|(good, _)| good.as_ref() == Some(text)) =>
                {
                    continue;
                }
                Ok(text) => self.build(file, text, worker, registry),
                Err(reason) => Err(vec![Diagnostic::new(file, None, reason)]),
            };
            match built {
                Ok(pipelines) => {
                    let names = pipelines.iter().map(|each| each.pipeline.name.clone()).collect();
                    self.good.insert(file.clone(), (text.clone().ok(), names));
                    findings.changed.extend(pipelines);
                }
                Err(diagnostics) => findings.diagnostics.extend(diagnostics),
            }
        }
        for (file, (_, names)) in &self.good {
            let diagnostic =
                findings.diagnostics.iter().find(|diagnostic| file.starts_with(&diagnostic.file));
            findings.present.extend(
                names.iter().map(|name| (name.clone(), diagnostic.map(Diagnostic::to_string))),
            );
        }
        Some(findings)
    }

    /// If a folder cannot be listed, for example because its volume is gone, one error for the
    /// folder takes the place of its files.
    fn read(&self, worker: &WorkerFile) -> Texts {
        let mut texts = Texts::new();
        for (path, is_folder) in &self.paths {
            match files_at(path, worker.path()) {
                Ok(files) if path.is_dir() == *is_folder => {
                    for file in
                        files.into_iter().filter(|file| !matches!(file.try_exists(), Ok(false)))
                    {
                        let text = text::read(&file).map_err(|reason| format!("the file {reason}"));
                        texts.insert(file, text);
                    }
                }
                _ => {
                    texts.insert(path.clone(), Err("the folder cannot be read".into()));
                }
            }
        }
        texts
    }

    fn build(
        &self,
        file: &PathBuf,
        text: &str,
        worker: &WorkerFile,
        registry: &Registry,
    ) -> Result<Vec<PipelineFile>, Vec<Diagnostic>> {
        let mut pipelines = Vec::<PipelineFile>::new();
        for document in Document::parse_all(file, text).map_err(|diagnostic| vec![diagnostic])? {
            let new = super::diagnostics::find_all(&document, |document| {
                PipelineFile::build(document, worker, registry)
            })?;
            let name = &new.pipeline.name;
            let elsewhere = self.good.iter().find(|(other, (good, names))| {
                // If the other file has changed too, it may no longer use the name.
                let is_current = self
                    .seen
                    .get(*other)
                    .is_none_or(|seen| seen.is_err() || seen.as_ref().ok() == good.as_ref());
                *other != file && is_current && names.contains(name)
            });
            let here = pipelines.iter().any(|other| other.pipeline.name == *name).then_some(file);
            match here.or(elsewhere.map(|(other, _)| other)) {
                Some(other) => return Err(same_name(&document, other)),
                None => pipelines.push(new),
            }
        }
        Ok(pipelines)
    }
}
