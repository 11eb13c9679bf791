//! Clocks, randomness and the processor, in an ordinary process.

use rustix::time::{ClockId, clock_gettime};

fn clock_ns(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    crate::Timestamp::from_parts(time.tv_sec, time.tv_nsec as u32).0
}

pub(crate) fn monotonic_ns() -> u64 {
    clock_ns(ClockId::Monotonic) as u64
}

pub(crate) fn realtime_ns() -> i64 {
    clock_ns(ClockId::Realtime)
}

pub(crate) fn random() -> u64 {
    let mut bytes = [0; 8];
    loop {
        match rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()) {
            Ok(8) => return u64::from_ne_bytes(bytes),
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => panic!("the kernel gives no random numbers: {error}"),
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub(crate) fn has_crc_instruction() -> bool {
    std::is_x86_feature_detected!("sse4.2")
}

#[cfg(target_arch = "aarch64")]
pub(crate) fn has_crc_instruction() -> bool {
    std::arch::is_aarch64_feature_detected!("crc")
}
