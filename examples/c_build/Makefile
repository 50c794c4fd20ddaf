CFLAGS = -O2 -Wall

all: bench test_table

bench: bench.o table.o hash.o
test_table: test_table.o table.o hash.o
bench.o table.o test_table.o: table.h
hash.o table.o: hash.h

test: test_table
	./test_table

.PHONY: all test
