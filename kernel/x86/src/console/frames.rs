//! The defmt logger. A frame goes to the serial ports as hex inside `ESC _ … ESC \`, a string
//! that terminals hide, so text and frames share the line.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use spin::mutex::SpinMutex;

const FRAME_START: &[u8] = b"\x1b_";
const FRAME_END: &[u8] = b"\x1b\\";
const HEX_DIGITS: &[u8; 16] = b"0123456789abcdef";

static ENABLED: AtomicBool = AtomicBool::new(false);
/// Present while a frame is being written.
static ENCODER: SpinMutex<Option<defmt::Encoder>> = SpinMutex::new(None);

pub fn enable() {
    ENABLED.store(true, Relaxed);
}

defmt::timestamp!("{=u64:us}", crate::clock::now().as_micros());

#[defmt::global_logger]
struct Logger;

fn write_hex(bytes: &[u8]) {
    for byte in bytes {
        super::write_serial(&[byte >> 4, byte & 0xf].map(|digit| HEX_DIGITS[usize::from(digit)]));
    }
}

// SAFETY: there is one processor and interrupt handlers do not log, so only a `Format`
// implementation that logs could start a frame inside another, and `acquire` refuses that.
unsafe impl defmt::Logger for Logger {
    fn acquire() {
        if ENABLED.load(Relaxed) {
            let mut encoder = ENCODER.lock();
            assert!(
                encoder.is_none(),
                "a defmt frame was started inside another"
            );
            super::write_serial(FRAME_START);
            encoder.insert(defmt::Encoder::new()).start_frame(write_hex);
        }
    }

    unsafe fn write(bytes: &[u8]) {
        if let Some(encoder) = ENCODER.lock().as_mut() {
            encoder.write(bytes, write_hex);
        }
    }

    unsafe fn release() {
        if let Some(mut encoder) = ENCODER.lock().take() {
            encoder.end_frame(write_hex);
            super::write_serial(FRAME_END);
        }
    }

    unsafe fn flush() {
        super::flush();
    }
}
