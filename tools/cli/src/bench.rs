//! `wappa bench`.

use anyhow::Result;
use wappa_lab::Lab;

use crate::vm;

pub use wappa_bench::Options as Args;

pub fn run(args: &Args) -> Result<()> {
    wappa_bench::run(args, |kernel| vm::payload(&Lab::new()?, kernel))
}
