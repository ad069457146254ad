//! How the card hands an event or a completion to software.

use super::sync::{Ordering, fence};

/// In an entry's last byte, which the card writes last.
pub const OWNER: u8 = 0x80;

/// True if the entry whose last byte is `last` belongs to software, on the lap of the running
/// `index`. The rest of the entry may be read only after this has said so.
#[inline(always)]
pub fn acquire(last: u8, index: u32, entries: u32) -> bool {
    let written = (last & OWNER != 0) == (index & entries != 0);
    if written {
        fence(Ordering::Acquire);
    }
    written
}

/// Gives entries back: everything read from them is read before `tell_card` takes effect.
#[inline(always)]
pub fn release(tell_card: impl FnOnce()) {
    fence(Ordering::Release);
    tell_card();
}
