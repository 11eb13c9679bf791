//! The store's kinds of number, each with a type of its own so that they cannot be mixed up.
//!
//! Each is eight little-endian bytes, so that it can be a field of an on-disk structure. In a
//! handover it is a plain `u64`, as it is in the public API.

use core::fmt;
use core::hash::{Hash, Hasher};
use core::ops::Add;

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[serde(from = "u64", into = "u64")]
        #[repr(transparent)]
        pub(crate) struct $name(U64);

        impl $name {
            #[inline]
            pub const fn new(number: u64) -> $name {
                $name(U64::new(number))
            }

            #[inline]
            pub const fn get(self) -> u64 {
                self.0.get()
            }
        }

        impl From<u64> for $name {
            fn from(number: u64) -> $name {
                $name::new(number)
            }
        }

        impl From<$name> for u64 {
            fn from(number: $name) -> u64 {
                number.get()
            }
        }

        impl Add<u64> for $name {
            type Output = $name;

            #[inline]
            fn add(self, count: u64) -> $name {
                $name::new(self.get() + count)
            }
        }

        /// A derived hash would treat the bytes as a slice, and take twice as long.
        impl Hash for $name {
            #[inline]
            fn hash<H: Hasher>(&self, hasher: &mut H) {
                hasher.write_u64(self.get());
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.get().fmt(f)
            }
        }
    };
}

number! {
    /// A block of the device.
    BlockNumber
}

number! {
    /// A durable transaction's place in the order of all, since the volume was formatted.
    TransactionNumber
}

number! {
    /// Counts the versions of the superblock. Each checkpoint makes one, and so do growing and tuning.
    Generation
}
