/* The parser's states. A program calls those that its lambdas need, outer headers first. */
#include <offpath_lambda.h>

enum {
    BYTE = 8,
    NIBBLE = 4,
    LOW_NIBBLE = 0xf,
    WORD_SIZE = 4,
    FRAME_SIZE = 80,

    ETHERNET_SIZE = 14,
    TYPE_IPV4 = 0x0800,
    TYPE_VLAN = 0x8100,
    VLAN_SIZE = 4,
    VLAN_ID = 0xfff,

    IPV4_SIZE = 20,
    IPV4_FRAGMENT_AT = 6,
    IPV4_TIME_TO_LIVE_AT = 8,
    IPV4_PROTOCOL_AT = 9,
    IPV4_SOURCE_AT = 12,
    IPV4_DESTINATION_AT = 16,
    FRAGMENT_OFFSET = 0x1fff,
    PROTOCOL_UDP = 17,

    UDP_SIZE = 8,
};

_Static_assert(sizeof(MATCH_DATA_T) == FRAME_SIZE, "the sandbox writes this frame");
_Static_assert(sizeof(struct http_header) <= OFFPATH_HEADER_SIZE, "the largest header must fit");

/* They follow the match data. */
static EXTRACTED_HEADERS_T *headers_of(MATCH_DATA_T *match_data) {
    return (void *)(match_data + 1);
}

/* Gives the header to fill in, if it is valid. */
static void *extract(MATCH_DATA_T *match_data, const char *offset, int is_valid) {
    struct offpath_slot *slot = (void *)((char *)headers_of(match_data) + (uintptr_t)offset);
    slot->is_valid = is_valid;
    return is_valid ? slot->header : NULL;
}

static uint16_t read16(const uint8_t *at) { return at[0] << BYTE | at[1]; }

static uint32_t read32(const uint8_t *at) {
    return (uint32_t)read16(at) << 2 * BYTE | read16(at + 2);
}

void offpath_parse_ethernet(MATCH_DATA_T *match_data) {
    const uint8_t *at = match_data->packet.data;
    const size_t left = match_data->packet.size;
    const int is_tagged = left >= ETHERNET_SIZE && read16(at + ETHERNET_SIZE - 2) == TYPE_VLAN;
    const size_t size = ETHERNET_SIZE + (is_tagged ? VLAN_SIZE : 0);
    struct ethernet_header *header = extract(match_data, &offpath_slot_ethernet, left >= size);
    if (header) {
        memcpy(header->destination, at, ETHERNET_ADDRESS_SIZE);
        memcpy(header->source, at + ETHERNET_ADDRESS_SIZE, ETHERNET_ADDRESS_SIZE);
        header->type = read16(at + size - 2);
        header->vlan = is_tagged ? read16(at + ETHERNET_SIZE) & VLAN_ID : 0;
        header->header_size = size;
    }
}

void offpath_parse_ipv4(MATCH_DATA_T *match_data) {
    const struct ethernet_header *outer = hdr_get_ethernet(headers_of(match_data));
    const size_t start = outer ? outer->header_size : 0;
    const uint8_t *at = match_data->packet.data + start;
    const size_t left = match_data->packet.size - start;
    const int is_ipv4 = outer && outer->type == TYPE_IPV4 && left && at[0] >> NIBBLE == 4;
    const size_t size = is_ipv4 ? (at[0] & LOW_NIBBLE) * WORD_SIZE : 0;
    const int is_valid = size >= IPV4_SIZE && size <= left;
    struct ipv4_header *header = extract(match_data, &offpath_slot_ipv4, is_valid);
    if (header) {
        header->source = read32(at + IPV4_SOURCE_AT);
        header->destination = read32(at + IPV4_DESTINATION_AT);
        header->length = read16(at + 2);
        header->identification = read16(at + 4);
        header->type_of_service = at[1];
        header->time_to_live = at[IPV4_TIME_TO_LIVE_AT];
        header->protocol = at[IPV4_PROTOCOL_AT];
        header->header_size = size;
    }
}

void offpath_parse_udp(MATCH_DATA_T *match_data) {
    const struct ipv4_header *outer = hdr_get_ipv4(headers_of(match_data));
    const uint8_t *at = match_data->packet.data;
    int is_valid = outer && outer->protocol == PROTOCOL_UDP;
    if (is_valid) {
        const size_t ipv4 = hdr_get_ethernet(headers_of(match_data))->header_size;
        /* Only the first fragment has the UDP header. */
        is_valid = !(read16(at + ipv4 + IPV4_FRAGMENT_AT) & FRAGMENT_OFFSET) &&
                   match_data->packet.size >= ipv4 + outer->header_size + UDP_SIZE;
        at += ipv4 + outer->header_size;
    }
    struct udp_header *header = extract(match_data, &offpath_slot_udp, is_valid);
    if (header) {
        header->source_port = read16(at);
        header->destination_port = read16(at + 2);
        header->length = read16(at + 4);
    }
}

void offpath_parse_http(MATCH_DATA_T *match_data) {
    const int is_valid = match_data->method.data != NULL;
    struct http_header *header = extract(match_data, &offpath_slot_http, is_valid);
    if (header) {
        const struct bytes target = match_data->target;
        const uint8_t *mark = memchr(target.data, '?', target.size);
        const size_t path = mark ? (size_t)(mark - target.data) : target.size;
        const size_t query = mark ? path + 1 : path;
        header->method = match_data->method;
        header->path = (struct bytes){target.data, path};
        header->query = (struct bytes){target.data + query, target.size - query};
    }
}
