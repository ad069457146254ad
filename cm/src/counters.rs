//! What happened, and above all what was dropped.

macro_rules! counters {
    ($($name:ident),+ $(,)?) => {
        #[derive(Default)]
        pub(crate) struct Counters {
            $(pub $name: u64,)+
        }

        impl Counters {
            pub fn report(&self, each: &mut dyn FnMut(&'static str, u64)) {
                $(each(stringify!($name), self.$name);)+
            }
        }
    };
}

counters! {
    mad_received,
    mad_sent,
    mad_resent,
    mad_timed_out,
    mad_queue_restarts,
    mad_dropped_malformed,
    mad_dropped_unclaimed,
    mad_dropped_unmatched,
    mad_dropped_agent_full,
    mad_dropped_queue_full,
    mad_dropped_unsendable,
    sma_answered,
    sma_traps_forwarded,
    sma_dropped_busy,
    sma_dropped_route,
    sma_dropped_by_card,
    ibping_answered,
    rmpp_aborted,
    rmpp_dropped_out_of_order,
    sa_requests,
    sa_refusals,
    cm_established,
    cm_rejects_sent,
    cm_rejects_received,
    cm_stale_connections,
    cm_timewait_evicted,
    cm_dropped_backlog_full,
    cm_dropped_unknown_id,
    cm_dropped_wrong_state,
}
