//! Tests of the parts that need no card. Those that do are in the workspace's `tests/cm`.

mod captures;
mod properties;
mod transactions;
