/* `bench-verbs ADDRESS`. The firmware's side is kernel/x86/examples/bench/verbs.rs. */
#include <rdma/rdma_cma.h>

#include "bench.h"

enum { BATCH = 16, DEPTH = 32, CQ_ENTRIES = 127, WINDOWS = 9, ROUNDS_PER_WINDOW = 8 };
enum { PAUSE_US = 60000, PATIENCE_MIN_US = 2000, COMPLETION_TIMEOUT_US = 30000000 };

static struct { char out[BATCH][MESSAGE_BYTES], in[BATCH][MESSAGE_BYTES]; } messages;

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
    CHECK(!COUNTED(SEND, ibv_post_send(id->qp, sends, &bad_send)));
    usleep(patience_us);

    int sends_done = COUNTED(SEND_COMPLETION, ibv_poll_cq(id->send_cq, count, sent));
    int receives_done = COUNTED(RECEIVE_COMPLETION, ibv_poll_cq(id->recv_cq, count, received));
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

static void verbs_case(const char *server, int count, bool inlined)
{
    struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP}, *address;
    struct ibv_qp_init_attr shape = {.cap = {DEPTH, DEPTH, 1, 1, inlined ? MESSAGE_BYTES : 0}};
    struct rdma_cm_id *id;
    CHECK(!rdma_getaddrinfo(server, SERVICE_PORT, &hints, &address));
    CHECK(!rdma_create_ep(&id, address, NULL, NULL));
    /* Of the firmware's size, since the card reads a CQ's record once a lap. */
    shape.qp_type = IBV_QPT_RC;
    CHECK((shape.send_cq = id->send_cq = ibv_create_cq(id->verbs, CQ_ENTRIES, NULL, NULL, 0)));
    CHECK((shape.recv_cq = id->recv_cq = ibv_create_cq(id->verbs, CQ_ENTRIES, NULL, NULL, 0)));
    CHECK(!rdma_create_qp(id, NULL, &shape));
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

int main(int count, char **words)
{
    CHECK(count == 2);
    for (int inlined = 0; inlined < 2; inlined++) {
        verbs_case(words[1], 1, inlined);
        verbs_case(words[1], BATCH, inlined);
    }
    puts("bench: done");
}
