//! What the bytes from a VT100 terminal mean.

pub(super) const CONTROL_C: u8 = 0x03;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Key {
    Text(u8),
    Enter,
    Cancel,
    Complete,
    Backspace,
    Delete,
    Left,
    Right,
    Home,
    End,
    Older,
    Newer,
    EraseToStart,
    EraseToEnd,
    EraseWord,
}

/// Turns a terminal's bytes into keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Decoder {
    #[default]
    Ground,
    AfterReturn,
    AfterEscape,
    /// In a control sequence, with its numeric parameter so far.
    Sequence(u8),
}

impl Decoder {
    pub(super) fn feed(&mut self, byte: u8) -> Option<Key> {
        let (next, key) = match (*self, byte) {
            (_, 0x1b) => (Self::AfterEscape, None),
            (_, b'\r') => (Self::AfterReturn, Some(Key::Enter)),
            (Self::AfterReturn, b'\n') => (Self::Ground, None),
            (Self::AfterEscape, b'[' | b'O') => (Self::Sequence(0), None),
            (Self::Sequence(number), b'0'..=b'9') => (
                Self::Sequence(number.saturating_mul(10).saturating_add(byte - b'0')),
                None,
            ),
            (Self::Sequence(_), b' '..=b'?') => (*self, None),
            (Self::Sequence(number), b'@'..=b'~') => (Self::Ground, sequence_key(number, byte)),
            _ => (Self::Ground, plain_key(byte)),
        };
        *self = next;
        key
    }
}

fn sequence_key(number: u8, last: u8) -> Option<Key> {
    Some(match (number, last) {
        (_, b'A') => Key::Older,
        (_, b'B') => Key::Newer,
        (_, b'C') => Key::Right,
        (_, b'D') => Key::Left,
        (_, b'H') | (1 | 7, b'~') => Key::Home,
        (_, b'F') | (4 | 8, b'~') => Key::End,
        (3, b'~') => Key::Delete,
        _ => return None,
    })
}

fn plain_key(byte: u8) -> Option<Key> {
    Some(match byte {
        b'\n' => Key::Enter,
        b'\t' => Key::Complete,
        0x08 | 0x7f => Key::Backspace,
        CONTROL_C => Key::Cancel,
        b' '.. => Key::Text(byte),
        // The rest are Emacs's, by the letter that is pressed with Ctrl.
        _ => match byte + b'@' {
            b'A' => Key::Home,
            b'B' => Key::Left,
            b'D' => Key::Delete,
            b'E' => Key::End,
            b'F' => Key::Right,
            b'K' => Key::EraseToEnd,
            b'N' => Key::Newer,
            b'P' => Key::Older,
            b'U' => Key::EraseToStart,
            b'W' => Key::EraseWord,
            _ => return None,
        },
    })
}
