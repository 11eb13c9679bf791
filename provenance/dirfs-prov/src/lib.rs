//! A backing directory under the provenance layer. The record lies in a hidden file in it.

#![no_std]
#![forbid(unsafe_code)]

use wappa::{Declaration, Directory, Layered};
use wappa_provenance::Provenance;
use wappa_sidecar::Sidecar;

type Stack = Layered<Provenance<Layered<Sidecar<Directory>>>>;

/// The declaration.
pub static FILE_SYSTEM: Declaration =
    Declaration::new::<Stack>("dirfs-prov", env!("CARGO_PKG_VERSION"))
        .on_directory()
        .with_options(&[wappa_provenance::LIMIT_OPTION]);
