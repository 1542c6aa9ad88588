//! Entry points for the property tests in `tests/properties`.
//!
//! Each function runs a parser, asserts its invariants, and returns whether the input was valid.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use shardgate_api::Registry;

use crate::config::document::Document;
use crate::config::expand::expand;
use crate::config::{Diagnostic, PipelineFile, WorkerFile};
use crate::rest::flat::{Unflattened, flatten};

/// Asserts that every error points to a line within the file, and that the stored form of a valid
/// pipeline builds the same definition again.
pub fn pipeline_file(text: &str, registry: &Registry) -> bool {
    let lines = text.matches(['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}']).count() + 2;
    let check = |diagnostic: &Diagnostic| {
        assert!(diagnostic.line.is_none_or(|line| line <= lines), "{diagnostic}")
    };
    let documents = Document::parse_all(Path::new("/nowhere/p.yaml"), text).inspect_err(check);
    let (worker, mut is_valid) = (WorkerFile::default(), false);
    for document in documents.unwrap_or_default().iter().filter(|each| !reads_files(&each.tree)) {
        match PipelineFile::build(document, &worker, registry) {
            Ok(PipelineFile { tree, folder, pipeline, .. }) => {
                Unflattened::new(&flatten(&tree, registry), registry);
                let again = PipelineFile::from_tree(tree, &folder, false, &worker, registry);
                assert_eq!(again.map(|file| file.pipeline.definition), Ok(pipeline.definition));
                is_valid = true;
            }
            Err(diagnostics) => diagnostics.iter().for_each(check),
        }
    }
    is_valid
}

fn reads_files(tree: &Value) -> bool {
    ["${file", "_file"].iter().any(|mark| tree.to_string().contains(mark))
}

/// Asserts that a flat config either builds or is refused with a reason.
pub fn flat_config(config: &BTreeMap<String, String>, registry: &Registry) -> bool {
    let (made, worker) = (Unflattened::new(config, registry), WorkerFile::default());
    if !made.diagnostics.is_empty() {
        return false;
    }
    let built =
        PipelineFile::from_tree(made.tree.clone(), Path::new("/nowhere"), true, &worker, registry);
    let Err(diagnostics) = built else { return true };
    let errors = made.errors(&diagnostics);
    assert!(!errors.is_empty() && errors.iter().all(|(_, message)| !message.is_empty()));
    false
}

/// Asserts that any text can be escaped, and that the value of a reference is not expanded again.
pub fn expansion(text: &str) -> bool {
    let expanded = |written: String| {
        let mut tree = Value::from(written);
        expand(&mut tree, &mut |_, _| Ok(text.into())).is_empty().then_some(tree)
    };
    assert_eq!(expanded(text.replace("${", "$${")), Some(text.into()));
    assert_eq!(expanded("${A}".into()), Some(text.into()));
    let _ = crate::config::expand::Reference::parse(text);
    expanded(text.into()).is_some()
}
