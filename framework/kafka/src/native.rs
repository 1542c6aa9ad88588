//! What the Rust client lacks: topics' ids, groups' members, our own rights, and headers whose names are not UTF-8.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::time::Duration;

use rdkafka::bindings as c;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr::{RD_KAFKA_RESP_ERR__NOENT, RD_KAFKA_RESP_ERR_NO_ERROR};

use crate::{AnyClient, Consumer};

/// Sends the admin request that `send` makes, blocks, and gives the answer to `read`.
fn ask<T>(
    client: &Consumer,
    timeout: Duration,
    send: impl FnOnce(*mut c::rd_kafka_t, *mut c::rd_kafka_AdminOptions_t, *mut c::rd_kafka_queue_t),
    read: unsafe fn(*mut c::rd_kafka_event_t) -> Result<T, Code>,
) -> KafkaResult<T> {
    let (client, millis) = (client.base().native_ptr(), timeout.as_millis() as i32);
    // SAFETY: the client outlives the call. Each object is destroyed once, and the event only
    // after `read` has copied from it.
    unsafe {
        let queue = c::rd_kafka_queue_new(client);
        let options =
            c::rd_kafka_AdminOptions_new(client, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY);
        c::rd_kafka_AdminOptions_set_request_timeout(options, millis, ptr::null_mut(), 0);
        send(client, options, queue);
        let event = c::rd_kafka_queue_poll(queue, 2 * millis);
        let mut answer = Err(Code::OperationTimedOut);
        if !event.is_null() {
            answer = match c::rd_kafka_event_error(event) {
                RD_KAFKA_RESP_ERR_NO_ERROR => read(event),
                error => Err(error.into()),
            };
            c::rd_kafka_event_destroy(event);
        }
        c::rd_kafka_AdminOptions_destroy(options);
        c::rd_kafka_queue_destroy(queue);
        answer.map_err(KafkaError::AdminOp)
    }
}

/// # Safety
///
/// `error` is null or alive.
unsafe fn check(error: *const c::rd_kafka_error_t) -> Result<(), Code> {
    // SAFETY: the function takes null.
    match unsafe { c::rd_kafka_error_code(error) } {
        RD_KAFKA_RESP_ERR_NO_ERROR => Ok(()),
        code => Err(code.into()),
    }
}

/// Whether the group has members, of either protocol.
pub fn has_members(client: &Consumer, group: &str, timeout: Duration) -> KafkaResult<bool> {
    let group = CString::new(group)?;
    // SAFETY: the request copies the name.
    let send = |client, options: *mut _, queue| unsafe {
        c::rd_kafka_DescribeConsumerGroups(client, &mut group.as_ptr(), 1, options, queue);
    };
    ask(client, timeout, send, members_in)
}

/// # Safety
///
/// `event` is a live answer to DescribeConsumerGroups.
unsafe fn members_in(event: *mut c::rd_kafka_event_t) -> Result<bool, Code> {
    // SAFETY: all of these point into the event, and the list has `count` items.
    unsafe {
        let (result, mut count) = (c::rd_kafka_event_DescribeConsumerGroups_result(event), 0);
        let groups = c::rd_kafka_DescribeConsumerGroups_result_groups(result, &mut count);
        (0..count).map(|index| *groups.add(index)).try_fold(false, |any, group| {
            check(c::rd_kafka_ConsumerGroupDescription_error(group))?;
            Ok(any || c::rd_kafka_ConsumerGroupDescription_member_count(group) > 0)
        })
    }
}

/// The ids of `topics`, in their order, as Kafka's tools print them. Brokers before 2.8 have none.
pub fn topic_ids(
    client: &Consumer,
    topics: &[&str],
    broker: i32,
    timeout: Duration,
) -> KafkaResult<Vec<Option<String>>> {
    let names = topics.iter().map(|name| CString::new(*name)).collect::<Result<Vec<_>, _>>()?;
    let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: the collection copies the names, and the request the collection.
    let send = |client, options: *mut _, queue| unsafe {
        let wanted =
            c::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        // Left to itself, the client waits for a controller, which not every cluster names.
        c::rd_kafka_AdminOptions_set_broker(options, broker, ptr::null_mut(), 0);
        c::rd_kafka_DescribeTopics(client, wanted, options, queue);
        c::rd_kafka_TopicCollection_destroy(wanted);
    };
    ask(client, timeout, send, ids_in)
}

/// # Safety
///
/// `event` is a live answer to DescribeTopics.
unsafe fn ids_in(event: *mut c::rd_kafka_event_t) -> Result<Vec<Option<String>>, Code> {
    // SAFETY: all of these point into the event, and the list has `count` items.
    unsafe {
        let (result, mut count) = (c::rd_kafka_event_DescribeTopics_result(event), 0);
        let topics = c::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        let id = |index| {
            check(c::rd_kafka_TopicDescription_error(*topics.add(index)))?;
            let id = c::rd_kafka_TopicDescription_topic_id(*topics.add(index));
            let text = c::rd_kafka_Uuid_base64str(id).as_ref().map(|text| CStr::from_ptr(text));
            let text = text.map(|text| text.to_string_lossy().replace('+', "-").replace('/', "_"));
            Ok(text.filter(|text| text.contains(|c| c != 'A')))
        };
        (0..count).map(id).collect()
    }
}

/// The operations that we may do on a topic that exists, as Kafka's tools spell them but for
/// letter case and `_`. `None` if the broker does not say.
pub(crate) fn rights_on_topic(
    client: &Consumer,
    topic: &str,
    broker: i32,
    timeout: Duration,
) -> KafkaResult<Option<Vec<String>>> {
    let topic = CString::new(topic)?;
    // SAFETY: the collection copies the name, and the request the collection.
    let send = |client, options: *mut _, queue| unsafe {
        let wanted = c::rd_kafka_TopicCollection_of_topic_names(&mut topic.as_ptr(), 1);
        c::rd_kafka_AdminOptions_set_broker(options, broker, ptr::null_mut(), 0);
        c::rd_kafka_AdminOptions_set_include_authorized_operations(options, 1);
        c::rd_kafka_DescribeTopics(client, wanted, options, queue);
        c::rd_kafka_TopicCollection_destroy(wanted);
    };
    ask(client, timeout, send, topic_rights_in)
}

/// # Safety
///
/// `event` is a live answer to DescribeTopics.
unsafe fn topic_rights_in(event: *mut c::rd_kafka_event_t) -> Result<Option<Vec<String>>, Code> {
    // SAFETY: all of these point into the event, and each list has `count` items.
    unsafe {
        let (result, mut count) = (c::rd_kafka_event_DescribeTopics_result(event), 0);
        let topics = c::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        let Some(topic) = (count > 0).then(|| *topics) else { return Ok(None) };
        check(c::rd_kafka_TopicDescription_error(topic))?;
        let rights = c::rd_kafka_TopicDescription_authorized_operations(topic, &mut count);
        Ok(operation_names(rights, count))
    }
}

/// The same for a group, which need not exist.
pub(crate) fn rights_on_group(
    client: &Consumer,
    group: &str,
    timeout: Duration,
) -> KafkaResult<Option<Vec<String>>> {
    let group = CString::new(group)?;
    // SAFETY: the request copies the name.
    let send = |client, options: *mut _, queue| unsafe {
        c::rd_kafka_AdminOptions_set_include_authorized_operations(options, 1);
        c::rd_kafka_DescribeConsumerGroups(client, &mut group.as_ptr(), 1, options, queue);
    };
    ask(client, timeout, send, group_rights_in)
}

/// # Safety
///
/// `event` is a live answer to DescribeConsumerGroups.
unsafe fn group_rights_in(event: *mut c::rd_kafka_event_t) -> Result<Option<Vec<String>>, Code> {
    // SAFETY: all of these point into the event, and each list has `count` items.
    unsafe {
        let (result, mut count) = (c::rd_kafka_event_DescribeConsumerGroups_result(event), 0);
        let groups = c::rd_kafka_DescribeConsumerGroups_result_groups(result, &mut count);
        let Some(group) = (count > 0).then(|| *groups) else { return Ok(None) };
        check(c::rd_kafka_ConsumerGroupDescription_error(group))?;
        let rights = c::rd_kafka_ConsumerGroupDescription_authorized_operations(group, &mut count);
        Ok(operation_names(rights, count))
    }
}

/// # Safety
///
/// `all` is null, or a live list of `count` items.
unsafe fn operation_names(
    all: *const c::rd_kafka_AclOperation_t,
    count: usize,
) -> Option<Vec<String>> {
    // SAFETY: the index is within the list, and the name is static.
    let name = |index| unsafe { CStr::from_ptr(c::rd_kafka_AclOperation_name(*all.add(index))) };
    (!all.is_null()).then(|| (0..count).map(|index| name(index).to_string_lossy().into()).collect())
}

/// A header's name and value.
type RawHeader<'a> = (&'a [u8], Option<&'a [u8]>);

/// The message's headers in order, or `None` if librdkafka cannot read them.
pub fn headers<'a>(message: &'a BorrowedMessage<'_>) -> Option<Vec<RawHeader<'a>>> {
    let (mut all, mut found) = (ptr::null_mut(), Vec::new());
    // SAFETY: names and values belong to the message, whose lifetime the slices get.
    unsafe {
        match c::rd_kafka_message_headers(message.ptr(), &mut all) {
            RD_KAFKA_RESP_ERR_NO_ERROR => {}
            RD_KAFKA_RESP_ERR__NOENT => return Some(found),
            _ => return None,
        }
        let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
        while c::rd_kafka_header_get_all(all, found.len(), &mut name, &mut value, &mut size)
            == RD_KAFKA_RESP_ERR_NO_ERROR
        {
            let value = (!value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), size));
            found.push((CStr::from_ptr(name).to_bytes(), value));
        }
    }
    Some(found)
}
