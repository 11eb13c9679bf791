//! Making one recorded call again, and judging its result.
//!
//! Where blocks are placed depends on when checkpoints ran, which a trace does not say. So results
//! are compared without addresses, lengths of runs and counts of blocks.

use std::fmt::Debug;
use std::mem::discriminant;

use wappa::op::{ContextRecord, Op, Reply};
use wappa::{Context, FileSystem, Mapping, Result, Span};

const MAX_SHOWN_CHARACTERS: usize = 400;

pub struct Call<'a> {
    pub context: ContextRecord<'a>,
    pub op: Op<'a>,
    /// `None` if it never returned.
    pub result: Option<Result<Reply>>,
}

impl Call<'_> {
    /// Returns the new result, if it differs. The trace of a mount with a key has zeros for data.
    pub fn repeat(&self, fs: &dyn FileSystem, has_key: bool) -> Option<Result<Reply>> {
        let (mut result, _) = self.context.replay(&drop, |cx| self.apply(fs, cx));
        if let (true, Op::Read { .. }, Ok(Reply::Bytes(data))) = (has_key, &self.op, &mut result) {
            data.fill(0);
        }
        Some(result).filter(|new| self.result.as_ref().is_some_and(|old| !self.agree(old, new)))
    }

    /// The calls that follow rely on as much space as this one was given, in however many runs.
    fn apply(&self, fs: &dyn FileSystem, cx: &Context) -> Result<Reply> {
        let result = self.op.apply(fs, cx)?;
        if let (Op::Reserve { ino, span } | Op::Allocate { ino, span }, Reply::Mapping(new)) =
            (&self.op, &result)
            && let Some(Ok(Reply::Mapping(old))) = &self.result
        {
            let (mut offset, end) = (new.span.end(), old.span.end().min(span.end()));
            while offset < end {
                let rest = Span::new(offset, end - offset);
                let more = match self.op {
                    Op::Reserve { .. } => fs.reserve(cx, *ino, rest)?,
                    _ => fs.allocate(cx, *ino, rest)?,
                };
                offset = more.span.end().max(offset + 1);
            }
        }
        Ok(result)
    }

    fn agree(&self, old: &Result<Reply>, new: &Result<Reply>) -> bool {
        let (Ok(old), Ok(new)) = (old, new) else { return old == new };
        let kind = |mapping: &Mapping| discriminant(&mapping.extent);
        match (&self.op, old.clone(), new.clone()) {
            (Op::Map { .. }, Reply::Mapping(old), Reply::Mapping(new)) => kind(&old) == kind(&new),
            (_, Reply::Mapping(_), Reply::Mapping(_)) => true,
            (Op::Statfs | Op::Trim { .. }, ..) => true,
            // What an ioctl tells may depend on the file system's workers.
            (_, Reply::Ioctl((old, _)), Reply::Ioctl((new, _))) => old == new,
            (_, Reply::Attr(mut old), Reply::Attr(new)) => {
                old.allocated = new.allocated;
                old == new
            }
            (_, old, new) => old == new,
        }
    }
}

/// The start of a value's debug form, which may go on for megabytes.
pub fn abbreviated(value: &dyn Debug) -> String {
    let mut text = format!("{value:?}");
    if let Some((end, _)) = text.char_indices().nth(MAX_SHOWN_CHARACTERS) {
        text.replace_range(end.., "…");
    }
    text
}

/// A result, for people.
pub fn shown(result: &Result<Reply>) -> String {
    match result {
        Ok(Reply::Done(())) => "done".into(),
        Ok(reply) => abbreviated(reply),
        Err(errno) => format!("{errno:?}"),
    }
}
