//! The process and the groups of a caller, which the kernel takes from the current task.

use wappa::{Caller, Process, host::Witness};

use crate::abi;

unsafe extern "C" {
    safe fn wappa_caller_process(process: &mut abi::Process);
    safe fn wappa_caller_has_group(gid: u32) -> bool;
}

pub struct Current;

impl Witness for Current {
    fn process(&self, _: Caller) -> Process {
        let mut it = abi::Process { started: 0, seen_ns: 0, name: [0; _], pid: 0 };
        wappa_caller_process(&mut it);
        Process::new(it.pid, it.started, it.name, it.seen_ns)
    }

    fn has_group(&self, _: Caller, gid: u32) -> bool {
        wappa_caller_has_group(gid)
    }
}
