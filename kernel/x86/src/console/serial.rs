//! One 16550 serial port, with a queue so that a slow line does not hold up the node.

use heapless::Deque;
use uart_16550::{
    BaudRate, Config, Uart16550,
    backend::PioBackend,
    spec::registers::{IER, LSR},
};

use crate::clock;

pub const DEFAULT_BAUD: u32 = 115_200;
const QUEUE_BYTES: usize = 8 << 10;
/// A full FIFO leaves in less than this at any usual rate.
const STALL_MS: u64 = 200;

pub struct Serial {
    pub port: u16,
    pub irq: Option<u8>,
    uart: Uart16550<PioBackend>,
    queue: Deque<u8, QUEUE_BYTES>,
    /// The port stopped taking bytes. Until it takes one again, output is dropped with no wait.
    stalled: bool,
}

impl Serial {
    /// # Safety
    /// `port` must be a UART's or unused, and no other `Serial` may have it.
    pub unsafe fn open(port: u16, irq: Option<u8>, baud: u32) -> Option<Self> {
        // SAFETY: passed on to the caller.
        let mut uart = unsafe { Uart16550::new_port(port) }.ok()?;
        // `init` would wait for this with no deadline. An absent port reads as all ones.
        if !clock::spin_until(STALL_MS, || uart.lsr().contains(LSR::TRANSMITTER_EMPTY)) {
            return None;
        }
        let baud_rate = BaudRate::from_integer(baud);
        uart.init(Config {
            baud_rate,
            interrupts: IER::DATA_READY,
            ..Config::DEFAULT
        })
        .ok()?;
        Some(Self {
            port,
            irq,
            uart,
            queue: Deque::new(),
            stalled: false,
        })
    }

    /// Queues a byte, waiting for the line only when the queue is full.
    pub fn put(&mut self, byte: u8) {
        if self.queue.is_full() {
            self.wait_for_room();
        }
        let _ = self.queue.push_back(byte);
    }

    /// Sends what the port takes now, and says whether more is waiting.
    pub fn send(&mut self) -> bool {
        while self.send_burst() {}
        !self.queue.is_empty() && !self.stalled
    }

    /// Waits until the last bit has left.
    pub fn flush(&mut self) {
        while self.send() {
            self.wait_for_room();
        }
        clock::spin_until(STALL_MS, || {
            self.uart.lsr().contains(LSR::TRANSMITTER_EMPTY)
        });
    }

    pub fn receive(&mut self) -> Option<u8> {
        self.uart.try_receive_byte().ok()
    }

    fn wait_for_room(&mut self) {
        let patience_ms = if self.stalled { 0 } else { STALL_MS };
        self.stalled = !clock::spin_until(patience_ms, || self.send_burst());
    }

    fn send_burst(&mut self) -> bool {
        let sent = self.uart.send_bytes(self.queue.as_slices().0);
        for _ in 0..sent {
            self.queue.pop_front();
            self.stalled = false;
        }
        sent != 0
    }
}
