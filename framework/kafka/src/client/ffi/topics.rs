//! Admin calls for topics. The versions in the `rdkafka` crate drop the broker's error message, and
//! make the client track every topic that it has looked up.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};
use std::ptr;
use std::time::Duration;

use rdkafka::bindings as c;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;

use super::{AdminError, AdminResult, check, list, operation_names, send_request, text};
use crate::client::AnyClient;

/// An existing topic, as [`Connection::describe_topics`](crate::Connection::describe_topics)
/// returns it.
pub struct TopicDescription {
    /// The number of partitions.
    pub partitions: usize,
    /// The number of replicas of the first partition.
    pub replicas: Option<usize>,
    /// The topic id, as Kafka's tools print it. Brokers before 2.8 have no topic ids.
    pub id: Option<String>,
    /// The operations that the client may perform on the topic, if they were requested and the
    /// broker reports them.
    pub(crate) permissions: Option<Vec<String>>,
}

/// One setting of a topic or a broker.
pub(crate) struct Setting {
    pub value: String,
    /// The value that applies if the topic does not override it, if the broker reports that value.
    pub default: Option<String>,
}

pub(crate) type Settings = BTreeMap<String, Setting>;

/// Describes each of `topics`, in their order.
pub(crate) fn describe(
    client: &impl AnyClient,
    topics: &[String],
    with_permissions: bool,
    broker: i32,
    timeout: Duration,
) -> AdminResult<Vec<AdminResult<TopicDescription>>> {
    let names = topics.iter().map(|name| c_text(name)).collect::<AdminResult<Vec<_>>>()?;
    let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: the collection copies the names, and the request copies the collection.
    let send = |client, options: *mut _, queue| unsafe {
        let wanted =
            c::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        // By default the client waits for a controller, and not every cluster reports one.
        c::rd_kafka_AdminOptions_set_broker(options, broker, ptr::null_mut(), 0);
        c::rd_kafka_AdminOptions_set_include_authorized_operations(
            options,
            with_permissions.into(),
        );
        c::rd_kafka_DescribeTopics(client, wanted, options, queue);
        c::rd_kafka_TopicCollection_destroy(wanted);
    };
    send_request(client, timeout, send, descriptions_in)
}

/// # Safety
///
/// `event` is a live response to DescribeTopics.
unsafe fn descriptions_in(
    event: *mut c::rd_kafka_event_t,
) -> AdminResult<Vec<AdminResult<TopicDescription>>> {
    // SAFETY: all of these point into the event, and each list has `count` items.
    unsafe {
        let (result, mut count) = (c::rd_kafka_event_DescribeTopics_result(event), 0);
        let topics = c::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        let describe = |&topic: &*const c::rd_kafka_TopicDescription_t| {
            check(c::rd_kafka_TopicDescription_error(topic))?;
            let mut count = 0;
            let partitions = c::rd_kafka_TopicDescription_partitions(topic, &mut count);
            let partitions = list(partitions, count);
            let replicas = partitions.first().map(|&first| {
                c::rd_kafka_TopicPartitionInfo_replicas(first, &mut count);
                count
            });
            let id = text(c::rd_kafka_Uuid_base64str(c::rd_kafka_TopicDescription_topic_id(topic)));
            let id = id.map(|id| id.replace('+', "-").replace('/', "_"));
            let permissions = c::rd_kafka_TopicDescription_authorized_operations(topic, &mut count);
            Ok(TopicDescription {
                partitions: partitions.len(),
                replicas,
                // An id of all zeros means that the topic has no id.
                id: id.filter(|id| id.contains(|digit| digit != 'A')),
                permissions: operation_names(permissions, count),
            })
        };
        Ok(list(topics, count).iter().map(describe).collect())
    }
}

/// The settings of each of `topics`, in their order.
pub(crate) fn topic_settings(
    client: &impl AnyClient,
    topics: &[String],
    broker: i32,
    timeout: Duration,
) -> AdminResult<Vec<AdminResult<Settings>>> {
    settings(client, c::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC, topics, broker, timeout)
}

/// The settings of a broker.
pub(crate) fn broker_settings(
    client: &impl AnyClient,
    broker: i32,
    timeout: Duration,
) -> AdminResult<Settings> {
    let kind = c::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_BROKER;
    let mut all = settings(client, kind, &[broker.to_string()], broker, timeout)?;
    all.pop().unwrap_or_else(|| Ok(Settings::new()))
}

fn settings(
    client: &impl AnyClient,
    kind: c::rd_kafka_ResourceType_t,
    names: &[String],
    broker: i32,
    timeout: Duration,
) -> AdminResult<Vec<AdminResult<Settings>>> {
    if names.iter().any(String::is_empty) {
        return Err(Code::InvalidArgument.into());
    }
    let names = names.iter().map(|name| c_text(name)).collect::<AdminResult<Vec<_>>>()?;
    // SAFETY: a name that is not empty yields a resource. Each resource copies its name, and the
    // request copies the resources.
    let send = |client, options: *mut _, queue| unsafe {
        let resource = |name: &CString| c::rd_kafka_ConfigResource_new(kind, name.as_ptr());
        let mut resources: Vec<_> = names.iter().map(resource).collect();
        c::rd_kafka_AdminOptions_set_broker(options, broker, ptr::null_mut(), 0);
        c::rd_kafka_DescribeConfigs(client, resources.as_mut_ptr(), names.len(), options, queue);
        c::rd_kafka_ConfigResource_destroy_array(resources.as_mut_ptr(), names.len());
    };
    send_request(client, timeout, send, settings_in)
}

/// # Safety
///
/// `event` is a live response to DescribeConfigs.
unsafe fn settings_in(event: *mut c::rd_kafka_event_t) -> AdminResult<Vec<AdminResult<Settings>>> {
    use c::rd_kafka_ConfigSource_t::RD_KAFKA_CONFIG_SOURCE_DYNAMIC_TOPIC_CONFIG as SET_ON_TOPIC;
    // SAFETY: all of these point into the event, and each list has `count` items.
    unsafe {
        let setting = |&entry: &*const c::rd_kafka_ConfigEntry_t| {
            // Synonyms are the entry's values at each config level, in order of precedence.
            let mut count = 0;
            let synonyms = c::rd_kafka_ConfigEntry_synonyms(entry, &mut count);
            let default = (std::iter::once(&entry).chain(list(synonyms, count)))
                .find(|&&level| c::rd_kafka_ConfigEntry_source(level) != SET_ON_TOPIC)
                .and_then(|&level| text(c::rd_kafka_ConfigEntry_value(level)));
            let value = text(c::rd_kafka_ConfigEntry_value(entry))?;
            Some((text(c::rd_kafka_ConfigEntry_name(entry))?, Setting { value, default }))
        };
        let settings = |&resource: &*const c::rd_kafka_ConfigResource_t| {
            check_code(c::rd_kafka_ConfigResource_error(resource))?;
            let mut count = 0;
            let entries = c::rd_kafka_ConfigResource_configs(resource, &mut count);
            Ok(list(entries, count).iter().filter_map(setting).collect())
        };
        let (result, mut count) = (c::rd_kafka_event_DescribeConfigs_result(event), 0);
        let resources = c::rd_kafka_DescribeConfigs_result_resources(result, &mut count);
        Ok(list(resources, count).iter().map(settings).collect())
    }
}

/// A request to create a topic.
#[derive(Clone)]
pub(crate) struct NewTopic {
    pub name: String,
    /// `None` for the brokers' default.
    pub partitions: Option<i32>,
    /// `None` for the brokers' default.
    pub replicas: Option<i32>,
    pub config: BTreeMap<String, String>,
    /// Whether the cluster only validates the request, without creating the topic.
    pub is_dry_run: bool,
}

pub(crate) fn create(
    client: &impl AnyClient,
    topic: &NewTopic,
    timeout: Duration,
) -> AdminResult<()> {
    let pair = |(name, value): (&String, &String)| Ok((c_text(name)?, c_text(value)?));
    let config = topic.config.iter().map(pair).collect::<AdminResult<Vec<_>>>()?;
    let name = c_text(&topic.name)?;
    let (partitions, replicas) = (topic.partitions.unwrap_or(-1), topic.replicas.unwrap_or(-1));
    let mut cause: [c_char; 256] = [0; 256];
    // SAFETY: the name is copied. The error text is NUL-terminated and stays within its buffer.
    let mut new = unsafe {
        c::rd_kafka_NewTopic_new(name.as_ptr(), partitions, replicas, cause.as_mut_ptr(), 256)
    };
    if new.is_null() {
        // SAFETY: the buffer is NUL-terminated.
        let message = unsafe { text(cause.as_ptr()) };
        return Err(AdminError { code: Code::InvalidConfig, message });
    }
    // SAFETY: the topic copies each setting, and the request copies the topic, which is destroyed once.
    let send = |client, options: *mut _, queue| unsafe {
        for (name, value) in &config {
            c::rd_kafka_NewTopic_set_config(new, name.as_ptr(), value.as_ptr());
        }
        let is_dry_run = topic.is_dry_run.into();
        c::rd_kafka_AdminOptions_set_validate_only(options, is_dry_run, ptr::null_mut(), 0);
        c::rd_kafka_CreateTopics(client, &mut new, 1, options, queue);
        c::rd_kafka_NewTopic_destroy(new);
    };
    send_request(client, timeout, send, creation_in)
}

/// # Safety
///
/// `event` is a live response to CreateTopics.
unsafe fn creation_in(event: *mut c::rd_kafka_event_t) -> AdminResult<()> {
    // SAFETY: these point into the event, and the list has `count` items.
    unsafe {
        let (result, mut count) = (c::rd_kafka_event_CreateTopics_result(event), 0);
        let topics = c::rd_kafka_CreateTopics_result_topics(result, &mut count);
        check_results(list(topics, count))
    }
}

/// Raises the number of a topic's partitions to `total`.
pub(crate) fn add_partitions(
    client: &impl AnyClient,
    topic: &str,
    total: usize,
    timeout: Duration,
) -> AdminResult<()> {
    let name = c_text(topic)?;
    // SAFETY: the name is copied, and no error text is requested.
    let mut new =
        unsafe { c::rd_kafka_NewPartitions_new(name.as_ptr(), total, ptr::null_mut(), 0) };
    if new.is_null() {
        return Err(Code::InvalidArgument.into());
    }
    // SAFETY: the request copies the object, which is destroyed once.
    let send = |client, options: *mut _, queue| unsafe {
        c::rd_kafka_CreatePartitions(client, &mut new, 1, options, queue);
        c::rd_kafka_NewPartitions_destroy(new);
    };
    send_request(client, timeout, send, addition_in)
}

/// # Safety
///
/// `event` is a live response to CreatePartitions.
unsafe fn addition_in(event: *mut c::rd_kafka_event_t) -> AdminResult<()> {
    // SAFETY: these point into the event, and the list has `count` items.
    unsafe {
        let (result, mut count) = (c::rd_kafka_event_CreatePartitions_result(event), 0);
        let topics = c::rd_kafka_CreatePartitions_result_topics(result, &mut count);
        check_results(list(topics, count))
    }
}

/// # Safety
///
/// Each of `results` is alive.
unsafe fn check_results(results: &[*const c::rd_kafka_topic_result_t]) -> AdminResult<()> {
    // SAFETY: the result is alive, and its error text is null or NUL-terminated.
    results.iter().try_for_each(|&result| unsafe {
        let message = text(c::rd_kafka_topic_result_error_string(result));
        check_code(c::rd_kafka_topic_result_error(result))
            .map_err(|bare| AdminError { message, ..bare })
    })
}

fn check_code(code: c::rd_kafka_resp_err_t) -> AdminResult<()> {
    if code == RD_KAFKA_RESP_ERR_NO_ERROR { Ok(()) } else { Err(Code::from(code).into()) }
}

fn c_text(text: &str) -> AdminResult<CString> {
    let message = Some("a name or a value contains a NUL character".to_owned());
    CString::new(text).map_err(|_| AdminError { code: Code::InvalidConfig, message })
}
