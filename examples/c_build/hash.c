#include "hash.h"

uint32_t hash_text(const char *text) {
    uint32_t hash = 0;
    while (*text) {
        hash = hash * 3 + (unsigned char)*text++;
    }
    return hash;
}
