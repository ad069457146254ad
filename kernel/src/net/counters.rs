//! What the IP layer counts.

ironband_hca::counters! {
    "net.":
    icmp_echo_requests,
    udp_echoed,
    udp_discarded,
    tcp_echoed_bytes,
    tcp_discarded_bytes,
    /// SYNs that were given a socket.
    tcp_incoming,
    tcp_reset_by_peer,
    tcp_timed_out,
    /// Half-open and TIME-WAIT sockets taken back for a new connection.
    tcp_reclaimed,
    drop_malformed,
    drop_not_our_address,
    drop_unknown_protocol,
    /// Echo replies that no ping is waiting for.
    drop_icmp_no_socket,
    /// ICMP messages other than echoes, such as errors and router advertisements.
    drop_icmp_other,
    drop_udp_no_socket,
    /// Datagrams whose echo could start a loop between two services.
    drop_udp_echo_loop,
    drop_socket_queue_full,
    drop_tcp_no_socket,
    drop_tcp_pool_full,
}
