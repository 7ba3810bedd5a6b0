// What the tests share.

#include <rowire.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                   \
    do {                                                                                   \
        if (!(condition)) {                                                                \
            fprintf(stderr, "%s:%d: %s is false; the last error is \"%s\"\n", __FILE__, __LINE__, \
                    #condition, rowire_last_error());                                      \
            _Exit(1);                                                                      \
        }                                                                                  \
    } while (0)
#define OK(call) CHECK((call) == ROWIRE_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(rowire_last_error(), words))
#define BAD(call, words) FAILS(call, ROWIRE_BAD_ARGUMENT, words)
#define RUN(test) (test(), printf("ok %s\n", #test), fflush(stdout))

#define F32 ((DLDataType){kDLFloat, 32, 1})
#define I64 ((DLDataType){kDLInt, 64, 1})
// A pointer to a vector of host memory, which lasts to the end of the block.
#define VECTOR(values, type, length) \
    (&(DLTensor){values, {kDLCPU, 0}, 1, type, (int64_t[]){length}, NULL, 0})
#define ARRAY(values) VECTOR(values, F32, sizeof(values) / sizeof(float))
#define FLOATS(...) ARRAY(((float[]){__VA_ARGS__}))
#define IDS(...) VECTOR(((int64_t[]){__VA_ARGS__}), I64, sizeof((int64_t[]){__VA_ARGS__}) / 8)
#define EQUAL(values, ...) CHECK(!memcmp(values, (float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__})))
#define INIT(...) (&(RowireInit){.size = sizeof(RowireInit), __VA_ARGS__})
#define OPTIONS(...) (&(RowireOptions){.size = sizeof(RowireOptions), __VA_ARGS__})
#define RULE(name, ...) \
    (&(RowireRule){name, (RowireParam[]){__VA_ARGS__}, sizeof((RowireParam[]){__VA_ARGS__}) / sizeof(RowireParam)})

// A vector of zeros, to which pushes are added.
static inline RowireTable *sums(RowireStore *store, const char *name, int64_t length) {
    RowireTable *table;
    RowireInit *init = INIT(.shape = &length, .ndim = 1, .dtype = F32, .rule = &(RowireRule){"add", NULL, 0});
    OK(rowire_init(store, rowire_key_name(name), init, &table));
    return table;
}

// The `user_data` of `record`.
typedef struct {
    int count;
    RowireStatus status;
    char text[256];
} Record;

static inline void record(void *user_data, RowireStatus status) {
    Record *seen = user_data;
    seen->count++;
    seen->status = status;
    snprintf(seen->text, sizeof seen->text, "%s", rowire_last_error());
}

#define RECORDED(seen) OPTIONS(.callback = record, .user_data = seen)
