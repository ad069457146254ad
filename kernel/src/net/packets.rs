//! A queue of packets, each in one piece of a ring of bytes.

use ironband_hca::{Arena, Fifo, OutOfMemory};

#[derive(Clone, Copy)]
struct Place {
    start: u32,
    len: u32,
}

impl Place {
    #[inline]
    fn of(self, bytes: &[u8]) -> &[u8] {
        &bytes[self.start as usize..][..self.len as usize]
    }
}

pub(super) struct Packets<'m> {
    bytes: &'m mut [u8],
    places: Fifo<'m, Place>,
    /// Where the newest ends.
    end: usize,
    used_bytes: usize,
}

impl<'m> Packets<'m> {
    /// `bytes` are fewer than 4 GiB.
    pub(super) fn new(
        arena: &mut Arena<'m>,
        bytes: &'m mut [u8],
        depth: usize,
    ) -> Result<Self, OutOfMemory> {
        Ok(Self {
            bytes,
            places: Fifo::new(arena, "socket buffers", depth)?,
            end: 0,
            used_bytes: 0,
        })
    }

    /// Adds a packet of at least one byte, for the caller to write. An empty queue has room for one
    /// as large as itself.
    #[inline]
    pub(super) fn push(&mut self, len: usize) -> Option<&mut [u8]> {
        let (start, limit) = match self.places.front().map(|oldest| oldest.start as usize) {
            None => (0, self.bytes.len()),
            Some(oldest) if self.end <= oldest => (self.end, oldest),
            Some(oldest) if self.end + len > self.bytes.len() => (0, oldest),
            Some(_) => (self.end, self.bytes.len()),
        };
        let packet = self.bytes[..limit].get_mut(start..start + len)?;
        let place = Place {
            start: start as u32,
            len: len as u32,
        };
        self.places.push(place).ok()?;
        (self.end, self.used_bytes) = (start + len, self.used_bytes + len);
        Some(packet)
    }

    #[inline]
    pub(super) fn front(&self) -> Option<&[u8]> {
        Some(self.places.front()?.of(self.bytes))
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<&[u8]> {
        let place = self.places.pop()?;
        self.used_bytes -= place.len as usize;
        Some(place.of(self.bytes))
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&[u8]) -> bool) {
        for _ in 0..self.places.len() {
            match self.places.pop() {
                Some(place) if keep(place.of(self.bytes)) => _ = self.places.push(place),
                place => self.used_bytes -= place.map_or(0, |place| place.len as usize),
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Whether over a quarter of its bytes, or over `count` packets, are in use.
    pub(super) fn is_filling(&self, count: usize) -> bool {
        self.used_bytes > self.bytes.len() / 4 || self.places.len() > count
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use core::mem::MaybeUninit;
    use std::collections::VecDeque;
    use std::vec;

    use ironband_hca::Random;

    use super::*;

    #[test]
    fn packets_come_out_whole_and_in_order_and_are_refused_only_for_want_of_room() {
        const BYTES: usize = 200;
        const DEPTH: usize = 6;
        let (mut memory, mut bytes) = ([MaybeUninit::uninit(); 256], [0; BYTES]);
        let mut queue = Packets::new(&mut Arena::new(&mut memory), &mut bytes, DEPTH).unwrap();
        let (mut expected, mut random) = (VecDeque::new(), Random::new(1, 0));
        let (mut taken, mut has_gaps) = (0, false);
        for step in 0..100_000u32 {
            match random.below(21) {
                0 => {
                    queue.retain(|packet| !packet[0].is_multiple_of(3));
                    expected.retain(|packet: &vec::Vec<u8>| !packet[0].is_multiple_of(3));
                    has_gaps = true;
                }
                1..=10 => assert_eq!(queue.pop(), expected.pop_front().as_deref()),
                _ => {
                    let packet = vec![step as u8; 1 + random.below(60) as usize];
                    if let Some(place) = queue.push(packet.len()) {
                        place.copy_from_slice(&packet);
                        expected.push_back(packet);
                        taken += 1;
                    } else {
                        let is_crowded = queue.used_bytes + 60 + packet.len() > BYTES;
                        assert!(expected.len() == DEPTH || is_crowded || has_gaps);
                    }
                }
            }
            has_gaps &= !expected.is_empty();
            assert_eq!(queue.front(), expected.front().map(|packet| &packet[..]));
            assert_eq!(queue.used_bytes, expected.iter().map(vec::Vec::len).sum());
        }
        assert!(taken > 30_000);
        queue.retain(|_| false);
        assert!(queue.push(BYTES + 1).is_none() && queue.push(BYTES).is_some());
    }
}
