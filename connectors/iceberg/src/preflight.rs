//! What `shardgate check` tries, and what `shardgate resources` lists.

use shardgate_api::{Checklist, Error, Need, NeedKind};
use shardgate_aws::{allow, partition};

use crate::catalog::table::Table;
use crate::commit::staging;
use crate::config::Settings;
use crate::write::layout::Layout;

const MISSING: &str = "it does not exist. Create it, or set `create_table: true`";

pub(crate) async fn check(settings: &Settings, list: &mut Checklist) {
    let Settings { catalog, target, .. } = settings;
    shardgate_lines::try_writing(&settings.spool_folder, list);
    let Some(name) = target.fixed() else {
        let listed =
            catalog.count_tables(&target.namespace, 1).await.and_then(|count| match count {
                None if !settings.creates_tables => Err(Error::retry(MISSING)),
                _ => Ok(()),
            });
        list.tried(
            format!("list the namespace {} in the catalog at {}", target.namespace, catalog.host()),
            listed,
        );
        return;
    };
    let loaded = catalog.load(&name).await.and_then(|table| match table {
        None if !settings.creates_tables => Err(Error::retry(MISSING)),
        None => Ok(None),
        Some(table) => Layout::new(settings, &table).map(|_| Some(table)),
    });
    match list
        .tried(format!("load the table {name} from the catalog at {}", catalog.host()), loaded)
    {
        Some(Some(table)) => check_table(settings, &table, list).await,
        Some(None) => list
            .warn(format!("creating {name} was not tried"), "the first records decide its columns"),
        None => {}
    }
}

async fn check_table(settings: &Settings, table: &Table, list: &mut Checklist) {
    let Table { name, metadata, access, .. } = table;
    let url = format!("{}/check", staging::folder(settings, metadata.location(), 0));
    let read = settings.storage.files(access).exists(&url).await;
    if list.tried(format!("read {}", metadata.location()), read).is_some() {
        list.warn(format!("writing to {name} was not tried"), "that would change the table");
    }
    let schema = metadata.current_schema();
    let actual = metadata.default_partition_spec().fields().iter();
    let actual = actual.map(|field| {
        (
            schema.name_by_field_id(field.source_id).unwrap_or_default().to_lowercase(),
            field.transform,
        )
    });
    let wanted =
        settings.partition_by.iter().map(|term| (term.column.to_lowercase(), term.transform));
    if !settings.partition_by.is_empty() && !actual.eq(wanted) {
        list.warn(
            format!("{name} is not partitioned as `partition_by` says"),
            "the sink follows the table",
        );
    }
    if settings.is_upsert && !metadata.default_partition_spec().is_unpartitioned() {
        list.warn(
            format!("the deletes in {name} apply to all partitions"),
            "do not compact it with Spark's `remove-dangling-deletes`, which would drop them",
        );
    }
    if !settings.retention.applies_to(table) {
        list.warn(format!("the sink expires no snapshots of {name}"), "each commit adds one, so the catalog or a job must expire them. Or set `expire_snapshots`");
    }
}

pub(crate) fn needs(settings: &Settings) -> Vec<Need> {
    let Settings { catalog, target, creates_tables, .. } = settings;
    let (namespace, fixed) = (&target.namespace, target.fixed());
    let table = fixed.as_ref().map_or("*", |name| name.table());
    let with_creation = |usual: &[&'static str], creation: &[&'static str]| {
        [usual, if *creates_tables { creation } else { &[] }].concat()
    };
    let mut needs = match catalog.aws_login() {
        Some(("glue", access)) => {
            let region = access.region.as_deref().unwrap_or("*");
            let actions = with_creation(
                &[
                    "glue:GetCatalog",
                    "glue:GetDatabase",
                    "glue:GetTable",
                    "glue:GetTables",
                    "glue:UpdateTable",
                ],
                &["glue:CreateDatabase", "glue:CreateTable"],
            );
            let resources = [
                "catalog".into(),
                format!("database/{namespace}"),
                format!("table/{namespace}/{table}"),
            ];
            allow(
                access.role(),
                resources.map(|resource| {
                    (
                        actions.clone(),
                        format!("arn:{}:glue:{region}:*:{resource}", partition(region)),
                    )
                }),
            )
        }
        Some(("s3tables", access)) => {
            let bucket = catalog.warehouse.as_deref().unwrap_or("*");
            let on_bucket = with_creation(
                &["s3tables:GetTableBucket", "s3tables:GetNamespace", "s3tables:ListTables"],
                &["s3tables:CreateNamespace", "s3tables:CreateTable"],
            );
            let on_tables = vec![
                "s3tables:GetTable",
                "s3tables:GetTableData",
                "s3tables:PutTableData",
                "s3tables:GetTableMetadataLocation",
                "s3tables:UpdateTableMetadataLocation",
            ];
            return allow(
                access.role(),
                [(on_bucket, bucket.into()), (on_tables, format!("{bucket}/table/*"))],
            );
        }
        _ => {
            let name =
                format!("the table {namespace}.{table} in the catalog at {}", catalog.host());
            vec![Need::new(NeedKind::Other, name, &with_creation(&["load", "commit"], &["create"]))]
        }
    };
    match settings.location.as_deref().and_then(|folder| folder.strip_prefix("s3://")) {
        Some(folder) => {
            let (bucket, prefix) = folder.split_once('/').unwrap_or((folder, ""));
            needs.extend(
                settings.storage.s3.needs(bucket, &format!("{}/", prefix.trim_end_matches('/'))),
            );
        }
        None => {
            let name =
                format!("the files of {namespace}.{table}, unless the catalog vends credentials");
            needs.push(Need::new(NeedKind::Other, name, &["list", "read", "write", "delete"]));
        }
    }
    needs
}
