//! The fabric from outside: every MAD here is built by hand from byte offsets.

mod administrator;
mod agent;
mod captures;
mod faults;
mod hostile;
mod manager;
mod rig;
mod topology;
