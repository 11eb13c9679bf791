//! The store against a `BTreeMap`, on a simulated disk.

#![cfg(test)]

mod crashes;
mod damage;
mod encoding;
mod growth;
mod keyspaces;
mod mounted;
mod rig;
mod space;
mod trees;
