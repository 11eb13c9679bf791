//! How much work the workloads do.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scale {
    /// For an emulated guest.
    Small,
    /// For a loop device.
    Medium,
    /// For a loop device and fast subjects.
    Large,
    /// For a real disk of at least 32 GiB.
    Full,
}

pub struct Sizes {
    pub device_bytes: u64,
    pub empty_files: u64,
    /// In the directory during upgrades.
    pub idle_files: u64,
    pub small_files: u64,
    pub appends: u64,
    pub large_file_bytes: u64,
    /// Small enough that the kernel does not start writing it back.
    pub unsynced_bytes: u64,
    pub direct_reads: u64,
    /// How often a pass over cached things is made, to fill enough time.
    pub passes: u64,
    /// Of varmail. The other mixes have a multiple.
    pub cycles: u64,
    pub served_files: u64,
    /// Their mean size.
    pub served_file_bytes: u64,
    /// In all the threads' files together.
    pub transfer_bytes: u64,
    pub many_threads: u64,
    /// To a database.
    pub requests: u64,
    /// In a bucket's listing.
    pub keys: u64,
    pub crashes: u64,
    /// Of a load for the direct host's manager.
    pub load_seconds: u64,
    /// A pattern for tar.
    pub source_part: &'static str,
}

const MEDIUM: Sizes = Sizes {
    device_bytes: 2 << 30,
    empty_files: 5000,
    idle_files: 400_000,
    small_files: 4000,
    appends: 1000,
    large_file_bytes: 512 << 20,
    unsynced_bytes: 128 << 20,
    direct_reads: 10_000,
    passes: 5,
    cycles: 1600,
    served_files: 10_000,
    served_file_bytes: 16 << 10,
    transfer_bytes: 64 << 20,
    many_threads: 8,
    requests: 50_000,
    keys: 100_000,
    crashes: 100,
    load_seconds: 6,
    source_part: "*/fs",
};

impl Scale {
    pub fn sizes(self) -> &'static Sizes {
        match self {
            Self::Small => &Sizes {
                device_bytes: 512 << 20,
                empty_files: 4000,
                idle_files: 4000,
                small_files: 500,
                appends: 500,
                large_file_bytes: 16 << 20,
                unsynced_bytes: 8 << 20,
                direct_reads: 2000,
                passes: 2,
                cycles: 160,
                served_files: 500,
                served_file_bytes: 16 << 10,
                transfer_bytes: 4 << 20,
                many_threads: 4,
                requests: 2000,
                keys: 2500,
                crashes: 5,
                load_seconds: 1,
                source_part: "*/arch/riscv",
            },
            Self::Medium => &MEDIUM,
            Self::Large => &Sizes {
                empty_files: 100_000,
                small_files: 20_000,
                appends: 3000,
                direct_reads: 50_000,
                cycles: 4800,
                requests: 250_000,
                ..MEDIUM
            },
            Self::Full => &Sizes {
                device_bytes: 32 << 30,
                empty_files: 800_000,
                idle_files: 400_000,
                small_files: 100_000,
                appends: 10_000,
                large_file_bytes: 4 << 30,
                unsynced_bytes: 512 << 20,
                direct_reads: 100_000,
                passes: 2,
                cycles: 32_000,
                served_files: 10_000,
                served_file_bytes: 128 << 10,
                transfer_bytes: 4 << 30,
                many_threads: 40,
                requests: 1_000_000,
                keys: 100_000,
                crashes: 300,
                load_seconds: 12,
                source_part: "*",
            },
        }
    }
}
