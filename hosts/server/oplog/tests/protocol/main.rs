//! Models of the recovery protocol, of which stateright visits every state.
//!
//! `docs/internals/recovery.md` says what they leave out.

mod calls;
mod writes;

use std::hash::Hash;

use stateright::{Checker, HasDiscoveries, Model};

/// Every property must hold, and every situation that the model is meant to reach must occur.
fn assert_correct<M>(model: M)
where
    M: Model + Send + Sync + 'static,
    M::State: Hash + Send + Sync + Clone + PartialEq + std::fmt::Debug,
    M::Action: Clone + PartialEq + std::fmt::Debug,
{
    let checker = model.checker().spawn_bfs().join();
    println!("{} states", checker.unique_state_count());
    checker.assert_properties();
}

/// The checker must find a run in which `property` does not hold.
fn assert_violates<M>(model: M, property: &'static str)
where
    M: Model + Send + Sync + 'static,
    M::State: Hash + Send + Sync + Clone + PartialEq,
    M::Action: Clone + PartialEq,
{
    let is_found = HasDiscoveries::AnyOf([property].into());
    let checker = model.checker().finish_when(is_found).spawn_bfs().join();
    assert!(checker.discovery(property).is_some(), "no run violates {property:?}");
}
