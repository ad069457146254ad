//! Why a call was refused.

use ironband_hca::ib::{Pkey, Port};
use ironband_hca::{PoolFull, verbs};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("the object is closed")]
    Closed,
    #[error(transparent)]
    Full(#[from] PoolFull),
    #[error("port {} is not active", .0.0)]
    PortDown(Port),
    #[error("the port is not in partition {0}")]
    NoPartition(Pkey),
    #[error("{what} has {len} bytes, and the limit is {limit}")]
    TooLong {
        what: &'static str,
        len: usize,
        limit: usize,
    },
    #[error("the service, class or queue pair is in use")]
    InUse,
    #[error("the object is in the wrong state")]
    WrongState,
    #[error("invalid {0}")]
    Invalid(&'static str),
    #[error(transparent)]
    Verbs(#[from] verbs::Error),
}

impl Error {
    pub(crate) fn check_len(what: &'static str, len: usize, limit: usize) -> Result<(), Self> {
        if len > limit {
            return Err(Self::TooLong { what, len, limit });
        }
        Ok(())
    }
}
