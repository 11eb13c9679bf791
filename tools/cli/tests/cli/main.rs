//! Drives the real `wappa` program, with real FUSE mounts. These tests need root.

#![cfg(test)]

mod checksums;
mod copies;
mod crash;
mod direct;
mod failures;
mod filled;
mod fstab;
mod grow;
mod hooks;
mod kept;
mod mount;
mod mounted;
mod operating;
mod provenance;
mod readers;
mod recording;
mod recovery;
mod replay;
mod requests;
mod semantics;
mod sequences;
mod shadow;
mod subvolumes;
mod support;
mod top;
mod volume;
mod writes;
