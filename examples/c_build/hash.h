#include <stdint.h>

uint32_t hash_text(const char *text);
