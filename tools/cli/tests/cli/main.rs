//! Drives the real `wappa` program, with real FUSE mounts. These tests need root.

#![cfg(test)]

mod crash;
mod hooks;
mod mount;
mod provenance;
mod semantics;
mod support;
mod volume;
