//! The routes for log levels. A logger is a module path such as `shardgate_runtime`, or
//! `librdkafka`, or `root`.

use axum::extract::{Path, RawQuery};
use serde_json::{Value, json};

use super::Api;
use super::reply::{ApiError, Body, Reply, parameter, quoted, reply};
use crate::telemetry;

fn all() -> Value {
    let loggers = telemetry::levels().into_iter();
    loggers
        .map(|(name, (level, at))| {
            (name, json!({ "level": level, "last_modified": at.map(|at| at.as_millisecond()) }))
        })
        .collect()
}

pub(super) async fn list() -> Reply {
    reply(200, all())
}

pub(super) async fn show(Path(name): Path<String>) -> Reply {
    let logger = all().get(&name).cloned();
    reply(
        200,
        logger.ok_or_else(|| ApiError::new(404, format!("Logger {} not found.", quoted(&name))))?,
    )
}

pub(super) async fn set(
    api: Api,
    Path(name): Path<String>,
    query: RawQuery,
    Body(body): Body,
) -> Reply {
    let level = body["level"].as_str().ok_or_else(|| {
        ApiError::new(400, "Desired 'level' parameter was not specified in request.")
    })?;
    if telemetry::parse_level(level).is_none() {
        return Err(ApiError::new(
            404,
            "Invalid log level; use one of: OFF, ERROR, WARN, INFO, DEBUG, TRACE",
        ));
    }
    if !telemetry::is_logger(&name) {
        return Err(ApiError::new(
            400,
            "A logger's name has 1 to 200 letters, digits, `_`, `:`, `.` or `-`",
        ));
    }
    telemetry::set_level(&name, level).map_err(|reason| ApiError::new(400, reason))?;
    if parameter(&query, "scope") == ["cluster"] {
        api.cluster
            .catalog
            .set_level(&name, level.into())
            .await
            .map_err(|error| api.failed(&error))?;
        return reply(204, Value::Null);
    }
    reply(200, json!([name]))
}
