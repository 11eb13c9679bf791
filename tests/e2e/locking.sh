#!/bin/bash
# The store under shuttle. That takes a build of its own, in which every lock is shuttle's.
exec cargo test --quiet --locked --package wappa-store --features wappa/shuttle --test locking
