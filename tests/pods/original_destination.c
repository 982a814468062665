// Listens on a port, and tells each client where its connection was meant to go.
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// From linux/netfilter_ipv4.h.
enum { SO_ORIGINAL_DST = 80 };

int main(int count, char **arguments) {
    if (count != 2) {
        return 2;
    }
    const int decimal = 10;
    const uint16_t port = (uint16_t)strtoul(arguments[1], NULL, decimal);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    socklen_t size = sizeof address;
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, size) || listen(listener, 1)) {
        perror("listen");
        return 1;
    }
    for (int client = 0; (client = accept(listener, NULL, NULL)) >= 0; close(client)) {
        char text[INET_ADDRSTRLEN];
        if (getsockopt(client, SOL_IP, SO_ORIGINAL_DST, &address, &size) == 0) {
            inet_ntop(AF_INET, &address.sin_addr, text, sizeof text);
            dprintf(client, "%s:%d", text, ntohs(address.sin_port));
        }
    }
    return 1;
}
