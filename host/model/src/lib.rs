//! A strict register-level model of a ConnectX-3.
