//! Checks the files' contents against their checksums.

use alloc::{format, string::String, vec::Vec};

use wappa::{Check, Context, Ino, Result, Span};

use crate::data::touched;
use crate::volume::Volume;

impl Volume {
    /// Scrubs the whole volume.
    pub(super) fn damaged_data(&self, cx: &Context, how: &Check) -> Result<Vec<(Ino, Span)>> {
        let usage = self.store.usage();
        let used_bytes = (usage.total - usage.free) * crate::format::BLOCK_BYTES;
        let mut all = self.scrub_step(cx, 0)?;
        while let Some(position) = all.next {
            all.add(self.scrub_step(cx, position)?);
            how.progress.inspect(|progress| progress(all.bytes.min(used_bytes), used_bytes));
        }
        Ok(all.damaged)
    }

    pub(super) fn describe_damage(&self, ino: Ino, span: Span) -> String {
        let (file, last) = (self.describe_file(ino), span.end() - 1);
        format!("{file} is damaged in bytes {} to {last}", span.offset)
    }

    /// Makes damaged blocks readable, with whatever they hold.
    pub(super) fn accept_damage(&self, cx: &Context, ino: Ino, span: Span) -> Result<()> {
        self.drop_checksums(cx, ino, touched(span))?;
        self.renew_checksums(cx, ino, touched(span)).map(drop)
    }
}
