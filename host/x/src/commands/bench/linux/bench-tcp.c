/* `bench-tcp check` takes streams, and `bench-tcp send ADDRESS BYTES` times one.
 * `bench-tcp ask NODE ADDRESS BYTES` has a firmware node time one. Both take a number of streams
 * last. The firmware's side is streams.rs. */
#include "bench.h"

/* The period is a prime, so that bytes from another lap of any buffer are wrong. */
enum { START_PORT = 7000, CHUNK_BYTES = 128 << 10, PERIOD = 65521 };

static char chunk[CHUNK_BYTES], pattern[PERIOD + CHUNK_BYTES];

static int dial(int type, const char *host, int port)
{
    struct sockaddr_in address = {AF_INET, htons(port), {inet_addr(host)}, {0}};
    int peer = socket(AF_INET, type, 0);
    CHECK(!connect(peer, (struct sockaddr *)&address, sizeof address));
    return peer;
}

static void check(void)
{
    for (int server = serve(SOCK_STREAM, atoi(SERVICE_PORT));;) {
        int peer = accept(server, NULL, NULL);
        long long total = 0;
        for (ssize_t bytes; (bytes = read(peer, chunk, sizeof chunk)); total += bytes)
            CHECK(bytes > 0 && !memcmp(chunk, pattern + total % PERIOD, bytes));
        CHECK(write(peer, &total, sizeof total) == sizeof total);
        close(peer);
    }
}

/* From the first byte until the peer says how many it has checked. */
static long long time_ours(const char *server, long long total)
{
    int peer = dial(SOCK_STREAM, server, atoi(SERVICE_PORT));
    long long started = now_us(), checked;
    for (long long sent = 0, bytes; sent < total; sent += bytes) {
        bytes = total - sent < CHUNK_BYTES ? total - sent : CHUNK_BYTES;
        CHECK((bytes = write(peer, pattern + sent % PERIOD, bytes)) > 0);
    }
    CHECK(!shutdown(peer, SHUT_WR));
    CHECK(read(peer, &checked, sizeof checked) == sizeof checked && checked == total);
    long long micros = now_us() - started;
    close(peer);
    return micros;
}

static long long time_theirs(const char *node, const char *server, long long total)
{
    int peer = dial(SOCK_DGRAM, node, START_PORT);
    uint32_t request[] = {inet_addr(server), htonl(total)};
    long long micros;
    CHECK(write(peer, request, sizeof request) == sizeof request);
    CHECK(read(peer, &micros, sizeof micros) == sizeof micros);
    close(peer);
    return micros;
}

int main(int count, char **words)
{
    bool asks = count == 6 && !strcmp(words[1], "ask");
    for (unsigned at = 0; !asks && at < sizeof pattern; at++)
        pattern[at] = at % PERIOD * 0x9e3779b1 >> 24;
    if (count == 2 && !strcmp(words[1], "check"))
        check();
    CHECK(asks || (count == 5 && !strcmp(words[1], "send")));
    const char *server = words[count - 3];
    long long total = atoll(words[count - 2]);
    int streams = atoi(words[count - 1]);
    long long micros[streams];
    for (int each = 0; each < streams; each++)
        micros[each] = asks ? time_theirs(words[2], server, total) : time_ours(server, total);
    for (int each = 0; each < streams; each++)
        printf("time_us=%lld\n", micros[each]);
}
