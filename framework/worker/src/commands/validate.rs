//! `shardgate validate`: checks pipeline files without connecting to anything.

use std::process::ExitCode;

use serde_json::{Value, json};

use super::NO_PIPELINE;
use crate::files::{Loaded, Mistake};
use crate::terminal::{print, refuse};

pub(crate) fn as_text(loaded: Result<Loaded, Vec<Mistake>>) -> ExitCode {
    match loaded {
        Ok(loaded) if loaded.pipelines.is_empty() => refuse(&[NO_PIPELINE]),
        Ok(loaded) => {
            for file in &loaded.pipelines {
                print(format_args!(
                    "{}: the pipeline {} is valid, and delivers {}",
                    file.path.display(),
                    file.pipeline.name,
                    file.pipeline.sink.delivery()
                ));
            }
            ExitCode::SUCCESS
        }
        Err(mistakes) => refuse(&mistakes),
    }
}

pub(crate) fn as_json(loaded: Result<Loaded, Vec<Mistake>>) -> ExitCode {
    let (pipelines, mistakes) = match loaded {
        Ok(loaded) => (loaded.pipelines, Vec::new()),
        Err(mistakes) => (Vec::new(), mistakes),
    };
    let pipelines = pipelines
        .iter()
        .map(|file| json!({ "file": file.path.to_string_lossy(), "name": file.pipeline.name, "delivery": file.pipeline.sink.delivery() }));
    print(json!({
        "valid": mistakes.is_empty(),
        "pipelines": pipelines.collect::<Vec<_>>(),
        "errors": errors(&mistakes),
    }));
    if mistakes.is_empty() { ExitCode::SUCCESS } else { refuse(&[""; 0]) }
}

pub(super) fn errors(mistakes: &[Mistake]) -> Value {
    let each = |m: &Mistake| json!({ "file": m.file.to_string_lossy(), "line": m.line, "message": m.message });
    mistakes.iter().map(each).collect()
}
