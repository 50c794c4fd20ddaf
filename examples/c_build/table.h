#define TABLE_SLOTS 4096
#define KEY_BYTES 32

/* A set of short texts, with linear probing. It holds fewer than TABLE_SLOTS keys. */
typedef struct {
    char keys[TABLE_SLOTS][KEY_BYTES];
    long probes;
} Table;

void table_add(Table *table, const char *key);
int table_has(Table *table, const char *key);
