//! The calls to the registry's REST API.

use serde::Deserialize;
use serde_json::{Value, json};
use shardgate_api::{Error, Result};

use super::Connection;
use super::connection::Reply;
use crate::codec::frame::SchemaId;
use crate::codec::{MAX_SCHEMA_BYTES, Sources};
use crate::registry::model::{Reference, Refusal, RegistrySchema, TYPES, Version};
use crate::schema::MAX_REFERENCES;

/// Returns the `:.CONTEXT:` prefix of a qualified subject.
fn context_of(subject: &str) -> Option<&str> {
    let length = subject.strip_prefix(":.")?.find(':')?;
    Some(&subject[..length + 3])
}

impl RegistrySchema {
    /// A reference without a context inherits the context of the schema that contains it.
    pub(in crate::registry) fn in_context_of(mut self, subject: &str) -> Self {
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
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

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
    pub(in crate::registry) async fn by_id(
        &self,
        id: SchemaId,
        subject: Option<&str>,
    ) -> Result<Option<RegistrySchema>> {
        let (number, action) = (id.to_string(), format!("return the schema with the id {id}"));
        let query = subject.map(|subject| {
            form_urlencoded::Serializer::new(String::new()).append_pair("subject", subject).finish()
        });
        let folder = if matches!(id, SchemaId::Uuid(_)) { "guids" } else { "ids" };
        let mut reply = self.call(&["schemas", folder, &number], query.as_deref(), None).await?;
        // The subject is only a guess from the topic's name. Some registries refuse a wrong
        // subject, and we may lack permission to read it.
        if [403, 404].contains(&reply.status)
            && subject.is_some_and(|subject| context_of(subject).is_none())
        {
            reply = self.call(&["schemas", folder, &number], None, None).await?;
        }
        let stored = Stored::deserialize(&reply.body).ok().filter(|_| reply.status == 200);
        let mut owner = stored.as_ref().and_then(|stored| stored.subject.clone());
        let given = match stored.and_then(Stored::given) {
            Some(given) => given,
            None if reply.is_unknown() => return Ok(None),
            None => return Err(reply.refusal(&action).into()),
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

    pub(in crate::registry) async fn by_subject(
        &self,
        subject: &str,
        version: Version,
    ) -> Result<(SchemaId, RegistrySchema), Refusal> {
        let (reply, schema) = self.version(subject, &version.to_string(), None).await?;
        Ok((self.id_in(&reply, "return the schema's id")?, schema))
    }

    fn id_in(&self, reply: &Reply, action: &str) -> Result<SchemaId, Refusal> {
        let number = reply.body["id"].as_u64().and_then(|id| id.try_into().ok());
        let number = number.filter(|_| reply.status == 200).ok_or_else(|| reply.refusal(action))?;
        if !self.uses_guids {
            return Ok(SchemaId::Number(number));
        }
        let guid =
            reply.body.get("guid").and_then(Value::as_str).and_then(|guid| guid.parse().ok());
        guid.map(SchemaId::Uuid).ok_or_else(|| {
            Error::fail(
                "the schema registry gives its schemas no GUIDs, which `id_in: header` needs",
            )
            .into()
        })
    }

    /// Lists the versions of a subject, newest first.
    pub(in crate::registry) async fn versions(&self, subject: &str) -> Result<Vec<Version>> {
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
    ) -> Result<(Reply, RegistrySchema), Refusal> {
        let reply = self.call(&["subjects", subject, "versions", version], query, None).await?;
        let stored = Stored::deserialize(&reply.body).ok().filter(|_| reply.status == 200);
        match stored.and_then(Stored::given) {
            Some(schema) => Ok((reply, schema.in_context_of(subject))),
            None => {
                Err(reply.refusal(&format!("return version {version} of the subject {subject:?}")))
            }
        }
    }

    /// Returns the id of `given` in `subject`. The schema is looked up before it is registered,
    /// because a lookup needs no write permission.
    pub(in crate::registry) async fn id_of(
        &self,
        subject: &str,
        given: &RegistrySchema,
        may_register: bool,
    ) -> Result<SchemaId, Refusal> {
        let name = TYPES.iter().find(|(format, _)| *format == given.format).map(|(_, name)| name);
        let body =
            json!({ "schema": given.text, "schemaType": name, "references": given.references });
        let query = self.normalizes.then_some("normalize=true");
        let (mut reply, mut action) =
            (self.call(&["subjects", subject], query, Some(&body)).await?, "find");
        if reply.status != 200 && may_register {
            (reply, action) = (
                self.call(&["subjects", subject, "versions"], query, Some(&body)).await?,
                "register",
            );
        }
        self.id_in(&reply, &format!("{action} the schema in the subject {subject:?}"))
    }

    /// Fetches all schemas that `given` references, directly or indirectly.
    pub(in crate::registry) async fn complete(&self, given: RegistrySchema) -> Result<Sources> {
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
