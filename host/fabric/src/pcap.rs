//! Captures that Wireshark opens: pcap files of ERF records, as `ibdump` writes them.

use std::io::{self, Write};
use std::time::Duration;

use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use pcap_file::{DataLink, Endianness};

use crate::{Captured, SECOND};

const ERF_HEADER_BYTES: usize = 16;
const ERF_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 0x04;

/// Writes captured packets to a file.
pub struct Writer<W: Write> {
    file: PcapWriter<W>,
    epoch: Duration,
}

impl<W: Write> Writer<W> {
    /// Writes the file's header. The fabric's time 0 is shown as the start of 1970.
    pub fn new(output: W) -> io::Result<Self> {
        Self::with_epoch(output, Duration::ZERO)
    }

    /// The same, with time 0 shown as `epoch` after the start of 1970.
    pub fn with_epoch(output: W, epoch: Duration) -> io::Result<Self> {
        let header = PcapHeader {
            datalink: DataLink::ERF,
            endianness: Endianness::Little,
            ..PcapHeader::default()
        };
        Ok(Self {
            file: PcapWriter::with_header(output, header).map_err(io::Error::other)?,
            epoch,
        })
    }

    pub fn write(&mut self, captured: &Captured) -> io::Result<()> {
        let time = self
            .epoch
            .saturating_add(Duration::from_nanos(captured.time));
        let fraction = (u64::from(time.subsec_nanos()) << 32) / SECOND;
        let wire = captured.packet.bytes();
        let length = ERF_HEADER_BYTES + wire.len();
        let mut record = Vec::with_capacity(length);
        record.extend((time.as_secs() << 32 | fraction).to_le_bytes());
        record.extend([ERF_INFINIBAND, ERF_VARYING_LENGTH]);
        record.extend((length as u16).to_be_bytes());
        record.extend(0u16.to_be_bytes()); // No record was lost.
        record.extend((wire.len() as u16).to_be_bytes());
        record.extend_from_slice(wire);
        let packet = PcapPacket::new(time, length as u32, &record[..]).map_err(io::Error::other)?;
        self.file
            .write_packet(&packet)
            .map(drop)
            .map_err(io::Error::other)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush().map_err(io::Error::other)
    }

    pub fn into_inner(self) -> W {
        self.file.into_inner()
    }
}
