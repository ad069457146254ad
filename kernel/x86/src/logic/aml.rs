//! Finds the sleep types for power-off in AML, without an interpreter.
//!
//! Firmware defines them as `Name(_S5_, Package() { a, b, ... })` with constant elements.

const NAME_OP: u8 = 0x08;
const ROOT_PREFIX: u8 = b'\\';
const PACKAGE_OP: u8 = 0x12;
const ZERO_OP: u8 = 0x00;
const ONE_OP: u8 = 0x01;
const BYTE_PREFIX: u8 = 0x0a;
const WORD_PREFIX: u8 = 0x0b;
const DWORD_PREFIX: u8 = 0x0c;

/// The SLP_TYP values of state S5, for the PM1a and PM1b control registers.
pub fn power_off_types(aml: &[u8]) -> Option<[u8; 2]> {
    let names = aml
        .windows(4)
        .enumerate()
        .filter(|(_, name)| name == b"_S5_");
    names
        .filter(|&(at, _)| matches!(aml[..at], [.., NAME_OP] | [.., NAME_OP, ROOT_PREFIX]))
        .find_map(|(at, name)| package(&aml[at + name.len()..]))
}

fn package(aml: &[u8]) -> Option<[u8; 2]> {
    let [PACKAGE_OP, length_lead, rest @ ..] = aml else {
        return None;
    };
    let more_length_bytes = usize::from(length_lead >> 6);
    let (&count, elements) = rest.get(more_length_bytes..)?.split_first()?;
    let (first, rest) = integer(elements)?;
    match count {
        0 => None,
        1 => Some([first[0], first[1]]), // The oldest form packs both into one integer.
        _ => Some([first[0], integer(rest)?.0[0]]),
    }
}

/// The two low bytes of an integer constant, and what follows it.
fn integer(aml: &[u8]) -> Option<([u8; 2], &[u8])> {
    match aml {
        [value @ (ZERO_OP | ONE_OP), rest @ ..] | [BYTE_PREFIX, value, rest @ ..] => {
            Some(([*value, 0], rest))
        }
        [WORD_PREFIX, low, high, rest @ ..] | [DWORD_PREFIX, low, high, _, _, rest @ ..] => {
            Some(([*low, *high], rest))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_encoding_gives_its_types() {
        for (aml, types) in [
            (&b"\x08_S5_\x12\x06\x04\x00\x00\x00\x00"[..], [0, 0]),
            (b"\x08\\_S5_\x12\x07\x04\x0a\x07\x01\x00\x00", [7, 1]),
            (
                b"\x08_S5_\x12\x4b\x00\x02\x0b\x05\x00\x0c\x06\x00\x00\x00",
                [5, 6],
            ),
            (b"\x08_S5_\x12\x05\x01\x0b\x05\x07", [5, 7]),
            (
                b"\x70_S5_\x12\x06\x02\x01\x01\x08_S5_\x12\x06\x02\x0a\x05\x00",
                [5, 0],
            ),
        ] {
            assert_eq!(power_off_types(aml), Some(types), "{aml:x?}");
        }
    }

    #[test]
    fn a_definition_cut_short_gives_nothing() {
        let aml = b"\x08_S5_\x12\x07\x04\x0a\x07\x0a\x07";
        for length in 0..aml.len() {
            assert_eq!(power_off_types(&aml[..length]), None);
        }
    }
}
