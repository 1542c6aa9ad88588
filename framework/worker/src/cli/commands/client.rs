//! The commands that call a running worker's REST API.

use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Subcommand};
use reqwest::{Method, Url};
use serde_json::{Value, json};
use shardgate_api::Timestamp;

use crate::config::TOKEN_VARIABLE;
use crate::terminal::{one_line, print, print_stderr, usage_error};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Shows each pipeline's health and tasks, the worst first. Exits 1 if any has failed.
    Status(Target),
    /// Pauses a pipeline's tasks after a last commit. The tasks stay assigned to their workers.
    Pause(Change),
    /// Resumes a paused or stopped pipeline.
    Resume(Change),
    /// Restarts a pipeline's tasks, and reads its variables and secrets again.
    Restart {
        #[command(flatten)]
        change: Change,
        /// Restarts only the tasks that have failed.
        #[arg(long, conflicts_with = "task")]
        only_failed: bool,
        /// Restarts only this task.
        #[arg(long, value_name = "NUMBER")]
        task: Option<u32>,
    },
    /// Stops a pipeline and releases its tasks, so that its offsets can be edited.
    Stop(Change),
    /// Deletes a pipeline's definition. Its offsets are kept.
    #[command(mut_arg("name", |name| name.required(true)))]
    Delete(Change),
    /// Exits 0 if a worker is alive, for a container's health check.
    Health(Address),
}

#[derive(Args)]
pub(crate) struct Address {
    /// The address of any worker of the cluster. The token is read from SHARDGATE_API_TOKEN.
    #[arg(long, value_name = "URL", env = "SHARDGATE_API", default_value = "http://127.0.0.1:8083", value_parser = url, hide_env_values = true)]
    api: Url,
}

fn url(text: &str) -> Result<Url, &'static str> {
    let text = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    Url::parse(&text)
        .ok()
        .filter(|url| url.scheme().starts_with("http"))
        .ok_or("expected a URL such as http://127.0.0.1:8083")
}

#[derive(Args)]
pub(crate) struct Target {
    /// The pipeline's name. Optional for `status`, or if the cluster has only one pipeline.
    name: Option<String>,
    #[command(flatten)]
    address: Address,
    /// Prints the result as JSON.
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub(crate) struct Change {
    #[command(flatten)]
    target: Target,
    /// Prints what would be done, and changes nothing.
    #[arg(long)]
    dry_run: bool,
}

pub(crate) fn run(command: Command) -> ExitCode {
    let done = async {
        match command {
            Command::Status(target) => status(&target).await,
            Command::Pause(what) => change(&what, "pause", Method::PUT, &["pause"], None).await,
            Command::Resume(what) => change(&what, "resume", Method::PUT, &["resume"], None).await,
            Command::Stop(what) => change(&what, "stop", Method::PUT, &["stop"], None).await,
            Command::Delete(what) => change(&what, "delete", Method::DELETE, &[], None).await,
            Command::Restart { change: what, task: Some(task), .. } => {
                change(
                    &what,
                    "restart",
                    Method::POST,
                    &["tasks", &task.to_string(), "restart"],
                    None,
                )
                .await
            }
            Command::Restart { change: what, only_failed, .. } => {
                let query = format!("includeTasks=true&onlyFailed={only_failed}");
                change(&what, "restart", Method::POST, &["restart"], Some(&query)).await
            }
            Command::Health(address) => {
                address.call(Method::GET, &["healthz"], None).await.map(|_| ExitCode::SUCCESS)
            }
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime
        .map_err(|error| error.to_string())
        .and_then(|runtime| runtime.block_on(done))
        .unwrap_or_else(|error| {
            print_stderr("error", error);
            ExitCode::FAILURE
        })
}

impl Address {
    async fn call(
        &self,
        method: Method,
        path: &[&str],
        query: Option<&str>,
    ) -> Result<Value, String> {
        let mut url = self.api.clone();
        url.path_segments_mut().map_err(|()| "the URL has no path")?.pop_if_empty().extend(path);
        url.set_query(query);
        let origin = url.origin().ascii_serialization();
        let unreachable = |error: reqwest::Error| {
            let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
                error.source()
            })
            .skip(1)
            .last();
            format!(
                "cannot reach a worker at {origin}: {}. Name one with --api",
                cause.map_or("no response".into(), ToString::to_string)
            )
        };
        let client = reqwest::Client::builder().no_proxy().timeout(Duration::from_secs(100));
        let client = if url.scheme() == "http" { client.tls_certs_only([]) } else { client };
        let mut request = client.build().map_err(unreachable)?.request(method, url);
        if let Ok(token) = std::env::var(TOKEN_VARIABLE) {
            request = request.bearer_auth(token.trim());
        }
        let response = request.send().await.map_err(unreachable)?;
        let code = response.status();
        let body: Value = serde_json::from_slice(&response.bytes().await.map_err(unreachable)?)
            .unwrap_or_default();
        match (code.is_success(), body["message"].as_str()) {
            (true, _) => Ok(body),
            (false, Some(message)) if code == 401 => {
                Err(format!("{message}. Put it in {TOKEN_VARIABLE}"))
            }
            (false, Some(message)) => Err(message.to_owned()),
            (false, None) => {
                Err(format!("{origin} responded with {code}. Is that a worker's API?"))
            }
        }
    }

    async fn statuses(&self, name: Option<&str>) -> Result<Vec<Value>, String> {
        if let Some(name) = name {
            let status = self.call(Method::GET, &["connectors", name, "status"], None).await;
            let is_file = std::path::Path::new(name).is_file();
            let advice = if is_file { ". Give a pipeline's name, and not its file" } else { "" };
            return Ok(vec![status.map_err(|error| error + advice)?]);
        }
        let all = self.call(Method::GET, &["connectors"], Some("expand=status")).await?;
        let all = all.as_object().ok_or("that is not a worker's API")?;
        Ok(all.values().map(|each| each["status"].clone()).collect())
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

async fn status(target: &Target) -> Result<ExitCode, String> {
    let (mut statuses, mut has_failed) =
        (target.address.statuses(target.name.as_deref()).await?, false);
    statuses.sort_by_key(|status| status["health"]["rank"].as_u64());
    let mut lines = Vec::new();
    for status in &statuses {
        let mut show = |heading: String, part: &Value| {
            has_failed |= part["state"] == "FAILED";
            lines.push(heading);
            lines.extend(text(&part["trace"]).lines().map(|line| format!("      {line}")));
        };
        let (name, connector) = (text(&status["name"]), &status["connector"]);
        // A worker of the last release reports no health.
        let health = status["health"]["state"].as_str().map(str::to_uppercase);
        let reason = status["health"]["reason"].as_str().map(|reason| format!(": {reason}"));
        show(
            format!(
                "{name}  {}  (managed by {}){}",
                health.as_deref().unwrap_or(text(&connector["state"])),
                text(&status["managed_by"]),
                one_line(reason.unwrap_or_default())
            ),
            connector,
        );
        let is_finished = status["health"]["state"] == "finished";
        for task in status["tasks"].as_array().into_iter().flatten() {
            show(
                format!(
                    "  task {:<3} {:<10} {}",
                    task["id"].to_string(),
                    if is_finished { "FINISHED" } else { text(&task["state"]) },
                    text(&task["worker_id"])
                ),
                task,
            );
            // A task that retries its source still counts as running, so show its latest error.
            let is_fresh = |error: &&Value| {
                text(&error["at"])
                    .parse()
                    .is_ok_and(|at| Timestamp::now().duration_since(at).as_secs() < 60)
            };
            let errors = status["recent_errors"]
                .as_array()
                .into_iter()
                .flatten()
                .filter(|error| error["task"] == task["id"]);
            if let Some(error) = errors.take(1).find(is_fresh).filter(|_| task["trace"].is_null()) {
                show(
                    format!("      in the last minute: {}", one_line(text(&error["message"]))),
                    error,
                );
            }
        }
        for each in status["dead_letters"].as_array().into_iter().flatten() {
            lines.push(format!(
                "  {} dead letters: {}",
                each["count"],
                one_line(text(&each["reason"]))
            ));
        }
        lines.extend(status["file_error"].as_str().map(|error| format!("  file: {error}")));
    }
    match (target.json, &statuses[..]) {
        (true, [only]) if target.name.is_some() => print(only),
        (true, _) => print(json!(statuses)),
        (false, []) => print("there are no pipelines"),
        (false, _) => print(lines.join("\n")),
    }
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

async fn change(
    change: &Change,
    verb: &str,
    method: Method,
    path: &[&str],
    query: Option<&str>,
) -> Result<ExitCode, String> {
    let Target { name, address, json } = &change.target;
    let statuses = address.statuses(name.as_deref()).await?;
    let [status] = &statuses[..] else {
        let names: Vec<_> = statuses.iter().map(|status| text(&status["name"])).collect();
        return Ok(usage_error(&[format!(
            "name the pipeline to {verb}. The cluster has: {}",
            if names.is_empty() { "none".into() } else { names.join(", ") }
        )]));
    };
    let name = text(&status["name"]);
    let has_file = status["managed_by"] == "file" && status["file_removed"] != true;
    if change.dry_run && method == Method::DELETE && has_file {
        return Err(format!("{name} is managed by a file. Remove the file"));
    }
    if let (true, ["tasks", task, ..]) = (change.dry_run, path) {
        address.call(Method::GET, &["connectors", name, "tasks", task, "status"], None).await?;
    }
    if !change.dry_run {
        address.call(method, &[&["connectors", name], path].concat(), query).await?;
    }
    match (json, change.dry_run) {
        (true, dry_run) => print(json!({ "name": name, "action": verb, "dry_run": dry_run })),
        (false, true) => print(format_args!(
            "would {verb} {name}, which is {}",
            text(&status["connector"]["state"])
        )),
        (false, false) => print(format_args!("asked the cluster to {verb} {name}")),
    }
    Ok(ExitCode::SUCCESS)
}
