//! Tests of `x.py` as a user meets it: flags in, exit status and output out.

mod capture;
mod card;
mod guide;
mod lab_files;
mod labs;
mod probe;
mod support;
mod usage;
