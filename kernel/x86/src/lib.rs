//! The x86-64 machine layer: boots by PVH or multiboot2, finds the card, and runs a node on it.
//!
//! A firmware is a `no_std`, `no_main` binary that names its application with [`entry!`] and is
//! built with `--target x86_64-unknown-none`. It needs no linker script, build script or flags.
//! The whole API of `ironband-kernel` is exported here too, so this is its only dependency.

#![no_std]

#[cfg(test)]
extern crate std;

#[cfg(any(test, target_os = "none"))]
#[cfg_attr(
    test,
    allow(dead_code, reason = "its callers do not build on the host")
)]
mod logic;

core::cfg_select! {
    target_os = "none" => {
        mod acpi;
        mod boot;
        mod clock;
        mod console;
        mod cpu;
        mod fatal;
        mod idle;
        mod memory;
        mod pci;
        mod power;
        mod run;

        #[doc(hidden)]
        pub use boot::Computer;
        pub use cpu::cycles;
        pub use run::{MemoryUse, memory_use};
    }
    _ => {}
}

pub use ironband_kernel::*;

/// Makes this binary a firmware.
///
/// `entry!(main)` runs `async fn main(node: Node<'static>) -> Result<(), impl Display>` beside
/// the node's console and services, which go on after it ends. `entry!(main, limits)` also sizes
/// the pools. `entry!()` runs the node alone.
#[macro_export]
macro_rules! entry {
    () => {
        $crate::entry!(@define |computer| computer.run_appliance());
    };
    (@define |$computer:ident| $body:expr) => {
        #[cfg(not(target_os = "none"))]
        compile_error!("an Ironband firmware is built with `--target x86_64-unknown-none`");

        #[cfg(target_os = "none")]
        #[unsafe(no_mangle)]
        fn __ironband_main($computer: $crate::Computer) -> ! {
            $body
        }
    };
    ($main:expr $(,)?) => {
        $crate::entry!($main, $crate::Limits::DEFAULT);
    };
    ($main:expr, $limits:expr $(,)?) => {
        $crate::entry!(@define |computer| computer.run(&$limits, $main));
    };
}
