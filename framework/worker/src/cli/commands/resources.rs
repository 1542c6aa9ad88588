//! `shardgate resources`: prints the topics, ACLs and IAM policies that pipelines need.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use shardgate_api::{AnySink, Error, Need, NeedKind, Result};
use shardgate_aws::SecretStore;

use super::require_pipelines;
use crate::cluster;
use crate::config::{self, Diagnostic, Loaded, may_route, stored_secrets};
use crate::terminal::{print, print_stderr, table};

pub(crate) fn run(loaded: Result<Loaded, Vec<Diagnostic>>, json: bool) -> Result<()> {
    let Loaded { worker, pipelines } = require_pipelines(loaded)?;
    let mut all = Vec::new();
    for file in &pipelines {
        let pipeline = &file.pipeline;
        all.extend(pipeline.source.needs().into_iter().chain(pipeline.store.needs()));
        all.extend(pipeline.transforms.iter().flat_map(|step| step.transform.needs()));
        match &pipeline.sink {
            AnySink::Separate(sink) => all.extend(sink.needs()),
            _ if config::is_kafka(&file.tree["sink"])
                && file.tree["transforms"]
                    .as_array()
                    .is_some_and(|steps| steps.iter().any(may_route)) =>
            {
                print_stderr(
                    "warning",
                    format_args!(
                        "the topics that the transforms of {} name need the same resources as the sink's own topic",
                        pipeline.name
                    ),
                );
            }
            _ => {}
        }
    }
    if let Some(keys) = worker.cluster_kafka() {
        let uses = cluster::kafka_uses(
            &worker,
            pipelines.iter().map(|file| (&*file.pipeline.name, file.pipeline.tasks)),
        );
        all.extend(
            config::connect(keys).map_err(Error::reject)?.needs(&uses, worker.create_topics),
        );
    }
    let trees = pipelines.iter().map(|file| &file.tree).chain([worker.tree()]);
    all.extend(stored_secrets::named_in(trees).iter().flat_map(|(store, id)| store.needs(id)));
    for (name, id) in worker.api.allowed_secrets.iter().filter_map(|each| each.split_once(':')) {
        let stores = [SecretStore::SecretsManager, SecretStore::ParameterStore].into_iter();
        all.extend(stores.filter(|store| store.name() == name).flat_map(|store| store.needs(id)));
    }
    let needs = merged(all);
    if needs
        .iter()
        .any(|need| need.name.contains("unread-secret") || need.place.contains("unread-secret"))
    {
        print_stderr(
            "note",
            "`unread-secret` stands for the value of a secret, which this command does not read",
        );
    }
    if needs.iter().any(|need| {
        need.kind == NeedKind::Iam
            && !need.details[0].starts_with("kafka")
            && !need.details[0].starts_with("sts")
    }) {
        print_stderr(
            "note",
            "a stream, a bucket or a secret that is encrypted with your own key also needs kms:Decrypt on that key, and kms:GenerateDataKey to write",
        );
    }
    if json {
        print(as_json(&needs))
    } else {
        print(as_text(&needs).join("\n\n"))
    }
    Ok(())
}

/// Merges the needs that refer to the same resource.
fn merged(needs: Vec<Need>) -> Vec<Need> {
    let mut all = BTreeMap::<_, BTreeSet<_>>::new();
    for Need { kind, place, name, details, .. } in needs {
        all.entry((kind, place, name)).or_default().extend(details);
    }
    let need = |((kind, place, name), details): ((_, String, String), BTreeSet<String>)| {
        Need::new(kind, name, &Vec::from_iter(details)).at(place)
    };
    all.into_iter()
        .map(need)
        .filter(|need| need.kind != NeedKind::Iam || !need.details.is_empty())
        .collect()
}

fn acl_resource(need: &Need) -> Option<&'static str> {
    match need.kind {
        NeedKind::TopicAcl => Some("Topic"),
        NeedKind::GroupAcl => Some("Group"),
        NeedKind::TransactionalIdAcl => Some("TransactionalId"),
        _ => None,
    }
}

/// The IAM policy for each role. Resources with the same actions share a statement.
fn policies(needs: &[Need]) -> BTreeMap<&str, Value> {
    let mut roles = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for need in needs.iter().filter(|need| need.kind == NeedKind::Iam) {
        roles.entry(&*need.place).or_default().entry(&need.details).or_default().push(&need.name);
    }
    let statement = |(actions, resources)| json!({ "Effect": "Allow", "Action": actions, "Resource": resources });
    let policy = |statements: BTreeMap<_, _>| json!({ "Version": "2012-10-17", "Statement": Value::from_iter(statements.into_iter().map(statement)) });
    roles.into_iter().map(|(role, statements)| (role, policy(statements))).collect()
}

fn as_json(needs: &[Need]) -> Value {
    let of = |kind| needs.iter().filter(move |need| need.kind == kind);
    let topics = of(NeedKind::Topic).map(|need| {
        let settings: Value =
            need.details.iter().filter_map(|setting| setting.split_once('=')).collect();
        json!({ "brokers": need.place, "name": need.name, "settings": settings })
    });
    let acls = needs.iter().filter_map(|need| {
        let prefix = need.name.strip_suffix('*').filter(|prefix| !prefix.is_empty());
        Some(json!({
            "brokers": need.place,
            "resource_type": acl_resource(need)?,
            "name": prefix.unwrap_or(&need.name),
            "pattern_type": if prefix.is_some() { "prefixed" } else { "literal" },
            "operations": need.details,
        }))
    });
    let policies = policies(needs).into_iter().map(
        |(role, policy)| json!({ "role": (!role.is_empty()).then_some(role), "policy": policy }),
    );
    let other =
        of(NeedKind::Other).map(|need| json!({ "what": need.name, "rights": need.details }));
    json!({ "topics": Value::from_iter(topics), "acls": Value::from_iter(acls), "iam": Value::from_iter(policies), "other": Value::from_iter(other) })
}

fn as_text(needs: &[Need]) -> Vec<String> {
    let mut sections = BTreeMap::<_, Vec<_>>::new();
    for need in needs {
        let (name, list) = (need.name.clone(), need.details.join(", "));
        let (title, row) = match (need.kind, acl_resource(need)) {
            (NeedKind::Iam, _) => continue,
            (NeedKind::Topic, _) => ((0, format!("Topics at {}", need.place)), vec![name, list]),
            (_, Some(resource)) => (
                (1, format!("ACLs at {} (a trailing * means a prefix)", need.place)),
                vec![resource.into(), name, list],
            ),
            _ => ((2, "Other rights".into()), vec![name, list]),
        };
        sections.entry(title).or_default().push([vec![String::new()], row].concat());
    }
    let tables = sections.iter().map(|((_, title), rows)| format!("{title}:\n{}", table(rows)));
    let policies = policies(needs).into_iter().map(|(role, policy)| {
        format!("IAM policy for {}:\n{policy:#}", if role.is_empty() { "the worker" } else { role })
    });
    tables.chain(policies).collect()
}
