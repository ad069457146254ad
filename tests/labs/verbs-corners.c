/* Drives, through libibverbs, the parts of the card that no stock tool reaches. It connects QPs on
 * port 1 to QPs on port 2 of one card, so both ports must be active. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            printf("line %d failed: %s\n", __LINE__, #condition);                                  \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

enum {
    BYTES = 16384,
    HALF = BYTES / 2,
    DEADLINE_SECONDS = 20,
    ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                 IBV_ACCESS_REMOTE_ATOMIC,
};

struct end {
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    int port;
};

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *region;
static char *memory; /* Requests use the first half, and their targets the second. */
static struct end near, far;

static struct end create_end(int port, struct ibv_srq *srq)
{
    struct end end = {.cq = ibv_create_cq(context, 7, NULL, NULL, 0), .port = port};
    struct ibv_qp_init_attr shape = {
        .send_cq = end.cq, .recv_cq = end.cq, .srq = srq, .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = 32, .max_recv_wr = 32, .max_send_sge = 3, .max_recv_sge = 3,
                .max_inline_data = 200},
    };
    CHECK(end.cq && (end.qp = ibv_create_qp(pd, &shape)));
    return end;
}

static void connect_end(struct end end, struct end peer)
{
    struct ibv_port_attr port;
    CHECK(!ibv_query_port(context, peer.port, &port));
    struct ibv_qp_attr a = {
        .qp_state = IBV_QPS_INIT, .port_num = end.port, .qp_access_flags = ALL_RIGHTS,
        .path_mtu = IBV_MTU_1024, .dest_qp_num = peer.qp->qp_num, .rq_psn = 0xfffffe,
        .sq_psn = 0xfffffe, .max_dest_rd_atomic = 2, .max_rd_atomic = 2, .min_rnr_timer = 1,
        .timeout = 14, .retry_cnt = 1, .rnr_retry = 2,
        .ah_attr = {.dlid = port.lid, .port_num = end.port},
    };
    CHECK(!ibv_modify_qp(end.qp, &a,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    a.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(end.qp, &a,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    a.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(end.qp, &a,
                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                             IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void begin(const char *name, int far_port, struct ibv_srq *srq)
{
    puts(name);
    for (int i = 0; i < BYTES; i++)
        memory[i] = i < HALF ? 1 + i % 251 : 0;
    near = create_end(1, NULL);
    far = create_end(far_port, srq);
    connect_end(near, far);
    connect_end(far, near);
}

static void finish(void)
{
    CHECK(!ibv_destroy_qp(near.qp) && !ibv_destroy_qp(far.qp));
    CHECK(!ibv_destroy_cq(near.cq) && !ibv_destroy_cq(far.cq));
}

static struct ibv_sge piece(int offset, int length)
{
    return (struct ibv_sge){(uintptr_t)memory + offset, length, region->lkey};
}

/* Posts the first `length` bytes, in two pieces unless they are an atomic's result. */
static void post(enum ibv_wr_opcode opcode, int length, int flags)
{
    int is_atomic = opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    int cut = is_atomic ? length : length / 3;
    struct ibv_sge pieces[] = {piece(0, cut), piece(cut, length - cut)};
    struct ibv_send_wr *bad, request = {
        .opcode = opcode, .sg_list = pieces, .num_sge = length == 0 ? 0 : 2 - is_atomic,
        .send_flags = flags | IBV_SEND_SIGNALED, .imm_data = 0x01020304,
    };
    if (is_atomic)
        request.wr.atomic = (typeof(request.wr.atomic)){(uintptr_t)memory + HALF, 5, 9, region->rkey};
    else
        request.wr.rdma = (typeof(request.wr.rdma)){(uintptr_t)memory + HALF, region->rkey};
    CHECK(!ibv_post_send(near.qp, &request, &bad));
}

static void post_receive(int length)
{
    struct ibv_sge pieces[] = {piece(HALF, 10), piece(HALF + 10, length - 10)};
    struct ibv_recv_wr *bad, request = {.sg_list = pieces, .num_sge = 2};
    CHECK(far.qp->srq ? !ibv_post_srq_recv(far.qp->srq, &request, &bad)
                      : !ibv_post_recv(far.qp, &request, &bad));
}

static struct ibv_wc await(struct end end, enum ibv_wc_status status)
{
    struct ibv_wc completion;
    time_t deadline = time(NULL) + DEADLINE_SECONDS;
    while (ibv_poll_cq(end.cq, 1, &completion) == 0)
        CHECK(time(NULL) < deadline);
    if (completion.status != status)
        puts(ibv_wc_status_str(completion.status));
    CHECK(completion.status == status);
    return completion;
}

static void await_event(enum ibv_event_type type)
{
    struct ibv_async_event event;
    CHECK(!ibv_get_async_event(context, &event));
    CHECK(event.event_type == type);
    ibv_ack_async_event(&event);
}

static void move(struct end end, enum ibv_qp_state state, int mask)
{
    struct ibv_qp_attr a = {.qp_state = state, .en_sqd_async_notify = 1};
    CHECK(!ibv_modify_qp(end.qp, &a, IBV_QP_STATE | mask));
}

static void forms_of_request(int far_port)
{
    begin("forms of request", far_port, NULL);
    const int lengths[] = {0, 40, 180, 5000};
    for (int i = 0; i < 4; i++) {
        int length = lengths[i], flags = IBV_SEND_SOLICITED | (length < 200 ? IBV_SEND_INLINE : 0);
        for (int writes = 0; writes < 2; writes++) {
            memset(memory + HALF, 0, HALF);
            post_receive(HALF);
            post(writes ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_SEND_WITH_IMM, length, flags);
            struct ibv_wc received = await(far, IBV_WC_SUCCESS);
            CHECK(received.byte_len == (unsigned)length && received.imm_data == 0x01020304);
            CHECK(!memcmp(memory, memory + HALF, length));
            await(near, IBV_WC_SUCCESS);
        }
    }
    memset(memory, 0, HALF);
    post(IBV_WR_RDMA_READ, 5000, 0);
    post(IBV_WR_RDMA_WRITE, 5000, IBV_SEND_FENCE);
    CHECK(await(near, IBV_WC_SUCCESS).byte_len == 5000);
    await(near, IBV_WC_SUCCESS);
    CHECK(memory[4999] != 0 && !memcmp(memory, memory + HALF, 5000));

    uint64_t *target = (uint64_t *)(memory + HALF);
    *target = 0;
    post(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, 0);
    post(IBV_WR_ATOMIC_CMP_AND_SWP, 8, 0);
    await(near, IBV_WC_SUCCESS);
    await(near, IBV_WC_SUCCESS);
    CHECK(*target == 9 && *(uint64_t *)memory == 5);
    finish();
}

static void errors(void)
{
    begin("no receive posted", 2, NULL);
    post(IBV_WR_SEND, 100, 0);
    await(near, IBV_WC_RNR_RETRY_EXC_ERR);
    post(IBV_WR_SEND, 100, 0);
    await(near, IBV_WC_WR_FLUSH_ERR);
    finish();

    begin("a silent peer", 2, NULL);
    post_receive(100);
    move(far, IBV_QPS_ERR, 0);
    await(far, IBV_WC_WR_FLUSH_ERR);
    post(IBV_WR_SEND, 100, 0);
    await(near, IBV_WC_RETRY_EXC_ERR);
    finish();

    begin("a short receive", 2, NULL);
    post_receive(50);
    post(IBV_WR_SEND, 100, 0);
    await(far, IBV_WC_LOC_LEN_ERR);
    await(near, IBV_WC_REM_INV_REQ_ERR);
    finish();

    begin("a region that has shrunk", 2, NULL);
    CHECK(!ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, memory, HALF + 2000, 0));
    post(IBV_WR_RDMA_READ, 0, 0);
    await(near, IBV_WC_SUCCESS);
    post(IBV_WR_RDMA_WRITE, 2001, 0);
    await(near, IBV_WC_REM_ACCESS_ERR);
    await_event(IBV_EVENT_QP_ACCESS_ERR);
    CHECK(memory[HALF] == 0);
    CHECK(!ibv_rereg_mr(region, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, memory, BYTES, 0));
    finish();
}

static void queues(void)
{
    struct ibv_srq_init_attr shape = {.attr = {.max_wr = 32, .max_sge = 2}};
    struct ibv_srq *srq = ibv_create_srq(pd, &shape);
    CHECK(srq);
    begin("resizing, draining and an SRQ's events", 2, srq);
    for (int i = 0; i < 22; i++)
        post_receive(100);
    CHECK(!ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 4}, IBV_SRQ_LIMIT));
    for (int i = 0; i < 20; i++) {
        if (i == 5)
            CHECK(!ibv_resize_cq(far.cq, 40));
        post(IBV_WR_SEND, 30 + i, 0);
        await(near, IBV_WC_SUCCESS);
    }
    for (unsigned i = 0; i < 20; i++)
        CHECK(await(far, IBV_WC_SUCCESS).byte_len == 30 + i);
    await_event(IBV_EVENT_SRQ_LIMIT_REACHED);
    move(near, IBV_QPS_SQD, IBV_QP_EN_SQD_ASYNC_NOTIFY);
    await_event(IBV_EVENT_SQ_DRAINED);
    post(IBV_WR_SEND, 30, 0);
    move(near, IBV_QPS_RTS, 0);
    await(near, IBV_WC_SUCCESS);
    move(far, IBV_QPS_ERR, 0);
    await_event(IBV_EVENT_QP_LAST_WQE_REACHED);
    finish();
    CHECK(!ibv_destroy_srq(srq));
}

int main(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])));
    CHECK((pd = ibv_alloc_pd(context)) && (memory = aligned_alloc(4096, BYTES)));
    CHECK((region = ibv_reg_mr(pd, memory, BYTES, ALL_RIGHTS)));
    forms_of_request(2);
    forms_of_request(1);
    errors();
    queues();
    puts("all corners passed");
    return 0;
}
