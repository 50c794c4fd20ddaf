#include <stdio.h>

#include "table.h"

#define KEYS 2000

static Table table;

int main(void) {
    const char *kinds[] = {"user", "order", "item", "invoice"};
    for (int number = 0; number < KEYS; number++) {
        char key[KEY_BYTES];
        snprintf(key, sizeof key, "%s-%d", kinds[number % 4], number);
        table_add(&table, key);
    }
    printf("probes=%.4f\n", (double)table.probes / KEYS);
    return 0;
}
