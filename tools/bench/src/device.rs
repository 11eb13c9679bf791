//! The block device that the subjects share, and its counters.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, Mode, OFlags, major, minor};
use wappa_os::loop_device::LoopDevice;
use wappa_os::{Image, Use, report};

use crate::options::Medium;
use crate::program;
use crate::results::Traffic;

const CHUNK_BYTES: usize = 1 << 20;
const PAGE_BYTES: usize = 4096;
const SECTOR_BYTES: u64 = 512;

/// Columns of a block device's `stat` file.
const SECTORS_WRITTEN: usize = 6;
const FLUSHES: usize = 15;

pub struct Device {
    path: PathBuf,
    file: File,
    bytes: u64,
    /// The device's directory in sysfs, if it counts its traffic.
    counters: Option<PathBuf>,
    _attached: Option<LoopDevice>,
}

impl Device {
    /// Makes or takes a device of at least `bytes`.
    pub fn prepare(medium: Medium, bytes: u64) -> Result<Self> {
        match medium {
            Medium::RamDisk => Self::ram_disk(bytes),
            Medium::LoopFile => {
                let file = tempfile::tempfile().and_then(|file| fill(&file, bytes).map(|()| file));
                Self::looped(
                    &file.context("cannot make the loop file; set TMPDIR to a larger disk")?,
                )
            }
            Medium::Device { path, is_confirmed } => Self::given(path, bytes, is_confirmed),
        }
    }

    /// A loop device on top of this one. It has a write cache to flush, and counts.
    pub fn behind_loop(&self) -> Result<Self> {
        Self::looped(&self.file)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn counts_traffic(&self) -> bool {
        self.counters.is_some()
    }

    /// What the device has been sent so far.
    pub fn traffic(&self) -> Result<Option<Traffic>> {
        let Some(dir) = &self.counters else { return Ok(None) };
        let disk = if dir.join("partition").exists() { dir.join("..") } else { dir.clone() };
        Ok(Some(Traffic {
            flushes: counter(&disk, FLUSHES)?,
            written_bytes: counter(dir, SECTORS_WRITTEN)? * SECTOR_BYTES,
        }))
    }

    /// Whether no file system has it.
    pub fn is_free(&self) -> bool {
        rustix::fs::open(&self.path, OFlags::EXCL | OFlags::CLOEXEC, Mode::empty()).is_ok()
    }

    /// Empties the page cache of the device's node, through which FUSE servers read.
    pub fn forget_cache(&self) -> Result<()> {
        self.file.sync_all()?;
        Ok(rustix::fs::fadvise(&self.file, 0, None, Advice::DontNeed)?)
    }

    pub fn open(path: &Path, attached: Option<LoopDevice>) -> Result<Self> {
        let file = File::options().read(true).write(true).open(path);
        let mut file = file.with_context(|| format!("cannot open {}", path.display()))?;
        let (bytes, number) = (file.seek(SeekFrom::End(0))?, file.metadata()?.rdev());
        let counters = Some(format!("/sys/dev/block/{}:{}", major(number), minor(number)).into());
        Ok(Self { path: fs::canonicalize(path)?, file, bytes, counters, _attached: attached })
    }

    fn looped(file: &File) -> Result<Self> {
        let attached = LoopDevice::attach(file)?;
        let path = attached.path().to_owned();
        Self::open(&path, Some(attached))
    }

    fn ram_disk(bytes: u64) -> Result<Self> {
        let size = format!("rd_size={}", bytes >> 10);
        program::run(program::command("modprobe")?.args(["brd", "rd_nr=1", &size]))?;
        let path = Path::new("/dev/ram0");
        drop(Image::open(path, Use::Write)?);
        let device = Self { counters: None, ..Self::open(path, None)? };
        touch_pages(path, bytes).context("cannot fill /dev/ram0; unload brd and try again")?;
        Ok(device)
    }

    fn given(path: &Path, bytes: u64, is_confirmed: bool) -> Result<Self> {
        let shown = path.display();
        ensure!(
            fs::metadata(path).is_ok_and(|metadata| metadata.file_type().is_block_device()),
            "{shown} is not a block device; check the name with `lsblk`"
        );
        // Nobody can mount it while the question is open.
        let _claim = Image::open(path, Use::Write)?;
        let device = Self::open(path, None)?;
        ensure!(
            device.bytes >= bytes,
            "{shown} has {} MiB and this run needs {}; use a larger device or a smaller --scale",
            device.bytes >> 20,
            bytes >> 20
        );
        if is_confirmed {
            return Ok(device);
        }
        let name = report::one_line(&shown.to_string());
        write!(io::stderr(), "Everything on {name} will be erased. Type \"erase\" to go on: ")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(answer.trim() == "erase", "{shown} is left as it was");
        Ok(device)
    }
}

/// Writes every block, so that the first subject does not pay for their allocation.
fn fill(file: &File, bytes: u64) -> io::Result<()> {
    let zeros = vec![0; CHUNK_BYTES];
    for offset in (0..bytes).step_by(CHUNK_BYTES) {
        file.write_all_at(&zeros, offset)?;
    }
    file.sync_all()
}

/// Makes a RAM disk allocate all its pages. One sector in each does that, and spares the emulator
/// most of the copying.
fn touch_pages(path: &Path, bytes: u64) -> io::Result<()> {
    #[repr(align(512))]
    struct Sector([u8; SECTOR_BYTES as usize]);

    let disk = File::from(rustix::fs::open(path, OFlags::WRONLY | OFlags::DIRECT, Mode::empty())?);
    let sector = Sector([0; _]);
    (0..bytes).step_by(PAGE_BYTES).try_for_each(|offset| disk.write_all_at(&sector.0, offset))
}

fn counter(dir: &Path, column: usize) -> Result<u64> {
    let path = dir.join("stat");
    let text = fs::read_to_string(&path).ok();
    let value = text.and_then(|text| text.split_whitespace().nth(column)?.parse().ok());
    value.with_context(|| format!("cannot read the counters in {}", path.display()))
}
