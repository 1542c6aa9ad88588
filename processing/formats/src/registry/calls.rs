//! The calls to the registry's REST API.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use shardgate_api::{Error, Result};

use super::Connection;
use crate::codec::{Format, MAX_SCHEMA_BYTES, Sources};
use crate::schema::MAX_REFERENCES;

/// `latest`, or a number from 1.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub(crate) enum Version {
    Latest,
    Pinned(u32),
}

impl TryFrom<String> for Version {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.trim().parse() {
            Ok(number @ 1..) => Ok(Self::Pinned(number)),
            _ if text.trim().eq_ignore_ascii_case("latest") => Ok(Self::Latest),
            _ => Err("expected `latest`, or a number from 1"),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latest => f.write_str("latest"),
            Self::Pinned(number) => number.fmt(f),
        }
    }
}

/// A schema that another schema references as `name`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reference {
    pub name: String,
    pub subject: String,
    pub version: i64,
}

/// A schema in the form that the registry stores.
#[derive(Clone)]
pub(crate) struct RegistrySchema {
    pub format: Format,
    pub text: String,
    pub references: Vec<Reference>,
}

/// Returns the `:.CONTEXT:` prefix of a qualified subject.
fn context_of(subject: &str) -> Option<&str> {
    let length = subject.strip_prefix(":.")?.find(':')?;
    Some(&subject[..length + 3])
}

impl RegistrySchema {
    /// A reference without a context inherits the context of the schema that contains it.
    pub(super) fn in_context_of(mut self, subject: &str) -> Self {
        let unqualified =
            self.references.iter_mut().filter(|each| context_of(&each.subject).is_none());
        for reference in unqualified {
            reference.subject.insert_str(0, context_of(subject).unwrap_or_default());
        }
        self
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    subject: Option<String>,
    id: Option<u32>,
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

const TYPES: [(Format, &str); 3] =
    [(Format::Avro, "AVRO"), (Format::Protobuf, "PROTOBUF"), (Format::JsonSchema, "JSON")];

impl Stored {
    fn given(self) -> Option<RegistrySchema> {
        let name = self.schema_type.as_deref().unwrap_or("AVRO");
        let (format, _) = TYPES.into_iter().find(|(_, known)| *known == name)?;
        Some(RegistrySchema {
            format,
            text: self.schema,
            references: self.references.unwrap_or_default(),
        })
    }
}

impl Connection {
    /// Fetches a schema by id. Returns `None` if the registry reports that the id is unknown.
    pub(super) async fn by_id(
        &self,
        id: u32,
        subject: Option<&str>,
    ) -> Result<Option<RegistrySchema>> {
        let (number, action) = (id.to_string(), format!("return the schema with the id {id}"));
        let query = subject.map(|subject| {
            form_urlencoded::Serializer::new(String::new()).append_pair("subject", subject).finish()
        });
        let mut reply = self.call(&["schemas", "ids", &number], query.as_deref(), None).await?;
        // The subject is only a guess from the topic's name. Some registries refuse a wrong
        // subject, and we may lack permission to read it.
        if [403, 404].contains(&reply.status)
            && subject.is_some_and(|subject| context_of(subject).is_none())
        {
            reply = self.call(&["schemas", "ids", &number], None, None).await?;
        }
        let stored = Stored::deserialize(&reply.body).ok().filter(|_| reply.status == 200);
        let mut owner = stored.as_ref().and_then(|stored| stored.subject.clone());
        let given = match stored.and_then(Stored::given) {
            Some(given) => given,
            None if reply.is_unknown() => return Ok(None),
            None => return Err(reply.refusal(&action)),
        };
        let asked = subject.filter(|subject| context_of(subject).is_some());
        if owner.is_none() && asked.is_none() && query.is_some() && !given.references.is_empty() {
            // Older registries do not report the context in which they found the id.
            let uses =
                self.call(&["schemas", "ids", &number, "versions"], query.as_deref(), None).await?;
            owner = uses.body[0]["subject"].as_str().map(str::to_owned);
        }
        Ok(Some(given.in_context_of(asked.or(owner.as_deref()).unwrap_or_default())))
    }

    pub(super) async fn by_subject(
        &self,
        subject: &str,
        version: Version,
    ) -> Result<(u32, RegistrySchema)> {
        self.version(subject, &version.to_string(), None).await
    }

    /// Lists the versions of a subject, newest first.
    pub(super) async fn versions(&self, subject: &str) -> Result<Vec<Version>> {
        let reply = self.call(&["subjects", subject, "versions"], None, None).await?;
        let mut numbers = Vec::<u32>::deserialize(&reply.body)
            .map_err(|_| reply.refusal(&format!("list the versions of the subject {subject:?}")))?;
        numbers.sort();
        Ok(numbers.into_iter().rev().map(Version::Pinned).collect())
    }

    async fn version(
        &self,
        subject: &str,
        version: &str,
        query: Option<&str>,
    ) -> Result<(u32, RegistrySchema)> {
        let reply = self.call(&["subjects", subject, "versions", version], query, None).await?;
        let stored = Stored::deserialize(&reply.body).ok().filter(|_| reply.status == 200);
        stored
            .and_then(|stored| Some((stored.id?, stored.given()?.in_context_of(subject))))
            .ok_or_else(|| {
                reply.refusal(&format!("return version {version} of the subject {subject:?}"))
            })
    }

    /// Returns the id of `given` in `subject`. The schema is looked up before it is registered,
    /// because a lookup needs no write permission.
    pub(super) async fn id_of(
        &self,
        subject: &str,
        given: &RegistrySchema,
        may_register: bool,
    ) -> Result<u32> {
        let name = TYPES.iter().find(|(format, _)| *format == given.format).map(|(_, name)| name);
        let body =
            json!({ "schema": given.text, "schemaType": name, "references": given.references });
        let (mut reply, mut action) =
            (self.call(&["subjects", subject], None, Some(&body)).await?, "find");
        if reply.status != 200 && may_register {
            (reply, action) = (
                self.call(&["subjects", subject, "versions"], None, Some(&body)).await?,
                "register",
            );
        }
        let id = reply.body["id"]
            .as_u64()
            .and_then(|id| id.try_into().ok())
            .filter(|_| reply.status == 200);
        id.ok_or_else(|| reply.refusal(&format!("{action} the schema in the subject {subject:?}")))
    }

    /// Fetches all schemas that `given` references, directly or indirectly.
    pub(super) async fn complete(&self, given: RegistrySchema) -> Result<Sources> {
        let mut sources =
            Sources { format: given.format, text: given.text, references: Vec::new() };
        let (mut seen, mut bytes) = (Vec::new(), sources.text.len());
        // A stack of unfinished schemas, each with the references that remain to be fetched.
        let mut open = vec![(None, given.references.into_iter())];
        while let Some((_, rest)) = open.last_mut() {
            let Some(reference) = rest.find(|reference| !seen.contains(reference)) else {
                sources.references.extend(open.pop().and_then(|(done, _)| done));
                continue;
            };
            let version = u32::try_from(reference.version).map_or(Version::Latest, Version::Pinned);
            // Include deleted versions, because old records still need them.
            let query = (version != Version::Latest).then_some("deleted=true");
            let (_, found) = self.version(&reference.subject, &version.to_string(), query).await?;
            bytes += found.text.len();
            if seen.len() == MAX_REFERENCES || bytes > MAX_SCHEMA_BYTES {
                return Err(Error::fail(format!(
                    "a schema may have {MAX_REFERENCES} references, and {}MiB with them",
                    MAX_SCHEMA_BYTES >> 20
                )));
            }
            open.push((Some((reference.name.clone(), found.text)), found.references.into_iter()));
            seen.push(reference);
        }
        Ok(sources)
    }
}
