//! Direct calls to librdkafka's C API, for features that the `rdkafka` crate lacks.
//!
//! These include admin calls that keep the broker's error message, group members, the client's own
//! permissions, and headers whose names are not UTF-8.

#![allow(unsafe_code)]

pub(crate) mod cluster;
pub(crate) mod fetching;
pub(crate) mod socket;
pub(crate) mod topics;

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::time::Duration;

use rdkafka::bindings as c;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr::{RD_KAFKA_RESP_ERR__NOENT, RD_KAFKA_RESP_ERR_NO_ERROR};

use crate::client::AnyClient;

/// The longest timeout that librdkafka accepts for an admin request.
const AN_HOUR_MS: i32 = 3_600_000;

/// Changes a setting of a running client. `name` must be a property that librdkafka stores as an `int`.
pub(crate) fn set_number(client: &impl AnyClient, name: &CStr, value: &CStr) {
    let mut error = [0; 256];
    // SAFETY: the configuration lives as long as the client. librdkafka does not promise that it
    // can be changed at this point. For an `int` the change is one aligned store that frees nothing,
    // so a broker's thread reads either the old value or the new one, and both are valid.
    unsafe {
        let configuration = c::rd_kafka_conf(client.base().native_ptr()).cast_mut();
        let (name, value) = (name.as_ptr(), value.as_ptr());
        c::rd_kafka_conf_set(configuration, name, value, error.as_mut_ptr(), error.len());
    }
}

/// Why an admin call failed.
#[derive(Debug)]
pub(crate) struct AdminError {
    /// The error code.
    pub code: Code,
    /// The error message from the broker or from librdkafka.
    pub message: Option<String>,
}

impl From<Code> for AdminError {
    fn from(code: Code) -> Self {
        Self { code, message: None }
    }
}

impl From<AdminError> for KafkaError {
    fn from(error: AdminError) -> Self {
        Self::AdminOp(error.code)
    }
}

/// The result of an admin call.
pub(crate) type AdminResult<T> = Result<T, AdminError>;

/// Sends the admin request that `send` builds, blocks until the response, and parses it with
/// `read`.
fn send_request<T>(
    client: &impl AnyClient,
    timeout: Duration,
    send: impl FnOnce(*mut c::rd_kafka_t, *mut c::rd_kafka_AdminOptions_t, *mut c::rd_kafka_queue_t),
    read: unsafe fn(*mut c::rd_kafka_event_t) -> AdminResult<T>,
) -> AdminResult<T> {
    let (client, millis) = (client.base().native_ptr(), timeout.as_millis() as i32);
    // SAFETY: the client outlives the call. Each object is destroyed once, and the event only
    // after `read` has copied from it.
    unsafe {
        let queue = c::rd_kafka_queue_new(client);
        let options =
            c::rd_kafka_AdminOptions_new(client, c::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY);
        c::rd_kafka_AdminOptions_set_request_timeout(options, millis, ptr::null_mut(), 0);
        c::rd_kafka_AdminOptions_set_operation_timeout(options, millis, ptr::null_mut(), 0);
        send(client, options, queue);
        let event = c::rd_kafka_queue_poll(queue, 2 * millis);
        let mut response = Err(Code::OperationTimedOut.into());
        if !event.is_null() {
            response = match c::rd_kafka_event_error(event) {
                RD_KAFKA_RESP_ERR_NO_ERROR => read(event),
                error => Err(Code::from(error).into()),
            };
            c::rd_kafka_event_destroy(event);
        }
        c::rd_kafka_AdminOptions_destroy(options);
        c::rd_kafka_queue_destroy(queue);
        response
    }
}

/// # Safety
///
/// `error` is null or alive.
unsafe fn check(error: *const c::rd_kafka_error_t) -> AdminResult<()> {
    // SAFETY: `error` is null or alive, and the function accepts null.
    match unsafe { c::rd_kafka_error_code(error) } {
        RD_KAFKA_RESP_ERR_NO_ERROR => Ok(()),
        code => Err(Code::from(code).into()),
    }
}

/// # Safety
///
/// `first` is null, or points to `count` items that outlive the slice.
unsafe fn list<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: as the caller promises.
    if first.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

/// # Safety
///
/// `start` is null, or points to a live NUL-terminated string.
unsafe fn text(start: *const c_char) -> Option<String> {
    // SAFETY: as the caller promises.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_string_lossy().into_owned())
}

/// The description of a consumer group, which need not exist.
#[derive(Default)]
pub(crate) struct GroupDescription {
    /// Whether the group has members, under either consumer group protocol.
    pub has_members: bool,
    /// The operations that the client may perform on the group, if the broker reports them.
    pub permissions: Option<Vec<String>>,
}

/// Describes a consumer group, and waits for up to twice `timeout`. If this call times out, the
/// caller must drop the client.
pub(crate) fn describe_group(
    client: &impl AnyClient,
    group: &str,
    timeout: Duration,
) -> AdminResult<GroupDescription> {
    let group = CString::new(group).map_err(|_| Code::InvalidGroupId)?;
    // SAFETY: the request copies the name.
    let send = |client, options: *mut _, queue| unsafe {
        // librdkafka 2.16 aborts the process if it finds a group's coordinator after the request
        // has timed out. So the request gets the longest timeout, and only the wait for its
        // response ends early.
        c::rd_kafka_AdminOptions_set_request_timeout(options, AN_HOUR_MS, ptr::null_mut(), 0);
        c::rd_kafka_AdminOptions_set_include_authorized_operations(options, 1);
        c::rd_kafka_DescribeConsumerGroups(client, &mut group.as_ptr(), 1, options, queue);
    };
    send_request(client, timeout, send, group_in)
}

/// # Safety
///
/// `event` is a live response to DescribeConsumerGroups.
unsafe fn group_in(event: *mut c::rd_kafka_event_t) -> AdminResult<GroupDescription> {
    // SAFETY: all of these point into the event, and each list has `count` items.
    unsafe {
        let (result, mut count) = (c::rd_kafka_event_DescribeConsumerGroups_result(event), 0);
        let groups = c::rd_kafka_DescribeConsumerGroups_result_groups(result, &mut count);
        let Some(&group) = list(groups, count).first() else {
            return Ok(GroupDescription::default());
        };
        check(c::rd_kafka_ConsumerGroupDescription_error(group))?;
        let permissions =
            c::rd_kafka_ConsumerGroupDescription_authorized_operations(group, &mut count);
        Ok(GroupDescription {
            has_members: c::rd_kafka_ConsumerGroupDescription_member_count(group) > 0,
            permissions: operation_names(permissions, count),
        })
    }
}

/// Returns the names of ACL operations. They match those of Kafka's tools, except for case and `_`.
///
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

/// Returns the name and value of each header in order, or `None` if librdkafka cannot parse them.
/// Unlike `rdkafka`'s accessors, this function accepts names that are not UTF-8.
pub fn message_headers<'a>(message: &'a BorrowedMessage<'_>) -> Option<Vec<RawHeader<'a>>> {
    let (mut all, mut found) = (ptr::null_mut(), Vec::new());
    // SAFETY: the message owns the names and values, and the slices borrow from the message.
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
