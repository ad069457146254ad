/* `bench-rpc CONNECTIONS` sends each request back, with one CQ and its completion channel. The
 * firmware's side, which has the same marks, is kernel/x86/examples/bench/rpc.rs. */
#include <rdma/rdma_cma.h>

#include "bench.h"

enum { CONNECTIONS_MAX = 100, REQUESTS = 4000, DEPTH = 16, RECEIVES = 2, BATCH = 16 };
/* Replies go inline, and only a few ask for a completion. */
enum { SIGNAL_EVERY = DEPTH / 2 };

static struct connection {
    struct rdma_cm_id *id;
    unsigned replies;
} connections[CONNECTIONS_MAX];
static char buffers[CONNECTIONS_MAX * RECEIVES][MESSAGE_BYTES];
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_mr *region;

static void post_receive(size_t buffer)
{
    struct ibv_sge place = {(uintptr_t)buffers[buffer], MESSAGE_BYTES, region->lkey};
    struct ibv_recv_wr receive = {.wr_id = buffer, .sg_list = &place, .num_sge = 1}, *bad;
    CHECK(!ibv_post_recv(connections[buffer / RECEIVES].id->qp, &receive, &bad));
}

static void reply(size_t buffer, uint32_t bytes)
{
    struct connection *connection = &connections[buffer / RECEIVES];
    struct ibv_sge place = {(uintptr_t)buffers[buffer], bytes, 0};
    struct ibv_send_wr *bad, send = {
        .sg_list = &place, .num_sge = 1, .opcode = IBV_WR_SEND,
        .send_flags = IBV_SEND_INLINE | (++connection->replies % SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED)};
    CHECK(!ibv_post_send(connection->id->qp, &send, &bad));
    post_receive(buffer);
}

static void answer_all(void)
{
    unsigned events = 0;
    for (int answered = 0, found; answered < REQUESTS; events++) {
        struct ibv_wc done[BATCH];
        void *context;
        CHECK(!ibv_get_cq_event(channel, &cq, &context) && !ibv_req_notify_cq(cq, 0));
        do {
            CHECK((found = ibv_poll_cq(cq, BATCH, done)) >= 0);
            for (int index = 0; index < found; index++) {
                CHECK(!done[index].status);
                if (done[index].opcode != IBV_WC_RECV)
                    continue;
                if (++answered == 1 || answered == REQUESTS)
                    MARK(PHASE);
                reply(done[index].wr_id, done[index].byte_len);
            }
        } while (found == BATCH);
    }
    ibv_ack_cq_events(cq, events);
}

static void accept_one(struct rdma_cm_id *id, size_t index)
{
    if (!cq) {
        CHECK((channel = ibv_create_comp_channel(id->verbs)));
        CHECK((cq = ibv_create_cq(id->verbs, CONNECTIONS_MAX * 2 * DEPTH, NULL, channel, 0)));
        struct ibv_pd *pd = ibv_alloc_pd(id->verbs);
        CHECK(pd && (region = ibv_reg_mr(pd, buffers, sizeof buffers, IBV_ACCESS_LOCAL_WRITE)));
        CHECK(!ibv_req_notify_cq(cq, 0));
    }
    struct ibv_qp_init_attr shape = {
        .send_cq = cq, .recv_cq = cq, .cap = {DEPTH, DEPTH, 1, 1, MESSAGE_BYTES}, .qp_type = IBV_QPT_RC};
    CHECK(!rdma_create_qp(id, region->pd, &shape));
    connections[index] = (struct connection){id, 0};
    for (int receive = 0; receive < RECEIVES; receive++)
        post_receive(index * RECEIVES + receive);
    CHECK(!rdma_accept(id, NULL));
}

/* Accepts and closes connections, until there have been `count` events of the kind `last`. */
static void manage(struct rdma_event_channel *events, enum rdma_cm_event_type last, int count)
{
    for (int accepted = 0; count;) {
        struct rdma_cm_event *next, event;
        CHECK(!rdma_get_cm_event(events, &next));
        event = *next;
        CHECK(!rdma_ack_cm_event(next));
        count -= event.event == last;
        if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
            if (!accepted)
                MARK(PHASE);
            accept_one(event.id, accepted++);
        } else if (event.event == RDMA_CM_EVENT_DISCONNECTED) {
            rdma_disconnect(event.id);
            rdma_destroy_qp(event.id);
            CHECK(!rdma_destroy_id(event.id));
        } else {
            CHECK(event.event == RDMA_CM_EVENT_ESTABLISHED);
        }
    }
}

int main(int count, char **words)
{
    CHECK(count == 2 && atoi(words[1]) <= CONNECTIONS_MAX);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(SERVICE_PORT))};
    struct rdma_event_channel *events = rdma_create_event_channel();
    struct rdma_cm_id *listener;
    CHECK(events && !rdma_create_id(events, &listener, NULL, RDMA_PS_TCP));
    CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, CONNECTIONS_MAX));
    puts("bench: ready");
    for (;;) {
        manage(events, RDMA_CM_EVENT_ESTABLISHED, atoi(words[1]));
        answer_all();
        manage(events, RDMA_CM_EVENT_DISCONNECTED, atoi(words[1]));
        MARK(PHASE);
        puts("bench: done");
    }
}
