//! Whole volumes: at their limits, damaged and repaired. Offsets and keys are those of
//! `docs/internals/format.md`.

#![cfg(test)]

mod checksums;
mod full;
mod fuzz;
mod limits;
mod repair;
mod rig;
mod subvolumes;
