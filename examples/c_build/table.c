#include "table.h"

#include <stdio.h>
#include <string.h>

#include "hash.h"

/* Return the slot that holds the key, or else the empty slot where it belongs. */
static char *find_slot(Table *table, const char *key) {
    for (uint32_t slot = hash_text(key);; slot++) {
        char *found = table->keys[slot % TABLE_SLOTS];
        table->probes++;
        if (!*found || !strcmp(found, key)) {
            return found;
        }
    }
}

void table_add(Table *table, const char *key) { snprintf(find_slot(table, key), KEY_BYTES, "%s", key); }

int table_has(Table *table, const char *key) { return *find_slot(table, key) != 0; }
