//! The command line behind x.py.
