//! Queries on the provenance record of a mount: which inputs and programs made a file, and what a
//! file has affected.
//!
//! ```no_run
//! let record = wappa_prov::Record::read("mnt/report.pdf")?;
//! let mut history = record.history();
//! for path in history.why("mnt/report.pdf")?.files() {
//!     println!("{}", path.display());
//! }
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! `docs/guides/provenance.md` says what depends on what, and who may see it.

mod changes;
mod control;
mod graph;
mod hidden;
mod history;
mod lineage;
mod log;
mod moves;
mod paths;
mod record;
mod runs;

pub use changes::{Change, Cursor};
pub use history::History;
pub use lineage::{Gap, Lineage, Moment, Node, Standing, Subject, Version};
pub use log::{Actor, Deed, Entry, Log};
pub use moves::Move;
pub use record::Record;
pub use runs::{Command, Run, RunId, Stream};

/// What only the tracker and the `wappa` command need. It may change in any release.
#[doc(hidden)]
pub mod tracker {
    pub use crate::control::{Control, TrackerRequest, ask_tracker, tracker_socket};
}
