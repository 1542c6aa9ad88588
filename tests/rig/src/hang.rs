//! Stops single threads of a process, as a deadlock would. Linux only.

use std::fs;
use std::sync::mpsc;

use crate::Process;

/// The threads resume when this guard is dropped. Drop it before their process ends.
pub struct Hang {
    _release: mpsc::Sender<()>,
}

impl Process {
    /// Stops the main thread of the Kafka client that each thread named `owner` was started with.
    pub fn hang_kafka_clients(&self, owner: &str) -> Hang {
        let (mut newest, mut victims) = (None, Vec::new());
        // Threads are listed in the order in which they started.
        for thread in fs::read_dir(format!("/proc/{}/task", self.id())).unwrap().flatten() {
            match fs::read_to_string(thread.path().join("comm")).unwrap_or_default().trim_end() {
                "rdk:main" => newest = thread.file_name().to_string_lossy().parse().ok(),
                name if name == owner => victims.push(newest.take().unwrap()),
                _ => {}
            }
        }
        assert!(!victims.is_empty(), "no thread is named {owner}");
        Hang::of(victims)
    }

    /// Stops each thread with this name.
    pub fn hang_threads(&self, name: &str) -> Hang {
        let mut victims = Vec::new();
        for thread in fs::read_dir(format!("/proc/{}/task", self.id())).unwrap().flatten() {
            if fs::read_to_string(thread.path().join("comm")).unwrap_or_default().trim_end() == name
            {
                victims.push(thread.file_name().to_string_lossy().parse().unwrap());
            }
        }
        assert!(!victims.is_empty(), "no thread is named {name}");
        Hang::of(victims)
    }
}

impl Hang {
    fn of(victims: Vec<libc::pid_t>) -> Self {
        let ((stopped, has_stopped), (release, released)) = (mpsc::channel(), mpsc::channel());
        // The threads stay stopped as long as this tracing thread lives.
        std::thread::spawn(move || {
            victims.into_iter().for_each(stop);
            stopped.send(()).unwrap();
            let _ = released.recv();
        });
        has_stopped.recv().unwrap();
        Self { _release: release }
    }
}

#[allow(unsafe_code)]
fn stop(thread: libc::pid_t) {
    for request in [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT] {
        // SAFETY: Neither request reads or writes memory.
        let result = unsafe { libc::ptrace(request, thread, 0_usize, 0_usize) };
        assert_eq!(result, 0, "ptrace: {}", std::io::Error::last_os_error());
    }
}
