//! A simulated InfiniBand fabric: links, switches and a subnet manager.
