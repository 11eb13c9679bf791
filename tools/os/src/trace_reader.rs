//! Reading a trace, which may be damaged or cut short.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use wappa::op::trace::{Entry, FRAME_BYTES, MAGIC};

/// Reads the entries of a trace or a report in order.
pub struct TraceReader {
    file: BufReader<File>,
    offset: u64,
    /// Whether it has ended in the middle of an entry.
    pub is_torn: bool,
}

impl TraceReader {
    /// Opens a trace, and checks that this release can read it.
    pub fn open(path: &Path) -> Result<TraceReader> {
        let shown = path.display();
        let file = File::open(path).with_context(|| format!("cannot open {shown}"))?;
        let (mut file, mut magic) = (BufReader::new(file), [0; MAGIC.len()]);
        let is_trace = file.read_exact(&mut magic).is_ok() && magic[..11] == MAGIC[..11];
        ensure!(is_trace, "{shown} is not a trace; make one with `wappa mount --record`");
        ensure!(magic == *MAGIC, "{shown} is of a later release; replay it with that one");
        Ok(TraceReader { file, offset: MAGIC.len() as u64, is_torn: false })
    }

    /// The next entry, whose bytes go into `buffer`.
    pub fn next_entry<'a>(&mut self, buffer: &'a mut Vec<u8>) -> Result<Option<Entry<'a>>> {
        let at = self.offset;
        let has_frame = self.take(FRAME_BYTES as u64, buffer)?;
        let Some(&frame) = buffer.first_chunk().filter(|_| has_frame) else {
            self.is_torn |= !buffer.is_empty();
            return Ok(None);
        };
        if !self.take(Entry::length(frame).into(), buffer)? {
            self.is_torn = true;
            return Ok(None);
        }
        match Entry::unframed(frame, buffer) {
            None => bail!("the trace is damaged at byte {at}"),
            entry => Ok(entry),
        }
    }

    /// Where the last entry ends.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Returns whether there were so many bytes.
    fn take(&mut self, len: u64, buffer: &mut Vec<u8>) -> io::Result<bool> {
        buffer.clear();
        let taken = (&mut self.file).take(len).read_to_end(buffer)? as u64;
        self.offset += taken;
        Ok(taken == len)
    }
}
