/* `bench-ucx`: one short message out and one in, by UCX's lowest layer on rc_mlx5. Only UCX can
 * answer it, so the echo is a second interface on the same card, which is not counted. */
#include <uct/api/uct.h>

#include "bench.h"

enum { ROUNDS = 72, PATIENCE_US = 5000, TIMEOUT_US = 30000000, ADDRESS_BYTES = 256 };

struct end {
    uct_worker_h worker;
    uct_iface_h interface;
    uct_ep_h endpoint;
    bool has_message;
    uint64_t message[MESSAGE_BYTES / 8];
};

static ucs_status_t on_message(void *argument, void *bytes, size_t length, unsigned flags)
{
    struct end *end = argument;
    (void)flags;
    memcpy(end->message, bytes, MESSAGE_BYTES);
    end->has_message = length == MESSAGE_BYTES;
    return UCS_OK;
}

static uct_md_h open_card(void)
{
    uct_component_h *components;
    unsigned count;
    CHECK(!uct_query_components(&components, &count));
    for (unsigned index = 0; index < count; index++) {
        uct_component_attr_t about = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        uct_md_config_t *config;
        uct_md_h card;
        CHECK(!uct_component_query(components[index], &about));
        if (strcmp(about.name, "ib"))
            continue;
        CHECK(!uct_md_config_read(components[index], NULL, NULL, &config));
        CHECK(!uct_md_open(components[index], "mlx5_0", config, &card));
        return card;
    }
    return NULL;
}

static void open_end(struct end *end, uct_md_h card, ucs_async_context_t *events)
{
    uct_iface_params_t interface = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE, .mode.device = {.tl_name = "rc_mlx5", .dev_name = "mlx5_0:1"}};
    uct_iface_config_t *config;
    CHECK(!uct_worker_create(events, UCS_THREAD_MODE_SINGLE, &end->worker));
    CHECK(!uct_md_iface_config_read(card, "rc_mlx5", NULL, NULL, &config));
    CHECK(!uct_iface_open(card, end->worker, &interface, config, &end->interface));
    CHECK(!uct_iface_set_am_handler(end->interface, 0, on_message, end, 0));
    uct_iface_progress_enable(end->interface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    uct_ep_params_t endpoint = {.field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = end->interface};
    CHECK(!uct_ep_create(&endpoint, &end->endpoint));
}

static void connect_end(struct end *end, struct end *peer)
{
    uint64_t card[ADDRESS_BYTES / 8], endpoint[ADDRESS_BYTES / 8];
    CHECK(!uct_iface_get_device_address(peer->interface, (void *)card));
    CHECK(!uct_ep_get_address(peer->endpoint, (void *)endpoint));
    CHECK(!uct_ep_connect_to_ep(end->endpoint, (void *)card, (void *)endpoint));
}

static inline int send_short(struct end *end, const uint64_t *message)
{
    return uct_ep_am_short(end->endpoint, 0, message[0], message + 1, MESSAGE_BYTES - 8);
}

static void await_message(struct end *end)
{
    for (long long started = now_us(); !end->has_message; uct_worker_progress(end->worker))
        CHECK(now_us() - started < TIMEOUT_US);
    end->has_message = false;
    while (uct_worker_progress(end->worker))
        CHECK(!end->has_message);
}

int main(void)
{
    static struct end near, far;
    ucs_async_context_t *events;
    uct_md_h card = open_card();
    CHECK(card && !ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &events));
    open_end(&near, card, events);
    open_end(&far, card, events);
    connect_end(&near, &far);
    connect_end(&far, &near);
    MARK(PHASE);
    for (uint64_t round = 0; round < ROUNDS; round++) {
        uint64_t message[] = {round, round + 1, round + 2, round + 3};
        CHECK(!COUNTED(SEND, send_short(&near, message)));
        await_message(&far);
        CHECK(!send_short(&far, far.message));
        usleep(PATIENCE_US);
        (void)COUNTED(RECEIVE_COMPLETION, uct_worker_progress(near.worker));
        if (near.has_message)
            MARK(KEEP);
        await_message(&near);
        CHECK(!memcmp(near.message, message, MESSAGE_BYTES));
    }
    puts("bench: done");
}
