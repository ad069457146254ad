//! IP over InfiniBand as a smoltcp device.

#![no_std]
