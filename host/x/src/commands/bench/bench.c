/* Linux's side of `./x.py bench`: verbs ADDRESS | echo | discard | stream ADDRESS BYTES.
 * The firmware's side of `verbs` is kernel/x86/examples/bench/verbs.rs. */
#include <arpa/inet.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { ECHO_PORT = 7, DISCARD_PORT = 9, CHUNK_BYTES = 128 << 10 };
enum { MESSAGE_BYTES = 32, BATCH = 16, DEPTH = 32, CQ_ENTRIES = 127, WINDOWS = 9, ROUNDS_PER_WINDOW = 8 };
enum { PAUSE_US = 60000, PATIENCE_MIN_US = 2000, COMPLETION_TIMEOUT_US = 30000000 };
#define SERVICE_PORT "7100"

/* Signs to the instruction counter, counter.c. */
enum { START, SEND, RECEIVE, SEND_COMPLETION, RECEIVE_COMPLETION, KEEP, PHASE };
#define MARK(mark) __asm__ volatile("nopl %c0(%%rax)" ::"i"(0x49420000 + (mark)) : "memory")
#define COUNTED(part, call) ({ MARK(START); int outcome = (call); MARK(part); outcome; })

#define CHECK(condition) \
    ((condition) ? (void)0 : (printf("app: failed: %s (%s)\n", #condition, strerror(errno)), exit(1)))

static long long now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000LL + now.tv_nsec / 1000;
}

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

static int serve(int type, int port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    int server = socket(AF_INET, type, 0);
    CHECK(!bind(server, (struct sockaddr *)&address, sizeof address));
    CHECK(type == SOCK_DGRAM || !listen(server, 1));
    puts("bench: ready");
    return server;
}

static char chunk[CHUNK_BYTES];

static void echo(void)
{
    for (int server = serve(SOCK_DGRAM, ECHO_PORT);;) {
        struct sockaddr_in peer;
        socklen_t size = sizeof peer;
        ssize_t bytes = recvfrom(server, chunk, sizeof chunk, 0, (struct sockaddr *)&peer, &size);
        CHECK(bytes >= 0 && sendto(server, chunk, bytes, 0, (struct sockaddr *)&peer, size) == bytes);
    }
}

static void discard(void)
{
    for (int server = serve(SOCK_STREAM, DISCARD_PORT);;) {
        int peer = accept(server, NULL, NULL);
        long long total = 0;
        for (ssize_t bytes; (bytes = read(peer, chunk, sizeof chunk)); total += bytes)
            CHECK(bytes > 0);
        close(peer);
        printf("bench: discarded bytes=%lld\n", total);
    }
}

/* From the first byte until the peer has taken the last. */
static void stream(const char *server, long long total)
{
    struct sockaddr_in address = {AF_INET, htons(DISCARD_PORT), {inet_addr(server)}, {0}};
    int peer = socket(AF_INET, SOCK_STREAM, 0);
    memset(chunk, 0x5a, sizeof chunk);
    CHECK(!connect(peer, (struct sockaddr *)&address, sizeof address));
    long long started = now_us();
    for (long long left = total, bytes; left; left -= bytes)
        CHECK((bytes = write(peer, chunk, left < CHUNK_BYTES ? left : CHUNK_BYTES)) > 0);
    CHECK(!shutdown(peer, SHUT_WR) && read(peer, chunk, 1) == 0);
    printf("result bytes=%lld time_us=%lld\n", total, now_us() - started);
}

int main(int count, char **words)
{
    if (count == 3 && !strcmp(words[1], "verbs")) {
        for (int inlined = 0; inlined < 2; inlined++) {
            verbs_case(words[2], 1, inlined);
            verbs_case(words[2], BATCH, inlined);
        }
        puts("bench: done");
    } else if (count == 2 && !strcmp(words[1], "echo")) {
        echo();
    } else if (count == 2 && !strcmp(words[1], "discard")) {
        discard();
    } else {
        CHECK(count == 4 && !strcmp(words[1], "stream"));
        stream(words[2], atoll(words[3]));
    }
}
