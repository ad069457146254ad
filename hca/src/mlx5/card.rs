//! Resetting, starting, watching and stopping one function of the card.

use core::convert::Infallible;

use super::events::EventQueue;
use super::segment::{REGISTERS, REGISTERS_BYTES_MIN};
use super::{Mlx5, startup};
use crate::dma::Region;
use crate::family::{Card, CommandCounts, RingMemory, Started, Worker};
use crate::pci::{self, Model};
use crate::types::{Fault, FaultReport, Refusal};
use crate::{Limits, Task};

pub struct Function<'m> {
    pub pci: pci::Function<'m>,
    pub model: Model,
}

impl<'m> Card<'m> for Mlx5<'m> {
    type Function = Function<'m>;

    const PORTS_MAX: u8 = 1;
    const PKEY_PER_QP: bool = true;

    fn own_ring_bytes(limits: &Limits) -> usize {
        EventQueue::bytes(limits)
    }

    fn open(&self) -> Result<Function<'m>, Fault> {
        let model = pci::model(self.platform)?;
        if self.platform.bar_len(REGISTERS) < REGISTERS_BYTES_MIN {
            return Err(Fault::Unsupported(
                "BAR 0 is unassigned or could not be mapped; turn on \"Above 4G decoding\"",
            ));
        }
        let mut pci = pci::Function::open(self.platform);
        if !pci.has_function_reset() {
            return Err(Fault::Unsupported(
                "it offers no function-level reset; have the hypervisor show it as a PCI Express device",
            ));
        }
        pci.begin_function_reset();
        Ok(Function { pci, model })
    }

    /// The firmware's own reset would stop every function of the card, in other machines too.
    async fn reset(&self, function: &mut Function<'m>, task: Task<'_>) -> Result<(), Fault> {
        function.pci.reset_function(task).await
    }

    async fn start(
        &self,
        function: &mut Function<'m>,
        worker: Worker<'_>,
        _: Region<'m>,
        own: RingMemory<'m>,
    ) -> Result<Started, Fault> {
        self.pages.after_reset();
        startup::start(self, self.channel(worker), function, own.region).await
    }

    fn started(&self) {
        self.commands.starting.set(false);
    }

    async fn serve_firmware(&self, worker: Worker<'_>) -> Infallible {
        self.pages.serve_firmware(self.channel(worker)).await
    }

    fn has_commands_in_flight(&self) -> bool {
        self.commands.has_commands_in_flight()
    }

    async fn stop(&self, _: &Function<'m>, worker: Worker<'_>) -> Result<(), Refusal> {
        startup::stop(self, self.channel(worker)).await
    }

    fn abandon(&self) {
        self.segment.is_watched.set(false);
        self.commands.abandon();
        self.pages.abandon();
        self.eq.set(None);
    }

    fn release(&self, _: Function<'m>) {}

    fn check_health(&self) -> Result<(), Fault> {
        self.segment.check_health()
    }

    fn fault_report(&self) -> FaultReport {
        self.segment.report()
    }

    fn command_counts(&self) -> CommandCounts {
        self.commands.counts.get()
    }
}
