//! What the card reads and writes, byte for byte: mailboxes, contexts and ring entries.
//!
//! Plain data with no behaviour beyond packing and unpacking. Everything is big-endian. Fields
//! named `_unused_XX` start at offset 0xXX and stay zero in whatever is sent to the card, since
//! newer firmware may give them a meaning.

pub(super) mod context;
pub(super) mod entry;
pub(super) mod firmware;
pub(super) mod opcode;
pub(super) mod smp;

/// Pins a layout's size and the offsets of its fields at compile time.
macro_rules! pin_layout {
    ($name:ident: $size:expr $(, $field:ident @ $offset:expr)* $(,)?) => {
        const _: () = {
            assert!(size_of::<$name>() == $size);
            $(assert!(core::mem::offset_of!($name, $field) == $offset);)*
        };
    };
}
pub(super) use pin_layout;
