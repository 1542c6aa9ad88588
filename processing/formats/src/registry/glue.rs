//! The client for AWS Glue Schema Registry. What Glue calls a schema is a subject here.

use std::time::Duration;

use aws_types::SdkConfig;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardgate_api::config::ConfigError;
use shardgate_api::{Error, Need, Result};
use shardgate_aws::{Access, JsonService, allow, partition};
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};

use super::model::{Refusal, RefusalKind, RegistrySchema, TYPES, Version};
use crate::codec::frame::SchemaId;

const SERVICE: JsonService = JsonService { name: "glue", id: "Glue" };
const TIMEOUT: Duration = Duration::from_secs(10);

/// Glue checks a new version's compatibility in the background. The result is polled for this long.
const PENDING_POLLS: u32 = 20;
const PENDING_PAUSE: Duration = Duration::from_millis(500);

/// How many of the latest versions are tried if those after them are not available.
const MAX_FAILED_VERSIONS: usize = 10;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all(serialize = "SCREAMING_SNAKE_CASE", deserialize = "snake_case"))]
pub(super) enum Compatibility {
    None,
    Disabled,
    #[default]
    Backward,
    BackwardAll,
    Forward,
    ForwardAll,
    Full,
    FullAll,
}

pub(super) struct Glue {
    pub compresses: bool,
    access: Access,
    registry: String,
    compatibility: Compatibility,
    aws: OnceCell<SdkConfig>,
}

impl Glue {
    pub(super) fn new(
        access: Access,
        name: Option<String>,
        compresses: bool,
        compatibility: Compatibility,
    ) -> Result<Self, ConfigError> {
        access.check()?;
        let registry = name.unwrap_or("default-registry".into());
        let is_legal = |each: char| each.is_ascii_alphanumeric() || "-_$#.".contains(each);
        if !(1..=255).contains(&registry.len()) || !registry.chars().all(is_legal) {
            return Err(ConfigError::new(
                "expected 1 to 255 letters, digits, `-`, `_`, `$`, `#` or `.`",
            )
            .under("name"));
        }
        Ok(Self { compresses, access, registry, compatibility, aws: OnceCell::new() })
    }

    pub(super) fn needs(&self, reads_subjects: bool, registers: bool) -> Vec<Need> {
        let region = self.access.region.as_deref();
        let prefix = format!(
            "arn:{}:glue:{}:*",
            partition(region.unwrap_or_default()),
            region.unwrap_or("*")
        );
        let mut actions = Vec::new();
        actions.extend(reads_subjects.then_some(["glue:GetSchema", "glue:GetSchemaByDefinition"]));
        actions.extend(registers.then_some(["glue:CreateSchema", "glue:RegisterSchemaVersion"]));
        let resources = [
            format!("{prefix}:registry/{}", self.registry),
            format!("{prefix}:schema/{}/*", self.registry),
        ];
        let statements =
            resources.map(|arn| (actions.concat(), arn)).into_iter().filter(|_| reads_subjects);
        // A request by a version's id names no resource.
        allow(self.access.role(), statements.chain([(vec!["glue:GetSchemaVersion"], "*".into())]))
    }

    async fn call(&self, operation: &str, request: Value) -> Result<Value, Refusal> {
        let call = async {
            let aws = self.aws.get_or_try_init(|| self.access.load()).await?;
            SERVICE
                .call(
                    aws,
                    self.access.endpoint.as_deref(),
                    &format!("AWSGlue.{operation}"),
                    &request,
                )
                .await
        };
        let response =
            timeout(TIMEOUT, call).await.unwrap_or(Err(Error::retry("no response within 10 s")));
        let response =
            response.map_err(|error| Error::retry(error).context("cannot reach AWS Glue"))?;
        if response.status.is_success() {
            return Ok(response.body);
        }
        let message = || {
            let text = response.body["message"].as_str().or(response.body["Message"].as_str());
            text.unwrap_or_default().chars().filter(|each| !each.is_control()).take(300).collect()
        };
        // Other messages are left out, because a signature error quotes the session token.
        let (kind, cause): (_, String) = match response.error_code() {
            "EntityNotFoundException" => (RefusalKind::NotFound, message()),
            "InvalidInputException" => (RefusalKind::BadSchema, message()),
            "AccessDeniedException" => {
                (RefusalKind::Other, format!("access is denied. Allow glue:{operation}"))
            }
            code => (RefusalKind::Other, code.into()),
        };
        Err(Refusal { kind, error: Error::retry(format!("AWS Glue refuses {operation}: {cause}")) })
    }

    fn schema_id(&self, subject: &str) -> Value {
        json!({ "RegistryName": self.registry, "SchemaName": subject })
    }

    pub(super) async fn by_id(&self, id: SchemaId) -> Result<Option<RegistrySchema>> {
        match self.call("GetSchemaVersion", json!({ "SchemaVersionId": id.to_string() })).await {
            Ok(version) => Ok(Some(schema_in(&version)?)),
            Err(refusal) if refusal.kind == RefusalKind::NotFound => Ok(None),
            Err(refusal) => Err(refusal.error),
        }
    }

    pub(super) async fn latest(&self, subject: &str) -> Result<u32, Refusal> {
        let schema = self.call("GetSchema", json!({ "SchemaId": self.schema_id(subject) })).await?;
        let number =
            schema["LatestSchemaVersion"].as_u64().and_then(|number| u16::try_from(number).ok());
        Ok(number.ok_or_else(unexpected)?.into())
    }

    /// The latest version is the last one that has passed the compatibility check.
    pub(super) async fn by_subject(
        &self,
        subject: &str,
        version: Version,
    ) -> Result<(SchemaId, RegistrySchema), Refusal> {
        let numbers = match version {
            Version::Pinned(number) => number..=number,
            Version::Latest => 1..=self.latest(subject).await?,
        };
        for number in numbers.rev().take(MAX_FAILED_VERSIONS) {
            let request = json!({ "SchemaId": self.schema_id(subject), "SchemaVersionNumber": { "VersionNumber": number } });
            match self.call("GetSchemaVersion", request).await {
                Ok(found) if found["Status"] == "AVAILABLE" => {
                    return Ok((id_in(&found)?, schema_in(&found)?));
                }
                Err(refusal) if refusal.kind != RefusalKind::NotFound => return Err(refusal),
                _ => {}
            }
        }
        let error = Error::retry(format!(
            "version {version} of the schema {subject:?} is not available in AWS Glue"
        ));
        Err(Refusal { kind: RefusalKind::NotFound, error })
    }

    pub(super) async fn id_of(
        &self,
        subject: &str,
        given: &RegistrySchema,
        may_register: bool,
    ) -> Result<SchemaId, Refusal> {
        let is_missing = |result: &Result<_, Refusal>| {
            may_register
                && result.as_ref().is_err_and(|refusal| refusal.kind == RefusalKind::NotFound)
        };
        let request =
            json!({ "SchemaId": self.schema_id(subject), "SchemaDefinition": given.text });
        let mut found = self.call("GetSchemaByDefinition", request.clone()).await;
        if is_missing(&found) {
            found = self.call("RegisterSchemaVersion", request).await;
        }
        if is_missing(&found) {
            let format =
                TYPES.iter().find(|(format, _)| *format == given.format).map(|(_, name)| name);
            let request = json!({
                "RegistryId": { "RegistryName": self.registry }, "SchemaName": subject, "DataFormat": format,
                "Compatibility": self.compatibility, "SchemaDefinition": given.text,
            });
            found = self.call("CreateSchema", request).await;
        }
        let mut found = found?;
        let id = id_in(&found)?;
        for _ in 0..PENDING_POLLS {
            match found.get("SchemaVersionStatus").unwrap_or(&found["Status"]).as_str() {
                Some("AVAILABLE") => return Ok(id),
                Some("FAILURE") => {
                    let error = Error::retry(format!(
                        "AWS Glue refuses the new version of the schema {subject:?} as incompatible"
                    ));
                    return Err(Refusal { kind: RefusalKind::BadSchema, error });
                }
                _ => sleep(PENDING_PAUSE).await,
            }
            found =
                self.call("GetSchemaVersion", json!({ "SchemaVersionId": id.to_string() })).await?;
        }
        Err(Error::retry(format!(
            "the new version of the schema {subject:?} is not available in AWS Glue yet"
        ))
        .into())
    }
}

fn unexpected() -> Error {
    Error::retry("the response is not that of AWS Glue; check `registry.endpoint`")
}

fn id_in(version: &Value) -> Result<SchemaId> {
    let id = version["SchemaVersionId"].as_str().and_then(|id| id.parse().ok());
    id.map(SchemaId::Uuid).ok_or_else(unexpected)
}

fn schema_in(version: &Value) -> Result<RegistrySchema> {
    let format = TYPES.into_iter().find(|(_, name)| version["DataFormat"] == *name);
    let ((format, _), text) =
        format.zip(version["SchemaDefinition"].as_str()).ok_or_else(unexpected)?;
    Ok(RegistrySchema { format, text: text.into(), references: Vec::new() })
}
