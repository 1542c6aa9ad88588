//! Converts between the Kinesis source's offsets and a KCL lease table, as `aws dynamodb scan` prints it.

mod export;
mod import;

use serde_json::Value;
use shardgate_api::{
    ExportedSplit, ImportOptions, ImportedOffsets, OffsetFormat, Split, Timestamp,
};

/// A sub-sequence number that is past every record of an aggregate.
const PAST_ALL: u64 = u32::MAX as u64;

/// The `entityType` of a lease. Before KCL 3.5, leases have none.
const LEASE: &str = "LEASE";

pub(crate) struct LeaseTable {
    /// Whether the pipeline sets `out_of_range`. Its default differs from what the KCL does.
    pub has_out_of_range_rule: bool,
}

impl OffsetFormat for LeaseTable {
    fn name(&self) -> &'static str {
        "kcl"
    }

    fn import(
        &self,
        file: &Value,
        listing: &[Split],
        options: &ImportOptions,
    ) -> Result<ImportedOffsets, String> {
        let now = Timestamp::now();
        let mut imported =
            import::read(file, listing, options.is_narrowed, options.start_time, now)?;
        if !self.has_out_of_range_rule {
            imported.warnings.push(
                "the KCL drops an aggregate that holds keys of another shard, and this pipeline keeps it. To deliver \
                 exactly what the application would have, set `out_of_range: drop_aggregate`".into(),
            );
        }
        Ok(imported)
    }

    fn export(&self, splits: &[ExportedSplit], epoch: Option<u64>) -> (Value, Vec<String>) {
        export::write(splits, epoch)
    }
}

/// Splits a stream's identity into its account, its name and its creation time.
fn identity_parts(identity: &str) -> [&str; 3] {
    let (arn, created) = identity.rsplit_once('@').unwrap_or_default();
    [arn.split(':').nth(4).unwrap_or_default(), arn.rsplit('/').next().unwrap_or_default(), created]
}
