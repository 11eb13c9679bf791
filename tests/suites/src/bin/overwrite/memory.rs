//! Finding a place in a server's memory, and overwriting it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use fastrand::Rng;

const LINE_BYTES: usize = 64;
/// Lengths are spread evenly over the powers of two up to this one.
const MAX_LENGTH_BITS: u32 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Kind {
    /// A thread's stack, from its pointer up.
    Stack,
    /// The touched pages of other anonymous memory.
    Heap,
    /// Cached metadata, and its frames.
    Pages,
    /// One copy of the op log.
    Log,
}

impl Kind {
    pub const ALL: [Kind; 4] = [Kind::Stack, Kind::Heap, Kind::Pages, Kind::Log];
}

/// One kind of a server's memory. The files stay with that process, whoever gets its number next.
pub struct Memory {
    pid: i32,
    kind: Kind,
    bytes: File,
    page_map: File,
    /// Pages as they were earlier, by address. Lines that have not changed since are passed over.
    earlier: HashMap<u64, Vec<u8>>,
}

/// Where an overwrite starts, and where it must end at the latest.
struct Place {
    name: String,
    room: Range<u64>,
}

impl Memory {
    pub fn of(pid: i32, kind: Kind) -> Result<Memory> {
        let bytes = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?;
        let page_map = File::open(format!("/proc/{pid}/pagemap"))?;
        Ok(Memory { pid, kind, bytes, page_map, earlier: HashMap::new() })
    }

    pub fn pass_over_present_contents(&mut self) {
        let mappings = self.mappings(|name| name.contains("wappa-oplog")).unwrap_or_default();
        let pages = mappings.iter().flat_map(|mapping| self.touched(mapping)).flatten();
        self.earlier = pages.flat_map(|page| anyhow::Ok((page.start, self.read(&page)?))).collect();
    }

    /// Changes at least one byte, and says what it has done, unless the server is gone.
    pub fn overwrite(&self, rng: &mut Rng) -> Option<String> {
        for _ in 0..200 {
            // The server goes on meanwhile, and may end a thread or unmap a place.
            let Ok(Place { name, room }) = self.place(rng) else { continue };
            let most = 1 << rng.u32(..=MAX_LENGTH_BITS);
            let span = room.start..room.end.min(room.start + rng.u64(most / 2 + 1..=most));
            let Ok(old) = self.read(&span) else { continue };
            let mut new = old.clone();
            let manner = ["random bytes", "zeros", "flipped bits"][rng.usize(..3)];
            match manner {
                "random bytes" => rng.fill(&mut new),
                "zeros" => new.fill(0),
                _ => {
                    new.truncate(8);
                    (0..rng.u8(1..4)).for_each(|_| *pick_mut(&mut new, rng) ^= 1 << rng.u8(..8));
                }
            }
            if !old.starts_with(&new) && self.bytes.write_all_at(&new, span.start).is_ok() {
                let (len, start) = (new.len(), span.start);
                let (old, new) = (&old[..len.min(16)], &new[..len.min(16)]);
                return Some(format!(
                    "{manner} in {name}, {len} at {start:#x}: {old:x?} to {new:x?}"
                ));
            }
        }
        None
    }

    fn place(&self, rng: &mut Rng) -> Result<Place> {
        let (name, mapping, starts) = match self.kind {
            Kind::Stack => {
                let mut stacks = self.stacks()?;
                // Most of the other threads do not wake before the server's end.
                if rng.u8(..4) > 0 {
                    stacks.retain(|(thread, _)| matches!(&**thread, "fuse" | "wappa-store"));
                }
                let (thread, live) = rng.choice(stacks).context("no thread")?;
                let start = rng.u64(live.clone());
                let name = format!("the stack of {thread}, {:#x} below its top", live.end - start);
                return Ok(Place { name, room: start..live.end });
            }
            Kind::Heap => {
                let stacks = self.stacks()?;
                let mut heaps = self.mappings(|name| matches!(name, "" | "[heap]"))?;
                heaps.retain(|heap| !stacks.iter().any(|(_, live)| heap.contains(&live.start)));
                let mut pages = Vec::new();
                for heap in &heaps {
                    pages.extend(self.touched(heap)?.into_iter().map(|page| (heap, page)));
                }
                let (heap, page) = rng.choice(pages).context("no heap")?;
                // A quarter of the cases go anywhere, also into what is blank.
                let starts = if rng.u8(..4) == 0 { page } else { self.used_line(&page, rng)? };
                ("the heap", heap.clone(), starts)
            }
            Kind::Pages => {
                let mut both = self.mappings(|name| name.contains("wappa-pages"))?;
                both.sort_by_key(|mapping| mapping.end - mapping.start);
                let (name, index) = if rng.u8(..4) == 0 { ("frames", 0) } else { ("pages", 1) };
                let mapping = both.get(index).context("no pages")?;
                (name, mapping.clone(), self.used_line(mapping, rng)?)
            }
            Kind::Log => {
                let log = self.mappings(|name| name.contains("wappa-oplog"))?.pop();
                let Range { start, end } = log.context("no op log")?;
                let middle = start.midpoint(end);
                // A successor reads the second copy only where the first is spoilt.
                let half = if rng.u8(..4) == 0 { middle..end } else { start..middle };
                ("the op log", half.clone(), self.used_line(&half, rng)?)
            }
        };
        let start = rng.u64(starts);
        let name = format!("{name}, {:#x} from the start", start - mapping.start);
        Ok(Place { name, room: start..mapping.end })
    }

    /// The writable mappings whose names are `wanted`.
    fn mappings(&self, wanted: impl Fn(&str) -> bool) -> Result<Vec<Range<u64>>> {
        let parse = |line: &str| {
            let mut fields = line.split_whitespace();
            let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
            let is_wanted = access.starts_with("rw") && wanted(fields.nth(3).unwrap_or(""));
            is_wanted.then_some(hex(start)?..hex(end)?)
        };
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.pid))?;
        Ok(maps.lines().filter_map(parse).collect())
    }

    /// Each thread's name and live stack. It fails while one runs, whose pointer is then unknown.
    fn stacks(&self) -> Result<Vec<(String, Range<u64>)>> {
        let (mappings, mut stacks) = (self.mappings(|_| true)?, Vec::new());
        for thread in fs::read_dir(format!("/proc/{}/task", self.pid))? {
            let thread = thread?.path();
            let call = fs::read_to_string(thread.join("syscall"))?;
            let Some(pointer) = call.split_whitespace().nth_back(1).and_then(hex) else {
                std::thread::sleep(std::time::Duration::from_micros(100));
                bail!("a thread runs");
            };
            let top = mappings.iter().find(|it| it.contains(&pointer)).context("no stack")?.end;
            stacks.push((fs::read_to_string(thread.join("comm"))?.trim().into(), pointer..top));
        }
        Ok(stacks)
    }

    fn touched(&self, mapping: &Range<u64>) -> Result<Vec<Range<u64>>> {
        const PRESENT: u64 = 1 << 63;
        let size = rustix::param::page_size() as u64;
        let mut entries = vec![0; ((mapping.end - mapping.start) / size * 8) as usize];
        self.page_map.read_exact_at(&mut entries, mapping.start / size * 8)?;
        let pages = (mapping.start / size..).zip(entries.as_chunks().0);
        let present = pages.filter(|&(_, &entry)| u64::from_ne_bytes(entry) & PRESENT != 0);
        Ok(present.map(|(page, _)| page * size..(page + 1) * size).collect())
    }

    /// A cache line that is neither blank nor as it was earlier.
    fn used_line(&self, mapping: &Range<u64>, rng: &mut Rng) -> Result<Range<u64>> {
        let mut starts = Vec::new();
        for page in self.touched(mapping)? {
            let (bytes, earlier) = (self.read(&page)?, self.earlier.get(&page.start));
            for (at, line) in (0..).step_by(LINE_BYTES).zip(bytes.chunks(LINE_BYTES)) {
                if line != [0; LINE_BYTES] && earlier.is_none_or(|it| !it[at..].starts_with(line)) {
                    starts.push(page.start + at as u64);
                }
            }
        }
        starts.retain(|start| (mapping.start..=mapping.end - LINE_BYTES as u64).contains(start));
        rng.choice(starts).map(|start| start..start + LINE_BYTES as u64).context("nothing is used")
    }

    fn read(&self, span: &Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (span.end - span.start) as usize];
        self.bytes.read_exact_at(&mut bytes, span.start)?;
        Ok(bytes)
    }
}

fn hex(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits.trim_start_matches("0x"), 16).ok()
}

fn pick_mut<'a>(bytes: &'a mut [u8], rng: &mut Rng) -> &'a mut u8 {
    &mut bytes[rng.usize(..bytes.len())]
}
