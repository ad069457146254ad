//! Which send requests a QP takes, and whether their bytes go inline.

use crate::RawBuffer;
use crate::family::{Capabilities, Data};
use crate::types::{Error, Operation, Payload, QpKind, QpSpec, Send, SendFlags};

const WRONG_OPERATION: Error = Error::Invalid("operation for this kind of queue pair");
pub const TOO_MANY_SEGMENTS: Error =
    Error::Invalid("buffer: it has more segments than its queue takes");
const SPECIAL_BYTES_MAX: usize = 2048;

#[derive(Clone, Copy)]
pub struct RequestRules {
    kind: QpKind,
    segments: u8,
    inline_len: u16,
    atomics: bool,
    checksums: bool,
}

impl RequestRules {
    pub fn new(spec: &QpSpec, capabilities: &Capabilities) -> Self {
        Self {
            kind: spec.kind,
            segments: spec.send_segments.max(1),
            inline_len: if spec.kind.is_special() {
                0
            } else {
                spec.inline_len
            },
            atomics: capabilities.atomics,
            checksums: spec.kind == QpKind::Ipoib && capabilities.checksums,
        }
    }

    /// Gives the request's data, if the QP takes the request.
    #[inline]
    pub fn check<'a, 'm>(&self, request: &'a Send<'_, 'm>) -> Result<Data<'a, 'm>, Error> {
        let is_datagram = matches!(request.operation, Operation::Datagram { .. });
        match self.kind {
            kind if is_datagram == (kind == QpKind::Reliable) => return Err(WRONG_OPERATION),
            QpKind::Reliable => self.check_reliable(request)?,
            QpKind::Smi | QpKind::Gsi => check_special(&request.payload)?,
            _ if self.lacks_checksums(request) => {
                return Err(Error::Unsupported("checksums on this queue pair"));
            }
            QpKind::GsiSender | QpKind::Datagram | QpKind::Ipoib => {}
        }
        self.data(request)
    }

    #[inline]
    fn check_reliable(&self, request: &Send<'_, '_>) -> Result<(), Error> {
        let is_atomic = matches!(
            request.operation,
            Operation::FetchAdd(..) | Operation::CompareSwap { .. }
        );
        match (&request.operation, &request.payload) {
            (Operation::Read(_), Payload::Inline(_)) => {
                Err(Error::Invalid("payload: a read needs a buffer"))
            }
            _ if !is_atomic => Ok(()),
            _ if !self.atomics => Err(Error::Unsupported("atomics")),
            (_, Payload::Buffer(old)) if old.len() == 8 && !old.is_chained() => Ok(()),
            _ => Err(Error::Invalid("buffer: an atomic needs one of 8 bytes")),
        }
    }

    #[inline]
    fn data<'a, 'm>(&self, request: &'a Send<'_, 'm>) -> Result<Data<'a, 'm>, Error> {
        match (
            self.one_piece(&request.payload, may_copy(request)),
            &request.payload,
        ) {
            (Some(data), _) => Ok(data),
            (None, Payload::Buffer(buffer)) => {
                let data = Data::Gather(buffer);
                let fits = data.pointers().count() <= self.segments.into();
                fits.then_some(data).ok_or(TOO_MANY_SEGMENTS)
            }
            (None, Payload::Inline(bytes)) => Err(Error::TooLarge {
                what: "an inline payload's length",
                asked: u32::try_from(bytes.len()).unwrap_or(u32::MAX),
                limit: self.inline_len.into(),
            }),
            (None, Payload::Empty) => Ok(Data::Inline(&[])),
        }
    }

    /// The data of a datagram that an ordinary QP takes, if that is of one piece.
    #[inline(always)]
    pub fn usual_datagram<'a, 'm>(&self, request: &'a Send<'_, 'm>) -> Option<Data<'a, 'm>> {
        if self.lacks_checksums(request) {
            return None;
        }
        self.one_piece(&request.payload, may_copy(request))
    }

    #[inline]
    fn lacks_checksums(&self, request: &Send<'_, '_>) -> bool {
        request.flags.contains(SendFlags::CHECKSUM) && !self.checksums
    }

    /// The data of `payload`, if that is one buffer or bytes that fit.
    #[inline(always)]
    pub fn one_piece<'a, 'm>(
        &self,
        payload: &'a Payload<'_, 'm>,
        may_copy: bool,
    ) -> Option<Data<'a, 'm>> {
        let fits = |bytes: &[u8]| bytes.len() <= self.inline_len.into();
        match payload {
            Payload::Buffer(buffer) if !buffer.is_chained() => {
                Some(if buffer.is_empty() || may_copy && fits(buffer) {
                    Data::Inline(buffer)
                } else {
                    Data::Pointer(buffer.bus_address(), buffer.len() as u32)
                })
            }
            Payload::Inline(bytes) if fits(bytes) => Some(Data::Inline(bytes)),
            _ => None,
        }
    }
}

fn check_special(payload: &Payload<'_, '_>) -> Result<(), Error> {
    let is_whole_words = |len: usize| len <= SPECIAL_BYTES_MAX && len.is_multiple_of(4);
    match payload {
        Payload::Buffer(buffer) if is_whole_words(buffer.total_len()) => Ok(()),
        _ => Err(Error::Invalid(
            "payload: QP0 and QP1 take a buffer of whole words, up to 2048 bytes",
        )),
    }
}

/// Whether the request's buffer goes inline if it is short enough.
#[inline]
fn may_copy(request: &Send<'_, '_>) -> bool {
    use Operation::{CompareSwap, FetchAdd, Read};
    request.flags.contains(SendFlags::INLINE)
        && !request.flags.contains(SendFlags::CHECKSUM)
        && !matches!(
            request.operation,
            Read(_) | FetchAdd(..) | CompareSwap { .. }
        )
}
