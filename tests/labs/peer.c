/*
 * Linux's half of the interop lab, for what no stock tool does. The firmware's half is
 * kernel/x86/examples/interop.rs, and each is both a server and a client of the other.
 *
 *   peer serve
 *   peer CASE ADDRESS
 *
 * A request's private data is the name of its case. Exits 0 if the case went as it should.
 */
#include <arpa/inet.h>
#include <endian.h>
#include <rdma/rdma_cma.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	CONNECTION_PORT = 7100,
	DATAGRAM_PORT = 7101,
	UNUSED_PORT = 7102,
	REGION_BYTES = 4096,
	WORD_BYTES = 8,
	WRITTEN_BYTE = 0x5a,
	GRH_BYTES = 40,
	RESOLVE_MS = 10000,
	REJECT_NO_LISTENER = 8,
	REJECT_CONSUMER = 28,
	SIDR_UNSUPPORTED = 1,
};

/* The word at the start of a region: at first, after the addition, and after the swap. */
static const uint64_t FIRST = 1000, ADDED = 1234, SWAPPED = 0x1122334455667788;
static const char REFUSAL[] = "not today", GREETING[] = "hello by datagram";

/* The private data of a REP, big-endian. */
struct __attribute__((packed)) key {
	uint64_t address;
	uint32_t rkey;
};

static struct rdma_event_channel *channel;
static _Alignas(WORD_BYTES) uint8_t region[REGION_BYTES];

#define CHECK(condition)                                                                 \
	do {                                                                             \
		if (!(condition)) {                                                      \
			fprintf(stderr, "peer.c:%d: not so: %s (%m)\n", __LINE__, #condition); \
			exit(1);                                                         \
		}                                                                        \
	} while (0)

static void fill(uint8_t *bytes, uint64_t word, int written)
{
	for (int i = 0; i < REGION_BYTES; i++)
		bytes[i] = written ? WRITTEN_BYTE : i % 251;
	memcpy(bytes, &word, WORD_BYTES);
}

static int region_holds(uint64_t word, int written)
{
	uint8_t expected[REGION_BYTES];

	fill(expected, word, written);
	return !memcmp(region, expected, REGION_BYTES);
}

/* An event that has been acknowledged, with its own copy of the private data. */
struct event {
	struct rdma_cm_event cm;
	char data[256];
};

static struct event next_event(void)
{
	struct rdma_cm_event *cm;
	struct event event = { 0 };

	do {
		CHECK(!rdma_get_cm_event(channel, &cm));
		event.cm = *cm;
		if (cm->param.conn.private_data)
			memcpy(event.data, cm->param.conn.private_data, cm->param.conn.private_data_len);
		rdma_ack_cm_event(cm);
	} while (event.cm.event == RDMA_CM_EVENT_TIMEWAIT_EXIT);
	return event;
}

static struct event expect(enum rdma_cm_event_type type)
{
	struct event event = next_event();

	if (event.cm.event != type)
		fprintf(stderr, "got %s, status %d\n", rdma_event_str(event.cm.event), event.cm.status);
	CHECK(event.cm.event == type);
	return event;
}

/* Gives the id a QP, and returns the region as registered for it. */
static struct ibv_mr *equip(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attributes = {
		.qp_type = id->qp_type,
		.cap = { .max_send_wr = 4, .max_recv_wr = 4, .max_send_sge = 1, .max_recv_sge = 1 },
		.sq_sig_all = 1,
	};
	int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
		     IBV_ACCESS_REMOTE_ATOMIC;

	CHECK(!rdma_create_qp(id, NULL, &attributes));
	struct ibv_mr *mr = ibv_reg_mr(id->pd, region, REGION_BYTES, access);
	CHECK(mr);
	return mr;
}

static struct ibv_wc complete(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	struct ibv_cq *signalled;
	void *context;

	for (;;) {
		CHECK(!ibv_req_notify_cq(cq, 0));
		if (ibv_poll_cq(cq, 1, &wc) == 1)
			return wc;
		CHECK(!ibv_get_cq_event(cq->channel, &signalled, &context));
		ibv_ack_cq_events(cq, 1);
	}
}

/* Carries out a request on the first `length` bytes of the region. */
static enum ibv_wc_status post(struct rdma_cm_id *id, struct ibv_mr *mr, uint32_t length,
			       struct ibv_send_wr request)
{
	struct ibv_sge sge = { (uintptr_t)region, length, mr->lkey };
	struct ibv_send_wr *bad;

	request.sg_list = &sge;
	request.num_sge = 1;
	CHECK(!ibv_post_send(id->qp, &request, &bad));
	return complete(id->send_cq).status;
}

/* Posts the second half of the region for a datagram, and returns where its payload will be. */
static const char *post_receive(struct rdma_cm_id *id, struct ibv_mr *mr)
{
	uint8_t *half = region + REGION_BYTES / 2;
	struct ibv_sge sge = { (uintptr_t)half, REGION_BYTES / 2, mr->lkey };
	struct ibv_recv_wr request = { .sg_list = &sge, .num_sge = 1 }, *bad;

	CHECK(!ibv_post_recv(id->qp, &request, &bad));
	return (const char *)half + GRH_BYTES;
}

static void send_datagram(struct rdma_cm_id *id, struct ibv_mr *mr, const char *text,
			  struct ibv_ah *ah, uint32_t qpn)
{
	struct ibv_send_wr request = { .opcode = IBV_WR_SEND, .wr.ud = { ah, qpn, RDMA_UDP_QKEY } };

	CHECK(ah);
	memcpy(region, text, sizeof GREETING);
	CHECK(post(id, mr, sizeof GREETING, request) == IBV_WC_SUCCESS);
}

static void echo_datagram(struct rdma_cm_id *id)
{
	struct ibv_mr *mr = equip(id);
	const char *payload = post_receive(id, mr);
	struct rdma_conn_param parameters = { .qp_num = id->qp->qp_num };

	CHECK(!rdma_accept(id, &parameters));
	struct ibv_wc wc = complete(id->recv_cq);
	CHECK(wc.status == IBV_WC_SUCCESS);
	struct ibv_grh *grh = (struct ibv_grh *)(payload - GRH_BYTES);
	send_datagram(id, mr, payload, ibv_create_ah_from_wc(id->pd, &wc, grh, id->port_num), wc.src_qp);
}

static void lend_region(struct rdma_cm_id *id, const char *name)
{
	struct key key = { htobe64((uintptr_t)region), htobe32(equip(id)->rkey) };
	struct rdma_conn_param parameters = {
		.private_data = &key,
		.private_data_len = sizeof key,
		.responder_resources = 1,
		.initiator_depth = 1,
	};
	struct rdma_event_channel *requests = channel;

	/* Keeps the next request apart from this connection's events. */
	CHECK((channel = rdma_create_event_channel()) && !rdma_migrate_id(id, channel));
	fill(region, FIRST, 0);
	CHECK(!rdma_accept(id, &parameters));
	expect(RDMA_CM_EVENT_ESTABLISHED);
	if (!strcmp(name, "hangup"))
		CHECK(!rdma_disconnect(id));
	expect(RDMA_CM_EVENT_DISCONNECTED);
	rdma_disconnect(id);
	CHECK(strcmp(name, "memory") ? region_holds(FIRST, 0) : region_holds(SWAPPED, 1));
	channel = requests;
}

static struct rdma_cm_id *create_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(channel, &id, NULL, space));
	return id;
}

static void listen_on(enum rdma_port_space space, uint16_t port)
{
	struct sockaddr_in any = { .sin_family = AF_INET, .sin_port = htons(port) };
	struct rdma_cm_id *id = create_id(space);

	CHECK(!rdma_bind_addr(id, (struct sockaddr *)&any) && !rdma_listen(id, 4));
}

/* One request at a time, until killed. */
static void serve(void)
{
	listen_on(RDMA_PS_TCP, CONNECTION_PORT);
	listen_on(RDMA_PS_UDP, DATAGRAM_PORT);
	puts("listening");
	for (;;) {
		struct event request = expect(RDMA_CM_EVENT_CONNECT_REQUEST);

		if (request.cm.id->ps == RDMA_PS_UDP)
			echo_datagram(request.cm.id);
		else if (!strcmp(request.data, "refuse"))
			CHECK(!rdma_reject(request.cm.id, REFUSAL, sizeof REFUSAL));
		else
			lend_region(request.cm.id, request.data);
		printf("served %s\n", request.data);
	}
}

struct call {
	struct rdma_cm_id *id;
	struct ibv_mr *mr;
	struct event answer;
};

static struct call call(const char *name, const char *address, enum rdma_port_space space,
			uint16_t port, enum rdma_cm_event_type answer)
{
	struct sockaddr_in to = { .sin_family = AF_INET, .sin_port = htons(port) };
	struct call call = { .id = create_id(space) };
	struct rdma_conn_param parameters = {
		.private_data = name,
		.private_data_len = strlen(name),
		.responder_resources = 1,
		.initiator_depth = 1,
		.retry_count = 7,
		.rnr_retry_count = 7,
	};

	CHECK(inet_pton(AF_INET, address, &to.sin_addr) == 1);
	CHECK(!rdma_resolve_addr(call.id, NULL, (struct sockaddr *)&to, RESOLVE_MS));
	expect(RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(call.id, RESOLVE_MS));
	expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
	call.mr = equip(call.id);
	CHECK(!rdma_connect(call.id, &parameters));
	call.answer = expect(answer);
	return call;
}

static enum ibv_wc_status transfer(struct call *call, enum ibv_wr_opcode opcode, int offset, int length)
{
	struct key *key = (struct key *)call->answer.data;
	struct ibv_send_wr request = {
		.opcode = opcode,
		.wr.rdma = { be64toh(key->address) + offset, be32toh(key->rkey) },
	};

	return post(call->id, call->mr, length, request);
}

/* Returns the word's old value. */
static uint64_t atomic(struct call *call, enum ibv_wr_opcode opcode, uint64_t operand, uint64_t swap)
{
	struct key *key = (struct key *)call->answer.data;
	struct ibv_send_wr request = {
		.opcode = opcode,
		.wr.atomic = { be64toh(key->address), operand, swap, be32toh(key->rkey) },
	};
	uint64_t old;

	CHECK(post(call->id, call->mr, WORD_BYTES, request) == IBV_WC_SUCCESS);
	memcpy(&old, region, WORD_BYTES);
	return old;
}

static void use_region(const char *name, const char *address)
{
	struct call peer = call(name, address, RDMA_PS_TCP, CONNECTION_PORT, RDMA_CM_EVENT_ESTABLISHED);

	if (!strcmp(name, "memory")) {
		CHECK(!transfer(&peer, IBV_WR_RDMA_READ, 0, REGION_BYTES) && region_holds(FIRST, 0));
		memset(region, WRITTEN_BYTE, REGION_BYTES);
		CHECK(!transfer(&peer, IBV_WR_RDMA_WRITE, WORD_BYTES, REGION_BYTES - WORD_BYTES));
		CHECK(atomic(&peer, IBV_WR_ATOMIC_FETCH_AND_ADD, ADDED - FIRST, 0) == FIRST);
		CHECK(atomic(&peer, IBV_WR_ATOMIC_CMP_AND_SWP, FIRST, 0) == ADDED);
		CHECK(atomic(&peer, IBV_WR_ATOMIC_CMP_AND_SWP, ADDED, SWAPPED) == ADDED);
	} else if (!strcmp(name, "outside")) {
		CHECK(transfer(&peer, IBV_WR_RDMA_WRITE, 1, REGION_BYTES) == IBV_WC_REM_ACCESS_ERR);
		/* The firmware ends it: with a REJ, if the write overtook its handling of the RTU. */
		enum rdma_cm_event_type end = next_event().cm.event;
		CHECK(end == RDMA_CM_EVENT_DISCONNECTED || end == RDMA_CM_EVENT_REJECTED);
		return;
	}
	if (strcmp(name, "hangup"))
		rdma_disconnect(peer.id);
	/* A status other than 0 would mean that no DREP came. */
	CHECK(expect(RDMA_CM_EVENT_DISCONNECTED).cm.status == 0);
}

static void greet(const char *name, const char *address)
{
	struct call peer = call(name, address, RDMA_PS_UDP, DATAGRAM_PORT, RDMA_CM_EVENT_ESTABLISHED);
	struct rdma_ud_param *found = &peer.answer.cm.param.ud;
	const char *reply = post_receive(peer.id, peer.mr);

	CHECK(found->qkey == RDMA_UDP_QKEY);
	send_datagram(peer.id, peer.mr, GREETING, ibv_create_ah(peer.id->pd, &found->ah_attr), found->qp_num);
	CHECK(complete(peer.id->recv_cq).status == IBV_WC_SUCCESS && !strcmp(reply, GREETING));
}

static void run(const char *name, const char *address)
{
	struct event answer;

	if (!strcmp(name, "refuse") || !strcmp(name, "your-turn")) {
		answer = call(name, address, RDMA_PS_TCP, CONNECTION_PORT, RDMA_CM_EVENT_REJECTED).answer;
		CHECK(answer.cm.status == REJECT_CONSUMER && !strcmp(answer.data, REFUSAL));
	} else if (!strcmp(name, "nobody")) {
		answer = call(name, address, RDMA_PS_TCP, UNUSED_PORT, RDMA_CM_EVENT_REJECTED).answer;
		CHECK(answer.cm.status == REJECT_NO_LISTENER);
		answer = call(name, address, RDMA_PS_UDP, UNUSED_PORT, RDMA_CM_EVENT_UNREACHABLE).answer;
		CHECK(answer.cm.status == SIDR_UNSUPPORTED);
	} else if (!strcmp(name, "datagram")) {
		greet(name, address);
	} else {
		CHECK(!strcmp(name, "memory") || !strcmp(name, "outside") || !strcmp(name, "hangup"));
		use_region(name, address);
	}
	printf("passed %s\n", name);
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	CHECK((channel = rdma_create_event_channel()));
	if (argc == 2 && !strcmp(argv[1], "serve")) {
		serve();
	} else if (argc == 3) {
		run(argv[1], argv[2]);
	} else {
		fputs("usage: peer serve | peer CASE ADDRESS\n", stderr);
		return 2;
	}
	return 0;
}
