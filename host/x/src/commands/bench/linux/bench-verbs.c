/* `bench-verbs ADDRESS classic|fastest`. The firmware's side is kernel/x86/examples/bench/verbs.rs.
 * `fastest` takes the extended calls and no locks, which only the mlx5 provider offers. */
#include <pthread.h>
#include <rdma/rdma_cma.h>

#include "bench.h"

enum { BATCH = 16, DEPTH = 32, CQ_ENTRIES = 127, WIDE_CQ_ENTRIES = 63, WINDOWS = 9, ROUNDS_PER_WINDOW = 8 };
enum { PAUSE_US = 60000, PATIENCE_MIN_US = 2000, COMPLETION_TIMEOUT_US = 30000000 };

static struct { char out[BATCH][MESSAGE_BYTES], in[BATCH][MESSAGE_BYTES]; } messages;
/* All NULL for the classic calls. */
static struct { struct ibv_qp_ex *qp; struct ibv_cq_ex *sends, *receives; } extended;

#define INLINED static inline __attribute__((always_inline))

INLINED int post_extended(struct ibv_qp_ex *qp, uint32_t key, int count, bool inlined)
{
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    for (char (*out)[MESSAGE_BYTES] = messages.out; out != messages.out + count; out++) {
        ibv_wr_send(qp);
        if (inlined)
            ibv_wr_set_inline_data(qp, out, MESSAGE_BYTES);
        else
            ibv_wr_set_sge(qp, key, (uintptr_t)out, MESSAGE_BYTES);
    }
    return ibv_wr_complete(qp);
}

/* Reads no more of a completion than its check needs. */
INLINED int poll_extended(struct ibv_cq_ex *cq, int count, struct ibv_wc *into, bool with_len)
{
    static struct ibv_poll_cq_attr plain;
    int found = 0;
    if (ibv_start_poll(cq, &plain))
        return 0;
    do {
        into[found].status = cq->status;
        if (with_len)
            into[found].byte_len = ibv_wc_read_byte_len(cq);
    } while (++found < count && !ibv_next_poll(cq));
    ibv_end_poll(cq);
    return found;
}

/* Sends `count` messages and checks their echoes. True if one poll of each queue found them all. */
static bool one_round(struct rdma_cm_id *id, uint32_t key, int count, bool inlined, size_t first, int patience_us)
{
    struct ibv_sge out[BATCH], in[BATCH];
    struct ibv_send_wr sends[BATCH], *bad_send;
    struct ibv_recv_wr receives[BATCH], *bad_receive;
    struct ibv_wc sent[BATCH], received[BATCH];
    for (int index = 0; index < count; index++) {
        size_t number = first + index;
        for (int at = 0; at < MESSAGE_BYTES; at++)
            messages.out[index][at] = at;
        memcpy(messages.out[index], &number, sizeof number);
        bool last = index == count - 1;
        out[index] = (struct ibv_sge){(uintptr_t)messages.out[index], MESSAGE_BYTES, key};
        in[index] = (struct ibv_sge){(uintptr_t)messages.in[index], MESSAGE_BYTES, key};
        sends[index] = (struct ibv_send_wr){
            .next = last ? NULL : &sends[index + 1], .sg_list = &out[index], .num_sge = 1,
            .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED | (inlined ? IBV_SEND_INLINE : 0)};
        receives[index] = (struct ibv_recv_wr){
            .next = last ? NULL : &receives[index + 1], .sg_list = &in[index], .num_sge = 1};
    }
    CHECK(!COUNTED(RECEIVE, ibv_post_recv(id->qp, receives, &bad_receive)));
    if (!extended.qp)
        CHECK(!COUNTED(SEND, ibv_post_send(id->qp, sends, &bad_send)));
    else if (inlined)
        CHECK(!COUNTED(SEND, post_extended(extended.qp, key, count, true)));
    else
        CHECK(!COUNTED(SEND, post_extended(extended.qp, key, count, false)));
    usleep(patience_us);

    int sends_done, receives_done;
    if (extended.qp) {
        sends_done = COUNTED(SEND_COMPLETION, poll_extended(extended.sends, count, sent, false));
        receives_done = COUNTED(RECEIVE_COMPLETION, poll_extended(extended.receives, count, received, true));
    } else {
        sends_done = COUNTED(SEND_COMPLETION, ibv_poll_cq(id->send_cq, count, sent));
        receives_done = COUNTED(RECEIVE_COMPLETION, ibv_poll_cq(id->recv_cq, count, received));
    }
    bool whole = sends_done == count && receives_done == count;
    if (whole)
        MARK(KEEP);
    for (long long started = now_us(); sends_done != count || receives_done != count;) {
        CHECK(sends_done >= 0 && receives_done >= 0 && now_us() - started < COMPLETION_TIMEOUT_US);
        usleep(patience_us);
        sends_done += ibv_poll_cq(id->send_cq, count - sends_done, sent + sends_done);
        receives_done += ibv_poll_cq(id->recv_cq, count - receives_done, received + receives_done);
    }
    for (int index = 0; index < count; index++)
        CHECK(!sent[index].status && !received[index].status && received[index].byte_len == MESSAGE_BYTES &&
              !memcmp(messages.in[index], messages.out[index], MESSAGE_BYTES));
    return whole;
}

/* CQs have the firmware's size, since the card reads a CQ's record once a lap. */
static void open_classic(struct rdma_cm_id *id, struct ibv_qp_cap room)
{
    struct ibv_qp_init_attr shape = {.cap = room, .qp_type = IBV_QPT_RC};
    CHECK((shape.send_cq = id->send_cq = ibv_create_cq(id->verbs, CQ_ENTRIES, NULL, NULL, 0)));
    CHECK((shape.recv_cq = id->recv_cq = ibv_create_cq(id->verbs, CQ_ENTRIES, NULL, NULL, 0)));
    CHECK(!rdma_create_qp(id, NULL, &shape));
}

/* A QP in a thread domain takes no lock, and has a BlueFlame register of its own. */
static void open_fastest(struct rdma_cm_id *id, struct ibv_qp_cap room)
{
    struct ibv_parent_domain_init_attr parent = {
        .pd = id->pd, .td = ibv_alloc_td(id->verbs, &(struct ibv_td_init_attr){0})};
    struct ibv_cq_init_attr_ex cq = {
        .cqe = WIDE_CQ_ENTRIES, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN,
        .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED};
    struct ibv_qp_init_attr_ex shape = {
        .cap = room, .qp_type = IBV_QPT_RC, .send_ops_flags = IBV_QP_EX_WITH_SEND,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS};
    CHECK(parent.td && (shape.pd = ibv_alloc_parent_domain(id->verbs, &parent)));
    CHECK((extended.sends = ibv_create_cq_ex(id->verbs, &cq)));
    CHECK((extended.receives = ibv_create_cq_ex(id->verbs, &cq)));
    shape.send_cq = id->send_cq = ibv_cq_ex_to_cq(extended.sends);
    shape.recv_cq = id->recv_cq = ibv_cq_ex_to_cq(extended.receives);
    CHECK(!rdma_create_qp_ex(id, &shape) && (extended.qp = ibv_qp_to_qp_ex(id->qp)));
}

static void verbs_case(const char *server, bool fastest, int count, bool inlined)
{
    struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP}, *address;
    struct ibv_qp_cap room = {DEPTH, DEPTH, 1, 1, inlined ? MESSAGE_BYTES : 0};
    struct rdma_cm_id *id;
    CHECK(!rdma_getaddrinfo(server, SERVICE_PORT, &hints, &address));
    CHECK(!rdma_create_ep(&id, address, NULL, NULL));
    (fastest ? open_fastest : open_classic)(id, room);
    struct ibv_mr *region = ibv_reg_mr(id->pd, &messages, sizeof messages, IBV_ACCESS_LOCAL_WRITE);
    CHECK(region && !rdma_connect(id, NULL));
    size_t sent = 0;
    int patience_us = PATIENCE_MIN_US;
    MARK(PHASE);
    for (int window = 0; window <= WINDOWS; window++) {
        printf("bench: window messages=%zu\n", sent);
        usleep(PAUSE_US);
        for (int kept = 0; window < WINDOWS && kept < ROUNDS_PER_WINDOW; sent += count) {
            bool whole = one_round(id, region->lkey, count, inlined, sent, patience_us);
            patience_us = whole ? patience_us * 15 / 16 : patience_us * 2;
            if (patience_us < PATIENCE_MIN_US)
                patience_us = PATIENCE_MIN_US;
            kept += whole;
        }
    }
    CHECK(!rdma_disconnect(id) && !ibv_dereg_mr(region));
    rdma_destroy_ep(id);
    rdma_freeaddrinfo(address);
}

/* A last phase, whose "send" is one use of the kind of lock that the providers take. */
static void lock_case(void)
{
    static pthread_spinlock_t lock;
    CHECK(!pthread_spin_init(&lock, PTHREAD_PROCESS_PRIVATE));
    MARK(PHASE);
    for (int round = 0; round < ROUNDS_PER_WINDOW; round++) {
        CHECK(!COUNTED(SEND, (pthread_spin_lock(&lock), pthread_spin_unlock(&lock), 0)));
        MARK(KEEP);
    }
}

int main(int count, char **words)
{
    CHECK(count == 3);
    bool fastest = !strcmp(words[2], "fastest");
    for (int inlined = 0; inlined < 2; inlined++) {
        verbs_case(words[1], fastest, 1, inlined);
        verbs_case(words[1], fastest, BATCH, inlined);
    }
    lock_case();
    puts("bench: done");
}
