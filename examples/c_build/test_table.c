#include <assert.h>

#include "table.h"

static Table table;

int main(void) {
    table_add(&table, "apple");
    table_add(&table, "pear");
    assert(table_has(&table, "apple") && table_has(&table, "pear"));
    assert(!table_has(&table, "plum"));
    return 0;
}
