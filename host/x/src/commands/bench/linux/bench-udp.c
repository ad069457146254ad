/* Sends every datagram back. */
#include "bench.h"

enum { DATAGRAM_BYTES = 2048 };

int main(void)
{
    char chunk[DATAGRAM_BYTES];
    for (int server = serve(SOCK_DGRAM, atoi(SERVICE_PORT));;) {
        struct sockaddr_in peer;
        socklen_t size = sizeof peer;
        ssize_t bytes = recvfrom(server, chunk, sizeof chunk, 0, (struct sockaddr *)&peer, &size);
        CHECK(bytes >= 0 && sendto(server, chunk, bytes, 0, (struct sockaddr *)&peer, size) == bytes);
    }
}
