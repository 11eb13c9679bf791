//! The stream that `send` writes and `receive` reads. `docs/internals/format.md` has its bytes.

use std::fs::File;
use std::io::{BufRead, Read, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use wappa::{Span, crc32c};

use crate::steps::{Sink, Step};

const MAGIC: &[u8] = b"WAPPA\0SEND";
const VERSION: u8 = 1;
/// The most data in one step.
const CHUNK_BYTES: u64 = 1 << 20;
/// Only a file's extended attributes can come near this.
const MAX_FRAME_BYTES: usize = 64 << 20;

/// What a stream begins with. Then come `Some` steps, and a `None` ends it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// The last name in the snapshot's path.
    pub name: Vec<u8>,
    pub uuid: [u8; 16],
    /// The snapshot that the steps start from, if that is not an empty one.
    pub since: Option<[u8; 16]>,
}

pub struct Writer<W> {
    out: W,
    /// The last frame's checksum, with which the next one's starts.
    chain: u32,
    bytes: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(mut out: W, header: &Header) -> Result<Writer<W>> {
        out.write_all(&[MAGIC, &[VERSION]].concat())?;
        let mut writer = Writer { out, chain: 0, bytes: MAGIC.len() as u64 + 1 };
        writer.frame(header).map(|()| writer)
    }

    /// Returns the stream's length.
    pub fn finish(mut self) -> Result<u64> {
        self.frame(&None::<Step>)?;
        Ok(self.out.flush().map(|()| self.bytes)?)
    }

    fn frame(&mut self, contents: &impl Serialize) -> Result<()> {
        let body = postcard::to_stdvec(contents)?;
        ensure!(
            body.len() <= MAX_FRAME_BYTES,
            "a file has more than 64 MiB of extended attributes"
        );
        self.chain = crc32c(self.chain, &body);
        self.bytes += 8 + body.len() as u64;
        self.out.write_all([body.len() as u32, self.chain].map(u32::to_le_bytes).as_flattened())?;
        Ok(self.out.write_all(&body)?)
    }
}

impl<W: Write> Sink for Writer<W> {
    fn take(&mut self, step: &Step) -> Result<()> {
        self.frame(&Some(step))
    }

    fn copy(&mut self, source: &File, span: Span) -> Result<()> {
        let mut buffer = vec![0; span.len.min(CHUNK_BYTES) as usize];
        for offset in (span.offset..span.end()).step_by(CHUNK_BYTES as usize) {
            let bytes = &mut buffer[..(span.end() - offset).min(CHUNK_BYTES) as usize];
            source.read_exact_at(bytes, offset)?;
            self.take(&Step::Write { offset, bytes })?;
        }
        Ok(())
    }
}

pub struct Reader<R> {
    input: R,
    chain: u32,
    body: Vec<u8>,
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R) -> Result<(Reader<R>, Header)> {
        let mut reader = Reader { input, chain: 0, body: Vec::new() };
        reader.input.by_ref().take(MAGIC.len() as u64 + 1).read_to_end(&mut reader.body)?;
        match reader.body.strip_prefix(MAGIC) {
            Some([VERSION]) => {}
            Some([version]) => {
                bail!("the stream has format {version}, not {VERSION}; upgrade Wappa")
            }
            _ if MAGIC.starts_with(&reader.body) => bail!("the stream is empty or cut short"),
            _ => bail!("the input does not come from `wappa subvolume send`"),
        }
        let header = reader.frame()?;
        Ok((reader, header))
    }

    /// The next step, unless the stream has ended.
    pub fn step(&mut self) -> Result<Option<Step<'_>>> {
        self.frame()
    }

    fn frame<'a, T: Deserialize<'a>>(&'a mut self) -> Result<T> {
        const DAMAGED: &str = "the stream is damaged";
        self.fill(8)?;
        let [len, checksum] =
            postcard::from_bytes::<[[u8; 4]; 2]>(&self.body)?.map(u32::from_le_bytes);
        ensure!(len as usize <= MAX_FRAME_BYTES, DAMAGED);
        self.fill(len as usize)?;
        self.chain = crc32c(self.chain, &self.body);
        ensure!(self.chain == checksum, DAMAGED);
        postcard::from_bytes(&self.body).context(DAMAGED)
    }

    fn fill(&mut self, len: usize) -> Result<()> {
        self.body.clear();
        let read = self.input.by_ref().take(len as u64).read_to_end(&mut self.body)?;
        ensure!(read == len, "the stream is cut short or damaged");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEPS: [Step; 3] = [
        Step::Resize { path: b"a/b", size: 300 },
        Step::Write { offset: 1, bytes: b"data" },
        Step::Punch(Span::new(2, 3)),
    ];
    const HEADER: Header = Header { name: Vec::new(), uuid: [7; 16], since: None };

    fn sample() -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut writer = Writer::new(&mut bytes, &HEADER).unwrap();
        STEPS.iter().for_each(|step| writer.take(step).unwrap());
        assert_eq!(writer.finish().unwrap(), bytes.len() as u64);
        bytes
    }

    /// Every step that is given out must be right.
    fn read(bytes: &[u8]) -> Result<usize> {
        let ((mut reader, header), mut count) = (Reader::new(bytes)?, 0);
        assert_eq!(header, HEADER);
        while let Some(step) = reader.step()? {
            assert_eq!(step, STEPS[count]);
            count += 1;
        }
        Ok(count)
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_noticed() {
        let bytes = sample();
        assert_eq!(read(&bytes).unwrap(), STEPS.len());
        for index in 0..bytes.len() {
            assert!(read(&bytes[..index]).is_err(), "cut at {index}");
            for bit in 0..8 {
                let mut damaged = bytes.clone();
                damaged[index] ^= 1 << bit;
                assert!(read(&damaged).is_err(), "bit {bit} of byte {index}");
            }
        }
    }

    #[test]
    fn random_frames_with_right_checksums_are_decoded_or_refused() {
        let (mut rng, mut decoded) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let mut bytes = Vec::new();
            let mut writer = Writer::new(&mut bytes, &HEADER).unwrap();
            writer.frame(&[(); 24].map(|()| rng.u8(..) >> rng.u8(..8))).unwrap();
            decoded += usize::from(Reader::new(&bytes[..]).unwrap().0.step().is_ok());
        }
        assert!((1..20_000).contains(&decoded), "{decoded}");
    }
}
