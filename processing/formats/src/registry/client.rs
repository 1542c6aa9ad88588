//! The calls that the cache makes, for either kind of registry.

use shardgate_api::Result;
use uuid::Uuid;

use super::confluent::Connection;
use super::glue::Glue;
use super::model::{Refusal, RegistrySchema, Version};
use crate::codec::Sources;
use crate::codec::frame::{Framing, SchemaId};

pub(crate) struct Client(pub(super) Kind);

pub(super) enum Kind {
    Confluent(Box<Connection>),
    Glue(Box<Glue>),
}

impl Client {
    pub(crate) fn framing(&self) -> Framing {
        match &self.0 {
            Kind::Confluent(_) => Framing::Confluent,
            Kind::Glue(glue) => Framing::Glue { compresses: glue.compresses },
        }
    }

    /// Asks for an arbitrary schema, to see that the registry responds.
    pub(super) async fn probe(&self) -> Result<()> {
        let is_glue = matches!(self.0, Kind::Glue(_));
        let id = if is_glue { SchemaId::Uuid(Uuid::nil()) } else { SchemaId::Number(1) };
        self.by_id(id, None).await.map(drop)
    }

    /// Returns `None` if the registry reports that the id is unknown.
    pub(super) async fn by_id(
        &self,
        id: SchemaId,
        subject: Option<&str>,
    ) -> Result<Option<RegistrySchema>> {
        match &self.0 {
            Kind::Confluent(connection) => connection.by_id(id, subject).await,
            Kind::Glue(glue) => glue.by_id(id).await,
        }
    }

    pub(super) async fn by_subject(
        &self,
        subject: &str,
        version: Version,
    ) -> Result<(SchemaId, RegistrySchema), Refusal> {
        match &self.0 {
            Kind::Confluent(connection) => connection.by_subject(subject, version).await,
            Kind::Glue(glue) => glue.by_subject(subject, version).await,
        }
    }

    /// Lists the versions of a subject, newest first. Some may have been deleted.
    pub(super) async fn versions(&self, subject: &str) -> Result<Vec<Version>> {
        match &self.0 {
            Kind::Confluent(connection) => connection.versions(subject).await,
            Kind::Glue(glue) => {
                Ok((1..=glue.latest(subject).await?).rev().map(Version::Pinned).collect())
            }
        }
    }

    /// Returns the id of `given` in `subject`, and `given` as the subject sees it.
    pub(super) async fn id_of(
        &self,
        subject: &str,
        given: RegistrySchema,
        may_register: bool,
    ) -> Result<(SchemaId, RegistrySchema), Refusal> {
        Ok(match &self.0 {
            Kind::Confluent(connection) => (
                connection.id_of(subject, &given, may_register).await?,
                given.in_context_of(subject),
            ),
            Kind::Glue(glue) => (glue.id_of(subject, &given, may_register).await?, given),
        })
    }

    /// Fetches all schemas that `given` references.
    pub(super) async fn complete(&self, given: RegistrySchema) -> Result<Sources> {
        match &self.0 {
            Kind::Confluent(connection) => connection.complete(given).await,
            Kind::Glue(_) => {
                Ok(Sources { format: given.format, text: given.text, references: Vec::new() })
            }
        }
    }
}
