/* `bench-tcp discard`, or `bench-tcp stream ADDRESS BYTES`. */
#include "bench.h"

enum { DISCARD_PORT = 9, CHUNK_BYTES = 128 << 10 };

static char chunk[CHUNK_BYTES];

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
    if (count == 2 && !strcmp(words[1], "discard")) {
        discard();
    } else {
        CHECK(count == 4 && !strcmp(words[1], "stream"));
        stream(words[2], atoll(words[3]));
    }
}
