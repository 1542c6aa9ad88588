//! `shardgate validate`: checks pipeline files without connecting to anything.

use std::process::ExitCode;

use serde_json::{Value, json};

use super::NO_PIPELINE;
use crate::config::{Diagnostic, Loaded, stored_secrets};
use crate::terminal::{print, print_stderr, usage_error};

pub(crate) fn as_text(loaded: Result<Loaded, Vec<Diagnostic>>) -> ExitCode {
    match loaded {
        Ok(loaded) if loaded.pipelines.is_empty() => usage_error(&[NO_PIPELINE]),
        Ok(loaded) => {
            for file in &loaded.pipelines {
                print(format_args!(
                    "{}: the pipeline {} is valid, and delivers {}{}",
                    file.path.display(),
                    file.pipeline.name,
                    file.pipeline.sink.delivery(),
                    file.pipeline
                        .sink
                        .delivery_details()
                        .map(|details| format!(". {details}"))
                        .unwrap_or_default()
                ));
            }
            let trees =
                loaded.pipelines.iter().map(|file| &file.tree).chain([loaded.worker.tree()]);
            if !stored_secrets::named_in(trees).is_empty() {
                print_stderr("note", "no secret was read from AWS; `shardgate check` reads them");
            }
            ExitCode::SUCCESS
        }
        Err(diagnostics) => usage_error(&diagnostics),
    }
}

pub(crate) fn as_json(loaded: Result<Loaded, Vec<Diagnostic>>) -> ExitCode {
    let (pipelines, diagnostics) = match loaded {
        Ok(loaded) => (loaded.pipelines, Vec::new()),
        Err(diagnostics) => (Vec::new(), diagnostics),
    };
    let pipelines = pipelines
        .iter()
        .map(|file| json!({ "file": file.path.to_string_lossy(), "name": file.pipeline.name, "delivery": file.pipeline.sink.delivery() }));
    print(json!({
        "valid": diagnostics.is_empty(),
        "pipelines": pipelines.collect::<Vec<_>>(),
        "errors": errors(&diagnostics),
    }));
    if diagnostics.is_empty() { ExitCode::SUCCESS } else { usage_error(&[""; 0]) }
}

pub(super) fn errors(diagnostics: &[Diagnostic]) -> Value {
    let each = |m: &Diagnostic| json!({ "file": m.file.to_string_lossy(), "line": m.line, "message": m.message });
    diagnostics.iter().map(each).collect()
}
