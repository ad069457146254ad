//! What was sent, received and dropped. Every drop has a counter.

macro_rules! counters {
    ($($name:ident),* $(,)?) => {
        #[derive(Default)]
        pub(crate) struct Counters {
            $(pub(crate) $name: u64,)*
        }

        impl Counters {
            pub(crate) fn report(&self, each: &mut dyn FnMut(&'static str, u64)) {
                $(each(concat!("ipoib.", stringify!($name)), self.$name);)*
            }
        }
    };
}

// docs/ipoib.md says what each one means.
counters! {
    rx_datagrams,
    rx_connected,
    rx_checksums_offloaded,
    rx_reassembled,
    rx_drop_error,
    rx_drop_link_down,
    rx_drop_own_multicast,
    rx_drop_unknown_type,
    rx_drop_malformed,
    rx_drop_checksum,
    rx_drop_bad_fragment,
    rx_drop_incomplete,
    rx_drop_solicitation_rate,
    rx_drop_dhcp,
    tx_datagrams,
    tx_connected,
    tx_loopback,
    tx_checksums_offloaded,
    tx_fragments,
    tx_drop_error,
    tx_drop_link_down,
    tx_drop_no_route,
    tx_drop_no_buffer,
    tx_drop_too_large,
    tx_drop_unresolved,
    tx_drop_queue_full,
    tx_drop_table_full,
    tx_drop_no_group,
    solicitations_sent,
    address_conflicts,
    neighbours_evicted,
    path_queries,
    path_failures,
    joins,
    join_failures,
    queue_failures,
    connections_opened,
    connections_accepted,
    connections_refused,
    connections_failed,
    connections_reclaimed,
    leases,
}
