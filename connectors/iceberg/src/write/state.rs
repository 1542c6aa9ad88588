//! Remembers in the checkpoints which tables a task has written to. A table cannot show by itself that it
//! was replaced or has lost commits. No I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shardgate_api::{Result, Timestamp, Value};

use crate::catalog::name::TableName;
use crate::catalog::table::Table;
use crate::commit::marker::{Marker, gone_back};
use crate::commit::token::Token;

/// A task forgets the table that it wrote to longest ago, once it has written to more than this.
const MAX_TABLES: usize = 500;

/// This is part of the stored format.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    owner: String,
    iceberg_tables: BTreeMap<TableName, Written>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    uuid: String,
    /// The task's count in the marker, once its last commit is published.
    commits: u64,
    /// As in the token of that commit.
    accepted_loss: Option<i64>,
    /// In seconds since 1970.
    at: i64,
}

pub(crate) struct WriterState {
    own: Stored,
    /// The ids of the tables that any task has written to, or that this writer has loaded.
    uuids: BTreeMap<TableName, String>,
    /// The other tasks that have written to each table, with their `accepted_loss`. They may be idle or gone.
    others: BTreeMap<TableName, Vec<(u32, Option<i64>)>>,
}

impl WriterState {
    pub(super) fn new(owner: &str) -> Self {
        Self {
            own: Stored { owner: owner.into(), iceberg_tables: BTreeMap::new() },
            uuids: BTreeMap::new(),
            others: BTreeMap::new(),
        }
    }

    /// Returns each task with each of its tables.
    pub(super) fn restore(
        &mut self,
        states: &BTreeMap<u32, Value>,
        own_task: u32,
    ) -> Vec<(u32, TableName)> {
        let mut uses = Vec::new();
        for (task, state) in states {
            let Ok(stored) = Stored::deserialize(state) else { continue };
            for (name, written) in &stored.iceberg_tables {
                self.uuids.insert(name.clone(), written.uuid.clone());
                uses.push((*task, name.clone()));
                if *task != own_task {
                    self.others
                        .entry(name.clone())
                        .or_default()
                        .push((*task, written.accepted_loss));
                }
            }
            // A renamed pipeline has a new marker.
            if *task == own_task && stored.owner == self.own.owner {
                self.own = stored;
            }
        }
        uses
    }

    pub(super) fn to_stored(&self) -> Option<Value> {
        serde_json::to_value(&self.own).ok().filter(|_| !self.own.iceberg_tables.is_empty())
    }

    /// Fails unless `found` is the table that the pipeline has written to, with all of the task's commits.
    pub(super) fn check(
        &mut self,
        name: &TableName,
        found: Option<Table>,
        task: u32,
    ) -> Result<Option<Table>> {
        let table = match (self.uuids.get(name), found) {
            (Some(uuid), found) => Table::require(found, name, uuid)?,
            (None, Some(table)) => table,
            (None, None) => return Ok(None),
        };
        self.position(&table, task)?;
        self.uuids.insert(name.clone(), table.uuid());
        Ok(Some(table))
    }

    /// Returns the `after` and the `accepted_loss` for the task's next token.
    pub(super) fn position(&self, table: &Table, task: u32) -> Result<(u64, Option<i64>)> {
        let marker = Marker::read(table, &self.own.owner)?;
        // An operator who resets or accepts the offsets also clears the states.
        if let Some(written) = self.own.iceberg_tables.get(&table.name) {
            if marker.count(task) < written.commits {
                return Err(gone_back(table, &self.own.owner));
            }
            marker.refuse_rollback(table, task, written.accepted_loss)?;
        }
        for (other, accepted_loss) in self.others.get(&table.name).into_iter().flatten() {
            marker.refuse_rollback(table, *other, *accepted_loss)?;
        }
        Ok((marker.count(task), marker.lost_snapshot(table, task)))
    }

    pub(super) fn note_commit(&mut self, token: &Token) {
        let Token { uuid, after, accepted_loss, .. } = token;
        let written = Written {
            uuid: uuid.clone(),
            commits: after + 1,
            accepted_loss: *accepted_loss,
            at: Timestamp::now().as_second(),
        };
        let tables = &mut self.own.iceberg_tables;
        tables.insert(token.table.clone(), written);
        if tables.len() > MAX_TABLES
            && let Some(oldest) =
                tables.iter().min_by_key(|(_, written)| written.at).map(|(name, _)| name.clone())
        {
            tables.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commit::staging::StagingRecord;

    #[test]
    fn the_stored_forms_are_read_and_written_unchanged() {
        let fixture: Value =
            serde_json::from_str(include_str!("../../fixtures/stored-2.json")).unwrap();
        let again = serde_json::json!({
            "state": Stored::deserialize(&fixture["state"]).unwrap(),
            "token": Token::deserialize(&fixture["token"]).unwrap(),
            "marker": Marker::deserialize(&fixture["marker"]).unwrap(),
            "staging": StagingRecord::deserialize(&fixture["staging"]).unwrap(),
        });
        assert_eq!(again, fixture);
    }
}
