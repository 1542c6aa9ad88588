//! Installs the socket callback that applies the rate limit to each connection of a client.

use std::ffi::{CString, c_int, c_void};

use rdkafka::bindings as c;
use rdkafka::client::Client;
use socket2::Socket;

use crate::client::callbacks::Callbacks;

/// Adds `brokers` to a client that was created without any, and rate-limits its connections to
/// them.
///
/// The `rdkafka` crate cannot set a socket callback before the client is created.
pub(crate) fn connect(client: &Client<Callbacks>, brokers: &str) {
    let brokers = CString::new(brokers).unwrap_or_default();
    // SAFETY: the client and its configuration are alive. Only a thread that connects to a broker
    // reads the callback, and no such thread exists before the brokers are added.
    unsafe {
        let configuration = c::rd_kafka_conf(client.native_ptr()).cast_mut();
        c::rd_kafka_conf_set_socket_cb(configuration, Some(open_socket));
        c::rd_kafka_brokers_add(client.native_ptr(), brokers.as_ptr());
    }
}

/// Runs on the thread that librdkafka keeps for one broker, with no lock held.
///
/// # Safety
///
/// `callbacks` is the context of a client that is alive.
unsafe extern "C" fn open_socket(
    domain: c_int,
    kind: c_int,
    protocol: c_int,
    callbacks: *mut c_void,
) -> c_int {
    use std::os::fd::IntoRawFd;

    // SAFETY: the Rust client registers its context as the opaque pointer, and drops the context
    // only after the client's threads have ended.
    if let Some(permit) = &unsafe { &*callbacks.cast::<Callbacks>() }.permit {
        permit.wait();
    }
    // After a failure, librdkafka reads the cause from `errno`.
    Socket::new(domain.into(), kind.into(), Some(protocol.into())).map_or(-1, Socket::into_raw_fd)
}
