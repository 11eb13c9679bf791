//! wappafs under the provenance layer. Any wappafs volume can be mounted with it, or upgraded to it.

#![no_std]
#![forbid(unsafe_code)]

use wappa::{Declaration, Layered};
use wappa_provenance::Provenance;
use wappafs::WappaFs;

/// The declaration.
pub static FILE_SYSTEM: Declaration =
    Declaration::new::<Layered<Provenance<WappaFs>>>("wappafs-prov", env!("CARGO_PKG_VERSION"))
        .on_device()
        .with_options(&["commit", "data", "norecovery", wappa_provenance::LIMIT_OPTION]);
